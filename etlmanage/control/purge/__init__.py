"""`etlmanage purge`: deleting the records of old runs."""
