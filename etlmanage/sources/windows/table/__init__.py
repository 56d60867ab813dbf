"""The tracked table: what its column is like, which of its rows count, and counting them."""
