"""Rows in the forms in which scripts give and get them."""
