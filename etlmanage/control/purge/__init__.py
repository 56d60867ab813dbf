"""`etlmanage purge`."""
