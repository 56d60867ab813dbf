"""The database that a job writes to: its guarded transaction, and the receipts in it."""
