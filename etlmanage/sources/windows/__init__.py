"""Windows of times or ids: where they end, and reading and counting their rows."""
