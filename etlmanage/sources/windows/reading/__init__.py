"""What an attempt gets of its window: a connection, a condition, and the rows."""
