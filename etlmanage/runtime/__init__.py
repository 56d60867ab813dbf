"""A run and its attempts, steps, heartbeat and signals."""
