"""One attempt at an increment: its claim, clearing, chunks and commits."""
