"""`etlmanage reconcile`: making the ledger say what a target's receipts say.

It is for after either database was lost or restored. `command.py` reads the receipts, and
`rebuilding.py` takes one job through each stage. The stages have modules of their own:
`sources.py`, `increments.py` and `runs.py`. `mismatches.py` has the errors that stop it.
"""
