"""Consumers that wait for other jobs' time windows, and follow them: `upstream(wait_for=)`."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, insert, select, update

from etlmanage.db.id_lists import among
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.redo import taken_rows
from etlmanage.ledger.schema import tables
from etlmanage.ledger.schema.tables import increment
from etlmanage.model.batches import batches
from etlmanage.model.records import Cause, IncrementRecord, SourceKind, SourceRecord
from etlmanage.secrets.masking import shown_if_masked

c = increment.c


def store_names(connection: Connection, source_id: int, names: Collection[str]) -> None:
    """Record which jobs a consumer waits for."""
    sources.change(connection, source_id, wait_for=json.dumps(sorted(names)) if names else None)
    connection.execute(delete(tables.awaited).where(tables.awaited.c.source_id == source_id))
    for name in set(names):
        row = {"source_id": source_id, "name": name, "shown_name": shown_if_masked(name)}
        connection.execute(insert(tables.awaited), row)


def awaited(connection: Connection, name: str, consumer: SourceRecord) -> list[SourceRecord]:
    """The sources of the job `name` and of its steps, which the consumer waits for.

    Those are of the consumer's work item if the job has that one, and else of all its work items.
    """
    live_jobs = [job for job in jobs.with_steps(connection, name) if not job.retired_at]
    work_item = consumer.upstream_work_item or jobs.get(connection, consumer.job_id).work_item
    of_work_item = [job for job in live_jobs if job.work_item == work_item]
    job_ids = [job.id for job in of_work_item or live_jobs]
    awaited_sources = []
    for batch in batches(job_ids):
        awaited_sources += sources.where(connection, sources.c.job_id.in_(batch))
    return awaited_sources


def mark(
    connection: Connection, source_ids: Collection[int], before: datetime | None
) -> datetime | None:
    """The lowest mark of these sources. None if one of them has none.

    With `before`, it is also no later than the first window that has changed since that time.
    """
    from etlmanage.ledger.schema import views  # few runs need them

    view = views.sources.c
    marks = list(connection.scalars(select(view.time_mark).where(view.source_id.in_(source_ids))))
    if not marks or None in marks:
        return None
    lowest: datetime = min(marks)
    if before:
        has_changed = (c.ended_at >= before) | (c.lost_at >= before)
        query = select(func.min(c.time_start)).where(c.source_id.in_(source_ids), has_changed)
        if first_changed := connection.scalar(query):
            lowest = min(lowest, first_changed)
    return lowest


def redo_overlapping(connection: Connection, ids: Collection[int], cause: Cause) -> None:
    """Mark as stale what has waited for the time windows among these increments, which changed."""
    for consumer in _waiting_consumers(connection):
        # The sum keeps the planner to the primary key.
        is_awaited = among(c.source_id + 0, _awaited_source_ids(connection, consumer))
        windows = select(c.time_start, c.time_end).where(is_awaited).order_by(c.time_start)
        for batch in batches(ids):
            for start, end in _merged(connection.execute(windows.where(c.id.in_(batch)))):
                _mark_stale_between(connection, consumer, start, end, cause)


def _merged(spans: Iterable[Sequence[datetime]]) -> list[tuple[datetime, datetime]]:
    """Merge the spans that touch or overlap. They must come in the order of their starts."""
    merged: list[tuple[datetime, datetime]] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            last_start, last_end = merged[-1]
            merged[-1] = (last_start, max(last_end, end))
        else:
            merged.append((start, end))
    return merged


def redo_lookback(connection: Connection, window: IncrementRecord, lookback: timedelta) -> None:
    """Mark as stale what has waited for the stretch before a window, which may have got rows."""
    for consumer in _waiting_consumers(connection):
        if window.source_id in _awaited_source_ids(connection, consumer):
            start = window.start - lookback
            _mark_stale_between(connection, consumer, start, window.start, Cause.AWAITED)


def catch_up(connection: Connection, consumer: SourceRecord) -> None:
    """Mark as stale what a consumer has loaded before a window that it should have waited for.

    This is for a consumer that begins to wait, or whose ledger was rebuilt.
    """
    if not _store_stems(connection, consumer):
        return
    awaited_ids = _awaited_source_ids(connection, consumer)
    for window in increments.where(connection, c.source_id.in_(awaited_ids)):
        if window.generation and isinstance(window.start, datetime):
            cause = Cause.LOST_ROWS if window.shrink_generation else Cause.AWAITED
            is_older = c.epoch < window.epoch
            _mark_stale_between(connection, consumer, window.start, window.end, cause, is_older)


def _store_stems(connection: Connection, consumer: SourceRecord) -> bool:
    """Store in each increment the time window that it stems from. False if none has one."""
    query = select(c.id).where(c.job_id == consumer.job_id, c.source_id == consumer.id)
    stems = increments.stems(connection, connection.scalars(query).all())
    rows = [
        {"wanted_id": id, "stem_start": stem.start, "stem_end": stem.end}
        for id, stem in stems.items()
        if isinstance(stem.start, datetime)
    ]
    if rows:
        connection.execute(update(increment).where(c.id == bindparam("wanted_id")), rows)
    return bool(rows)


def _waiting_consumers(connection: Connection) -> list[SourceRecord]:
    return sources.where(connection, sources.c.wait_for.is_not(None))


def _awaited_source_ids(connection: Connection, consumer: SourceRecord) -> set[int]:
    """The sources of time windows in all the jobs that the consumer waits for."""
    ids = set()
    for name in json.loads(consumer.wait_for or "[]"):
        for source in awaited(connection, name, consumer):
            if source.kind is SourceKind.TIME:
                ids.add(source.id)
    return ids


def _mark_stale_between(
    connection: Connection,
    consumer: SourceRecord,
    start: datetime,
    end: datetime,
    cause: Cause,
    *conditions: ColumnElement[bool],
) -> None:
    """Mark as stale the consumer's increments whose stem overlaps `start <= x < end`."""
    overlaps = (c.source_id == consumer.id, c.stem_end > start, c.stem_start < end)
    taken_rows.mark_stale(connection, cause, *overlaps, *conditions)
