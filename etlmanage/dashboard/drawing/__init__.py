"""Laying out the calendars, charts and diagrams that the templates draw."""
