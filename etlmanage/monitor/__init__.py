"""Monitoring: the problems that jobs have now, alerts about them, and lineage events."""
