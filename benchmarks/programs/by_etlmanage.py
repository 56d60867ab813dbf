"""etlmanage, with its defaults or with what its manual advises for a table that changes."""

import os

import sqlalchemy as sa
from events import copies, day, events, mode, source, state, target

from etlmanage import ControlDb, job_instance

name, column, declared = os.environ["JOB"], events.c.updated_at, {"tables": [copies]}
if mode == "remedies":
    column = sa.func.coalesce(column, events.c.created_at)  # as the error about NULLs suggests
    declared = {"keys": {copies: "id"}}
if day:
    ControlDb(state).replay(name, start=day[0], end=day[1])

with job_instance(name, url=state, target=target, **declared) as job:
    for window in job.time_windows(
        "events", db=source, column=column, start="2024-01-01", size="1w"
    ):
        with window:
            window.write(copies, window.read())
    if mode == "remedies":
        with source.connect() as connection:
            job.delete_missing(copies, connection.execute(sa.select(events.c.id)))
