"""`etlmanage rename`: a new name for a job, a source or a work item.

The ledger, the history and the consumers are kept. Only the control database changes here: each job
that is touched relabels its receipts in its next run. A script that still uses the old name is
told the new one, by the notice that is left in `former_names`.
"""
