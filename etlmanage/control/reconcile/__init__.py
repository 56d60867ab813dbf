"""`etlmanage reconcile`."""
