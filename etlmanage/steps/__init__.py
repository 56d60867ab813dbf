"""Steps: child instances that run in sequence, side by side, or chunk by chunk."""
