"""Plain values, and the rules about them that need no database."""
