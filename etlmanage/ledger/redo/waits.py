"""Consumers that wait for other jobs' time windows, and follow them: `upstream(wait_for=)`."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, bindparam, func, select, update

from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import taken_rows
from etlmanage.ledger.rows import among
from etlmanage.ledger.schema.tables import increment
from etlmanage.model.batches import batches
from etlmanage.model.records import Cause, IncrementRecord, SourceKind, SourceRecord


def awaited(connection: Connection, name: str, consumer: SourceRecord) -> list[SourceRecord]:
    """The sources of that job and its steps: of the consumer's work item if it has that, or all."""
    found = [one for one in jobs.with_steps(connection, name) if not one.retired_at]
    item = consumer.upstream_work_item or jobs.get(connection, consumer.job_id).work_item
    ids = [one.id for one in found if one.work_item == item] or [one.id for one in found]
    listed = (sources.where(connection, sources.c.job_id.in_(some)) for some in batches(ids))
    return [one for some in listed for one in some]


def mark(connection: Connection, of: Collection[int], before: datetime | None) -> datetime | None:
    """The lowest of those sources. With `before`, as far as nothing has changed since then."""
    from etlmanage.ledger.schema import views  # few runs need them

    s = views.sources.c
    marks = list(connection.scalars(select(s.time_mark).where(s.source_id.in_(of))))
    if not marks or None in marks:
        return None
    if before:
        unseen = (c.source_id.in_(of), (c.ended_at >= before) | (c.lost_at >= before))
        marks += connection.scalars(select(func.min(c.time_start)).where(*unseen))
    lowest: datetime = min(filter(None, marks))
    return lowest


def redo_overlapping(connection: Connection, ids: Collection[int], cause: Cause) -> None:
    """These increments have changed. Some may be time windows that consumers have waited for."""
    for consumer in sources.where(connection, sources.c.wait_for.is_not(None)):
        # The sum keeps the planner to the primary key.
        is_awaited = among(c.source_id + 0, _ids(connection, consumer))
        windows = select(c.time_start, c.time_end).where(is_awaited).order_by(c.time_start)
        for some in batches(ids):
            for start, end in _joined(connection.execute(windows.where(c.id.in_(some)))):
                _redo(connection, consumer, start, end, cause)


def _joined(spans: Iterable[Sequence[datetime]]) -> list[list[datetime]]:
    """Given by their start. Those that touch become one."""
    joined: list[list[datetime]] = []
    for start, end in spans:
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return joined


def redo_looked_back_at(connection: Connection, window: IncrementRecord, back: timedelta) -> None:
    """The window may have brought rows for the stretch before it."""
    for consumer in sources.where(connection, sources.c.wait_for.is_not(None)):
        if window.source_id in _ids(connection, consumer):
            _redo(connection, consumer, window.start - back, window.start, Cause.AWAITED)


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
                _redo(connection, consumer, one.start, one.end, cause, c.epoch < one.epoch)


def _ids(connection: Connection, consumer: SourceRecord) -> set[int]:
    names = json.loads(consumer.wait_for or "[]")
    found = (one for name in names for one in awaited(connection, name, consumer))
    return {one.id for one in found if one.kind is SourceKind.TIME}


def _redo(
    connection: Connection,
    consumer: SourceRecord,
    start: datetime,
    end: datetime,
    cause: Cause,
    *which: ColumnElement[bool],
) -> None:
    overlap = (c.source_id == consumer.id, c.stem_end > start, c.stem_start < end)
    taken_rows.mark_stale(connection, cause, *overlap, *which)
