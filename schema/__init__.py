"""Report views and generated DDL, as plain SQL."""
