"""The commands that redo, take back or give up increments: replay, retract, skip and reset."""
