"""What reacts to the ledger's events. Each is imported only where its setting is made."""
