"""One attempt at an increment: its claim, transaction, checkpoints and clearing."""
