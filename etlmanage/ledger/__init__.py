"""Every statement on the control database, every change of status, and the events."""
