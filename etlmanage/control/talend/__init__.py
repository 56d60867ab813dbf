"""`etlmanage import-talend`."""
