"""The most that one page shows of each list. A page says where it has left some out."""

JOBS = 50
"""Jobs on one page of the overview."""

STRIP = 30
"""Runs in the strip beside a job in the overview."""

MEDIAN_OF = 100
"""The latest runs from which a job's median duration is taken."""

LEDGERS = 4
"""Sources that a job's page draws, unless one is chosen."""

SHORT_LIST = 30
"""Open increments, findings, or the events in an increment's history."""

SENTENCES = 5
"""Entries of a list in running text."""

LINKS = 1000
"""Links in one drawing of the graph of jobs. With more, its layout would take many seconds."""

ROWS = 200
"""Entries of any other list."""
