"""Alerts: a message to the receivers of ETLMANAGE_NOTIFY when a problem begins or is over.

`changes` finds what is new or over, `outbox` stores that as a message, and `receivers` sends it.
`listener` does the three in turn, at the end of a run and for `etlmanage check`.
"""
