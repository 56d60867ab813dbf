"""`etlmanage rename`."""
