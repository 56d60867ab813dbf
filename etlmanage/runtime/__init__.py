"""A run, from its start and recovery to its end, with its attempts, steps and process."""
