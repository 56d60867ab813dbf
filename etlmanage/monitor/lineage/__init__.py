"""Lineage: an OpenLineage event for each start and end of a run.

`listener` has `run_events` build each one, with the `datasets` that the job reads and writes under
their `names`, and hands it to the `sender`.
"""
