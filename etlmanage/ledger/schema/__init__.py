"""The tables and views of the control database, and their migration."""
