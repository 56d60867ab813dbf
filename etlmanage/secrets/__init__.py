"""Keeping passwords and tokens out of all that is stored or shown."""
