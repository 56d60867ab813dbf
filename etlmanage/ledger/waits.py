"""Consumers that wait for other jobs' time windows, and follow them: `upstream(wait_for=)`."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import Connection, bindparam, func, select, update

from etlmanage.ledger import increments, jobs, sources, takings
from etlmanage.ledger.increments import c
from etlmanage.ledger.rows import batches
from etlmanage.ledger.tables import increment
from etlmanage.records import Cause, IncrementRecord, Piece, SourceKind, SourceRecord


def awaited(connection: Connection, name: str, consumer: SourceRecord) -> list[SourceRecord]:
    """The sources of that job and its steps: of the consumer's work item if it has that, or all."""
    found = [one for one in jobs.with_steps(connection, name) if not one.retired_at]
    item = consumer.upstream_work_item or jobs.get(connection, consumer.job_id).work_item
    ids = [one.id for one in found if one.work_item == item] or [one.id for one in found]
    listed = (sources.where(connection, sources.c.job_id.in_(some)) for some in batches(ids))
    return [one for some in listed for one in some]


def mark(connection: Connection, of: Collection[int], before: datetime | None) -> datetime | None:
    """The lowest of those sources. With `before`, as far as nothing has changed since then."""
    from etlmanage.ledger import views  # few runs need them

    s = views.sources.c
    marks = list(connection.scalars(select(s.time_mark).where(s.source_id.in_(of))))
    if not marks or None in marks:
        return None
    if before:
        unseen = (c.source_id.in_(of), (c.ended_at >= before) | (c.lost_at >= before))
        marks += connection.scalars(select(func.min(c.time_start)).where(*unseen))
    lowest: datetime = min(filter(None, marks))
    return lowest


def redo_overlapping(connection: Connection, ids: Iterable[int], cause: Cause) -> None:
    """These increments have changed. Some may be time windows that consumers have waited for."""
    waiting = sources.where(connection, sources.c.wait_for.is_not(None))
    changed = list(increments.by_ids(connection, ids)) if waiting else []
    windows = [one for one in changed if isinstance(one.start, datetime)]
    for consumer in waiting if windows else ():
        theirs = _ids(connection, consumer)
        for one in (one for one in windows if one.source_id in theirs):
            _redo(connection, consumer, one, cause)


def redo_looked_back_at(connection: Connection, window: IncrementRecord, back: timedelta) -> None:
    """The window may have brought rows for the stretch before it."""
    before = replace(window, piece=Piece(start=window.start - back, end=window.start))
    for consumer in sources.where(connection, sources.c.wait_for.is_not(None)):
        if window.source_id in _ids(connection, consumer):
            _redo(connection, consumer, before, Cause.AWAITED)


def catch_up(connection: Connection, consumer: SourceRecord) -> None:
    """For a consumer that begins to wait, or whose ledger was rebuilt."""
    mine = (c.job_id == consumer.job_id, c.source_id == consumer.id)
    stems = increments.stems(connection, connection.scalars(select(c.id).where(*mine)).all())
    rows = [
        {"me": id, "stem_start": stem.start, "stem_end": stem.end}
        for id, stem in stems.items()
        if isinstance(stem.start, datetime)
    ]
    if rows:
        connection.execute(update(increment).where(c.id == bindparam("me")), rows)
        for one in increments.where(connection, c.source_id.in_(_ids(connection, consumer))):
            if one.generation and isinstance(one.start, datetime):
                cause = Cause.LOST_ROWS if one.shrink_generation else Cause.AWAITED
                _redo(connection, consumer, one, cause, if_older=True)


def _ids(connection: Connection, consumer: SourceRecord) -> set[int]:
    names = json.loads(consumer.wait_for or "[]")
    found = (one for name in names for one in awaited(connection, name, consumer))
    return {one.id for one in found if one.kind is SourceKind.TIME}


def _redo(
    connection: Connection,
    consumer: SourceRecord,
    window: IncrementRecord,
    cause: Cause,
    *,
    if_older: bool = False,
) -> None:
    overlap = (c.source_id == consumer.id, c.stem_end > window.start, c.stem_start < window.end)
    takings.mark_stale(connection, cause, *overlap, *[c.epoch < window.epoch] * if_older)
