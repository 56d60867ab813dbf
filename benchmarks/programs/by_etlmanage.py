import sqlalchemy as sa
from events import copies, copy, day, events, mode, source, state, target

from etlmanage import ControlDb, job_instance

column = events.c.updated_at
if mode == "remedies":  # what the error about NULLs suggests
    column = sa.func.coalesce(column, events.c.created_at)
if day:
    ControlDb(state).replay("events", start=day[0], end=day[1])

with job_instance("events", url=state, target=target, tables=[copies]) as job:
    for window in job.time_windows(
        "events", db=source, column=column, start="2024-01-01", size="1w"
    ):
        with window:
            copy(window.source, window.where(), window.connection, window.id)
