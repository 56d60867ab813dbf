"""A run's process: its signals, forks, heartbeat and log, and the programs that it starts."""
