"""What is wrong right now, and telling people and other systems about it."""
