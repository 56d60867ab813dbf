"""The commands that have finished increments done again, taken back or given up."""
