"""From rows to a table: `write()`, keys, deletions, plain copies and their mending."""
