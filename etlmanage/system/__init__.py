"""What etlmanage asks of the operating system, and where a test may kill it."""
