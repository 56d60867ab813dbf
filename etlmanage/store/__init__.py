"""Every statement on the control database. Each function takes a connection and never commits."""
