"""Alerts: a message to the receivers of ETLMANAGE_NOTIFY when a problem begins or is over.

`changes` finds what is new or over. `news` leaves out what another work item has told, by comparing
`causes`. `outbox` stores the rest as a message, and `receivers` sends it. `listener` does these in
turn, at the end of a run and for `etlmanage check`.
"""
