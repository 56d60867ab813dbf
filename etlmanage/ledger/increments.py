"""Reading the ledger of increments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    bindparam,
    case,
    func,
    select,
    update,
)

from etlmanage.db.statements import Statement
from etlmanage.ledger.rows import bound_column, evidence_text, read_piece, read_progress
from etlmanage.ledger.schema import tables
from etlmanage.model.batches import batches
from etlmanage.model.records import (
    Action,
    Bound,
    Cause,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    SourceKind,
    SourceRecord,
)

c = tables.increment.c
OPEN = c.open_since.is_not(None)
NO_SOURCE = c.source_id.is_(None)
IS_MARKED = c.evidence.contains('"is_marked"')
"""The window was skipped because the mark was set past it."""

_ENUM_COLUMNS = {
    "status": IncrementStatus,
    "action": Action,
    "cause": Cause,
    "stale": Cause,
    "prior_status": IncrementStatus,
}
_RECORD_COLUMNS = [name for name in IncrementRecord.__dataclass_fields__ if name in c]
_JOINED_COLUMNS = ["job", "work_item", "source"]


@cache
def _select() -> Select[Any]:
    """The query for records: increments, with the names of their job and source."""
    job = tables.job.c
    source = tables.source.c
    return (
        select(tables.increment, job.name.label("job"), job.work_item, source.name.label("source"))
        .join_from(tables.increment, tables.job)
        .outerjoin(tables.source, source.id == c.source_id)
    )


def _open_and_not_running(condition: ColumnElement[bool]) -> Statement:
    conditions = (c.family_id == bindparam("family"), OPEN, c.status != "running", condition)
    return Statement(lambda: _select().where(*conditions))


_IN_DOUBT = _open_and_not_running(c.in_doubt)
# No index has this expression, so the planner keeps to that of open rows.
_OPEN_OF_SOURCE = _open_and_not_running(func.coalesce(c.source_id, 0) == bindparam("source"))


@Statement
def _last_receipted() -> Select[Any]:
    has_receipt = (c.family_id == bindparam("family"), c.receipted_at.is_not(None))
    began = case((c.started_at < c.receipted_at, c.started_at), else_=c.receipted_at)
    last_one_began = select(began).where(*has_receipt).order_by(c.receipted_at.desc()).limit(1)
    since = last_one_began.correlate(None).scalar_subquery()
    return _select().where(*has_receipt, c.receipted_at >= since)


def _from_row(row: Mapping[Any, Any]) -> IncrementRecord:
    values: dict[str, Any] = {name: row[name] for name in (*_RECORD_COLUMNS, *_JOINED_COLUMNS)}
    for name, enum in _ENUM_COLUMNS.items():
        if row[name]:
            values[name] = enum(row[name])
    return IncrementRecord(**values, piece=read_piece(row), progress=read_progress(row))


def _fetch(connection: Connection, query: Select[Any]) -> list[IncrementRecord]:
    return [_from_row(row) for row in connection.execute(query).mappings()]


def _fetch_by_statement(
    connection: Connection, statement: Statement, **parameters: int
) -> list[IncrementRecord]:
    rows = statement.send(connection, parameters).rows
    return sorted(map(_from_row, rows), key=age)


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[IncrementRecord]:
    """The increments that meet the conditions, oldest first."""
    return sorted(_fetch(connection, _select().where(*conditions)), key=age)


def age(record: IncrementRecord) -> tuple[Any, ...]:
    """A key that sorts by source, then oldest first: windows by their start, all others by id."""
    start = 0 if record.start is None else record.start
    return (record.source_id or 0, start, record.id)


def page(
    connection: Connection, *conditions: ColumnElement[bool], after: int, size: int
) -> list[IncrementRecord]:
    """The first `size` increments, by id, that meet the conditions and have an id above `after`."""
    ids = select(c.id).where(*conditions, c.id > after).order_by(c.id).limit(size)
    return listed(connection, connection.scalars(ids).all())


# By id.


def get(connection: Connection, id: int, *, lock: bool = False) -> IncrementRecord | None:
    if lock:
        connection.execute(select(c.id).where(c.id == id).with_for_update())
    records = where(connection, c.id == id)
    return records[0] if records else None


def by_ids(connection: Connection, ids: Iterable[int]) -> Iterator[IncrementRecord]:
    """The increments with these ids, read a batch at a time."""
    for batch in batches(ids):
        yield from where(connection, c.id.in_(batch))


def listed(connection: Connection, ids: Iterable[int]) -> list[IncrementRecord]:
    """The increments with these ids, all at once, so that the list outlasts the transaction."""
    return list(by_ids(connection, ids))


def stems(connection: Connection, ids: Iterable[int]) -> dict[int, IncrementRecord]:
    """For each id, the increment that it was made from through all upstream jobs, or itself."""
    level = {record.id: record for record in by_ids(connection, ids)}
    stem_of = dict(level)
    while level:
        upstream_ids = {record.piece.upstream_id for record in level.values()}
        level = {record.id: record for record in by_ids(connection, filter(None, upstream_ids))}
        for id, stem in stem_of.items():
            if stem.piece.upstream_id in level:
                stem_of[id] = level[stem.piece.upstream_id]
    return stem_of


# Of a job and its runs.


def claimable(
    connection: Connection, family_id: int, source_id: int | None
) -> list[IncrementRecord]:
    """The unfinished and queued increments of a source, or those without one, that nobody holds."""
    return [record for record in open_and_idle(connection, family_id, source_id) if record.is_open]


def open_and_idle(
    connection: Connection, family_id: int, source_id: int | None
) -> list[IncrementRecord]:
    """The claimable increments, together with finished ones that are stale or in doubt."""
    return _fetch_by_statement(connection, _OPEN_OF_SOURCE, family=family_id, source=source_id or 0)


def in_doubt(connection: Connection, family_id: int) -> list[IncrementRecord]:
    """Increments that nobody holds, and of which the target may know more than the ledger."""
    return _fetch_by_statement(connection, _IN_DOUBT, family=family_id)


def last_receipted(connection: Connection, family_id: int) -> list[IncrementRecord]:
    """A few increments, one of which made the job's latest finishing commit in the target.

    The one recorded last need not be it: another, in flight beside it, may have committed later.
    But that one was recorded after this one began.
    """
    return _fetch_by_statement(connection, _last_receipted, family=family_id)


def in_scope(connection: Connection, family_id: int, scope_id: int) -> list[IncrementRecord]:
    """The increments that a run and its steps are themselves, over all tries."""
    # The sum keeps the planner to the index of scopes.
    return where(connection, c.scope_id == scope_id, c.family_id + 0 == family_id)


def worked_on_by(connection: Connection, instance_ids: Iterable[int]) -> list[IncrementRecord]:
    """The increments whose latest attempt these instances made, or that they once finished."""
    attempt = tables.attempt.c
    ids: set[int] = set()
    for batch in batches(instance_ids):
        has_finished = (attempt.instance_id.in_(batch), attempt.message.is_(None))
        ids.update(connection.scalars(select(attempt.increment_id).where(*has_finished)))
        ids.update(connection.scalars(select(c.id).where(c.instance_id.in_(batch))))
    return listed(connection, ids)


# Of a source.


def of_source(connection: Connection, source: SourceRecord) -> list[IncrementRecord]:
    return where(connection, c.job_id == source.job_id, c.source_id == source.id)


def ids_of(
    connection: Connection, source: SourceRecord, *conditions: ColumnElement[bool]
) -> list[int]:
    return list(connection.scalars(select(c.id).where(c.source_id == source.id, *conditions)))


def has_any(connection: Connection, source: SourceRecord, *conditions: ColumnElement[bool]) -> bool:
    query = select(c.id).where(c.job_id == source.job_id, c.source_id == source.id, *conditions)
    return connection.scalar(query.limit(1)) is not None


def after(connection: Connection, record: IncrementRecord) -> list[IncrementRecord]:
    """The increments of the same source that come later: by their start, or else by id."""
    if record.start is None:
        is_later = c.id > record.id
    else:
        is_later = c[bound_column("start", record.start)] > record.start
    return where(connection, c.job_id == record.job_id, c.source_id == record.source_id, is_later)


def done_before(connection: Connection, record: IncrementRecord, ids: Iterable[int]) -> set[int]:
    """Which of `ids` are of this increment's source, and were done before its latest attempt."""
    began = connection.scalar(select(c.started_at).where(c.id == record.id))
    was_done = (c.source_id == record.source_id, c.status == "done", c.ended_at <= began)
    done_ids: set[int] = set()
    for batch in batches(ids):
        done_ids.update(connection.scalars(select(c.id).where(c.id.in_(batch), *was_done)))
    return done_ids


# Windows.


def overlapping(
    connection: Connection, source_id: int, start: Bound, end: Bound
) -> list[IncrementRecord]:
    """The windows that share a point with `start <= x < end`."""
    return where(connection, *within(source_id, start, end))


def within(source_id: int, start: Bound, end: Bound) -> list[ColumnElement[bool]]:
    """The conditions that a window of the source shares a point with `start <= x < end`."""
    window_start = c[bound_column("start", start)]
    window_end = c[bound_column("end", end)]
    is_not_empty = window_start < window_end
    return [c.source_id == source_id, window_start < end, window_end > start, is_not_empty]


def window_before(
    connection: Connection, source_id: int, end: int | None, *conditions: ColumnElement[bool]
) -> IncrementRecord | None:
    """The last offset window that meets the conditions, and begins before `end` if there is one."""
    wanted = [c.source_id == source_id, c.offset_start < c.offset_end, *conditions]
    if end is not None:
        wanted.append(c.offset_start < end)
    last_start = select(c.offset_start).where(*wanted).order_by(c.offset_start.desc()).limit(1)
    is_last = c.offset_start == last_start.correlate(None).scalar_subquery()
    windows = where(connection, *wanted, is_last)
    return windows[0] if windows else None


def mark(connection: Connection, source: SourceRecord) -> Any:
    """The point before which every window of the source is done or skipped, as reports show it."""
    from etlmanage.ledger.schema import views  # few runs need them

    view = views.sources.c
    column = view.time_mark if source.kind is SourceKind.TIME else view.offset_mark
    return connection.scalar(select(column).where(view.source_id == source.id))


# Items and files.


def by_hash(
    connection: Connection, source_id: int, column: str, hashes: Collection[str]
) -> list[IncrementRecord]:
    """The increments whose `key_hash` or `path_hash` is one of these. Give at most a batch."""
    return where(connection, c.source_id == source_id, c[column].in_(hashes))


def known_keys(connection: Connection, source_id: int, hashes: Collection[str]) -> set[str]:
    query = select(c.key_hash).where(c.source_id == source_id, c.key_hash.in_(hashes))
    return set(connection.scalars(query))


def keys_before(
    connection: Connection, source: SourceRecord, epoch: int, most: int
) -> dict[str, int]:
    """The keys last worked on before `epoch`, each with its own epoch: the `most` newest."""
    query = (
        select(c.key_hash, c.epoch)
        # The sum keeps the planner to the index of epochs.
        .where(c.job_id == source.job_id, c.source_id + 0 == source.id, c.epoch < epoch)
        .order_by(c.epoch.desc())
        .limit(most)
    )
    return {row.key_hash: row.epoch for row in connection.execute(query)}


def newest_version(
    connection: Connection, source_id: int, key_hash: str, *conditions: ColumnElement[bool]
) -> IncrementRecord | None:
    """The newest of the increments under one key that meet the conditions."""
    query = _select().where(c.source_id == source_id, c.key_hash == key_hash, *conditions)
    records = _fetch(connection, query.order_by(c.key_version.desc()).limit(1))
    return records[0] if records else None


# About one increment.


def may_be_cleaned_up(connection: Connection, record: IncrementRecord) -> bool:
    """Whether an attempt at the waiting replay may have called cleanup=, which nothing undoes."""
    job = tables.job.c
    clearing = connection.scalar(select(job.clearing).where(job.id == record.job_id))
    return clearing == Clearing.CLEANUP and record.status is IncrementStatus.FAILED


def first_failure(connection: Connection, record: IncrementRecord) -> int | None:
    """The epoch of its first attempt since it was last finished. None if that is the latest."""
    attempt = tables.attempt.c
    since_queued = (attempt.increment_id == record.id, attempt.epoch > record.queued_epoch)
    epoch: int | None = connection.scalar(select(func.min(attempt.epoch)).where(*since_queued))
    return epoch


def set_last_row(connection: Connection, id: int, last_row: str) -> None:
    """Replace the `last_row` of the increment's evidence."""
    if record := get(connection, id, lock=True):
        evidence = evidence_text(replace(record.progress.evidence, last_row=last_row))
        connection.execute(update(tables.increment).where(c.id == id).values(evidence=evidence))
