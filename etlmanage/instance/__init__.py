"""A run's life in the control database: its start, lease, heartbeat, signals and end."""
