"""What a column can hold, and the one place that decides whether a value fits."""
