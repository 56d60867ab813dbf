"""The usual script at its best: it reads its mark from the target, and loads in one transaction."""

import sqlalchemy as sa
from events import copies, copy, day, events, source, target

with source.connect() as reading, target.begin() as writing:
    if day:
        writing.execute(
            copies.delete().where(copies.c.updated_at >= day[0], copies.c.updated_at < day[1])
        )
        copy(reading, (events.c.updated_at >= day[0]) & (events.c.updated_at < day[1]), writing)
    else:
        last = writing.scalar(sa.select(sa.func.max(copies.c.updated_at)))
        copy(reading, sa.true() if last is None else events.c.updated_at > last, writing)
