"""Another job's increments as a source."""
