"""`etlmanage replay`, `retract`, `skip` and `reset`: redoing, taking back or giving up increments.

They only change the ledger, and the job's next run does the work. `selection.py` finds the
increments, `queueing.py` and `cancelling.py` change them, `refusals.py` has what stops a request,
and `touched.py` what it reports.
"""
