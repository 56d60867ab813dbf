"""The commands that only read: status, check, list, increments, show, trace and report."""
