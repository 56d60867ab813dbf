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
from etlmanage.ledger.rows import evidence_text, read_piece, read_progress, typed_bound
from etlmanage.ledger.schema.tables import attempt, increment, job, source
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

c = increment.c
OPEN = c.open_since.is_not(None)
NO_SOURCE = c.source_id.is_(None)

_WORDS = {
    "status": IncrementStatus,
    "action": Action,
    "cause": Cause,
    "stale": Cause,
    "prior_status": IncrementStatus,
}
_PLAIN = [name for name in IncrementRecord.__dataclass_fields__ if name in c]


@cache
def _select() -> Select[Any]:
    names = (job.c.name.label("job"), job.c.work_item, source.c.name.label("source"))
    named = select(increment, *names).join_from(increment, job)
    return named.outerjoin(source, source.c.id == c.source_id)


def _open_and_idle(condition: ColumnElement[bool]) -> Statement:
    mine = (c.family_id == bindparam("family"), OPEN, c.status != "running", condition)
    return Statement(lambda: _select().where(*mine))


_IN_DOUBT = _open_and_idle(c.in_doubt)
# No index has this expression, so the planner keeps to that of open rows.
_OPEN_ONES = _open_and_idle(func.coalesce(c.source_id, 0) == bindparam("source"))


def _record(row: Mapping[Any, Any]) -> IncrementRecord:
    values: dict[str, Any] = {name: row[name] for name in (*_PLAIN, "job", "work_item", "source")}
    values.update({name: kind(row[name]) for name, kind in _WORDS.items() if row[name]})
    return IncrementRecord(**values, piece=read_piece(row), progress=read_progress(row))


def _fetch(connection: Connection, query: Select[Any]) -> list[IncrementRecord]:
    return [_record(row) for row in connection.execute(query).mappings()]


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[IncrementRecord]:
    """Oldest first: windows by their start, all others by id."""
    return sorted(_fetch(connection, _select().where(*conditions)), key=age)


def _ask(connection: Connection, query: Statement, **values: int) -> list[IncrementRecord]:
    return sorted(map(_record, query.send(connection, values).rows), key=age)


def age(record: IncrementRecord) -> tuple[Any, ...]:
    return (record.source_id or 0, 0 if record.start is None else record.start, record.id)


def get(connection: Connection, id: int, *, lock: bool = False) -> IncrementRecord | None:
    if lock:
        connection.execute(select(c.id).where(c.id == id).with_for_update())
    return next(iter(where(connection, c.id == id)), None)


def by_ids(connection: Connection, ids: Iterable[int]) -> Iterator[IncrementRecord]:
    for batch in batches(ids):
        yield from where(connection, c.id.in_(batch))


def listed(connection: Connection, ids: Iterable[int]) -> list[IncrementRecord]:
    return list(by_ids(connection, ids))


def claimable(
    connection: Connection, family_id: int, source_id: int | None
) -> list[IncrementRecord]:
    """The unfinished and queued increments of a source, or those without one, that nobody holds."""
    return [one for one in open_ones(connection, family_id, source_id) if one.is_open]


def open_ones(
    connection: Connection, family_id: int, source_id: int | None
) -> list[IncrementRecord]:
    """As `claimable`, with the stale."""
    return _ask(connection, _OPEN_ONES, family=family_id, source=source_id or 0)


def stems(connection: Connection, ids: Iterable[int]) -> dict[int, IncrementRecord]:
    """For each, the increment that it was made from through all upstream jobs, or itself."""
    found = {one.id: one for one in by_ids(connection, ids)}
    wanted = {one.piece.upstream_id for one in found.values()}
    while above := {one.id: one for one in by_ids(connection, filter(None, wanted))}:
        found = {id: above.get(one.piece.upstream_id or 0, one) for id, one in found.items()}
        wanted = {one.piece.upstream_id for one in above.values()}
    return found


def after(connection: Connection, record: IncrementRecord) -> list[IncrementRecord]:
    """The increments of the same source that come later."""
    later = [c[name] > start for name, start in typed_bound("start", record.start).items()]
    mine = (c.job_id == record.job_id, c.source_id == record.source_id)
    return where(connection, *mine, *(later or [c.id > record.id]))


def overlapping(
    connection: Connection, source_id: int, start: Bound, end: Bound
) -> list[IncrementRecord]:
    """The windows that share a point with `start <= x < end`."""
    return where(connection, *within(source_id, start, end))


def within(source_id: int, start: Bound, end: Bound) -> list[ColumnElement[bool]]:
    """The conditions of `overlapping`."""
    [starts], [ends] = typed_bound("start", start), typed_bound("end", end)
    return [c.source_id == source_id, c[starts] < end, c[ends] > start, c[starts] < c[ends]]


def page(
    connection: Connection, *conditions: ColumnElement[bool], after: int, size: int
) -> list[IncrementRecord]:
    """The next so many, by id."""
    ids = select(c.id).where(*conditions, c.id > after).order_by(c.id).limit(size)
    return listed(connection, connection.scalars(ids).all())


def of_source(connection: Connection, of: SourceRecord) -> list[IncrementRecord]:
    return where(connection, c.job_id == of.job_id, c.source_id == of.id)


def ids_of(connection: Connection, of: SourceRecord, *conditions: ColumnElement[bool]) -> list[int]:
    return list(connection.scalars(select(c.id).where(c.source_id == of.id, *conditions)))


def has_any(connection: Connection, of: SourceRecord, *conditions: ColumnElement[bool]) -> bool:
    found = select(c.id).where(c.job_id == of.job_id, c.source_id == of.id, *conditions)
    return connection.scalar(found.limit(1)) is not None


def done_before(connection: Connection, record: IncrementRecord, ids: Iterable[int]) -> set[int]:
    """Those of its source that were done before its latest attempt began."""
    began = connection.scalar(select(c.started_at).where(c.id == record.id))
    done = (c.source_id == record.source_id, c.status == "done", c.ended_at <= began)
    each = (select(c.id).where(c.id.in_(some), *done) for some in batches(ids))
    return {id for query in each for id in connection.scalars(query)}


def worked_on_by(connection: Connection, instance_ids: Iterable[int]) -> list[IncrementRecord]:
    """The increments whose latest attempt these instances made, or that they once finished."""
    ids: set[int] = set()
    for batch in batches(instance_ids):
        finished = (attempt.c.instance_id.in_(batch), attempt.c.message.is_(None))
        ids.update(connection.scalars(select(attempt.c.increment_id).where(*finished)))
        ids.update(connection.scalars(select(c.id).where(c.instance_id.in_(batch))))
    return list(by_ids(connection, ids))


def in_doubt(connection: Connection, family_id: int) -> list[IncrementRecord]:
    """Increments that nobody holds, and of which the target may know more than the ledger."""
    return _ask(connection, _IN_DOUBT, family=family_id)


def last_receipted(connection: Connection, family_id: int) -> list[IncrementRecord]:
    """A few increments, one of which made the job's latest finishing commit in the target.

    The one recorded last need not be it: another, in flight beside it, may have committed later.
    But that one was recorded after this one began.
    """
    return _ask(connection, _last_receipted, family=family_id)


@Statement
def _last_receipted() -> Select[Any]:
    mine = (c.family_id == bindparam("family"), c.receipted_at.is_not(None))
    began = case((c.started_at < c.receipted_at, c.started_at), else_=c.receipted_at)
    since = select(began).where(*mine).order_by(c.receipted_at.desc()).limit(1).correlate(None)
    return _select().where(*mine, c.receipted_at >= since.scalar_subquery())


def in_scope(connection: Connection, family_id: int, scope_id: int) -> list[IncrementRecord]:
    """The increments that a run and its steps are themselves, over all tries."""
    return where(connection, c.scope_id == scope_id, c.family_id + 0 == family_id)


def may_be_cleaned_up(connection: Connection, record: IncrementRecord) -> bool:
    """Whether an attempt at the waiting replay may have called cleanup=, which nothing undoes."""
    clearing = connection.scalar(select(job.c.clearing).where(job.c.id == record.job_id))
    return clearing == Clearing.CLEANUP and record.status is IncrementStatus.FAILED


def by_hash(
    connection: Connection, source_id: int, column: str, hashes: Collection[str]
) -> list[IncrementRecord]:
    """By `key_hash` or `path_hash`, up to a batch of them."""
    return where(connection, c.source_id == source_id, c[column].in_(hashes))


def known_keys(connection: Connection, source_id: int, hashes: Collection[str]) -> set[str]:
    found = select(c.key_hash).where(c.source_id == source_id, c.key_hash.in_(hashes))
    return set(connection.scalars(found))


def keys_before(connection: Connection, of: SourceRecord, epoch: int, most: int) -> dict[str, int]:
    """The epoch of each of the keys that were last worked on before that one, newest first."""
    mine = (c.job_id == of.job_id, c.source_id + 0 == of.id, c.epoch < epoch)
    found = select(c.key_hash, c.epoch).where(*mine).order_by(c.epoch.desc()).limit(most)
    return {row.key_hash: row.epoch for row in connection.execute(found)}


def newest_version(
    connection: Connection, source_id: int, key_hash: str, *conditions: ColumnElement[bool]
) -> IncrementRecord | None:
    query = _select().where(c.source_id == source_id, c.key_hash == key_hash, *conditions)
    return next(iter(_fetch(connection, query.order_by(c.key_version.desc()).limit(1))), None)


def mark(connection: Connection, of: SourceRecord) -> Any:
    """The point before which every window of the source is done or skipped, as reports show it."""
    from etlmanage.ledger.schema import views  # few runs need them

    s = views.sources.c
    column = s.time_mark if of.kind is SourceKind.TIME else s.offset_mark
    return connection.scalar(select(column).where(s.source_id == of.id))


def first_failure(connection: Connection, record: IncrementRecord) -> int | None:
    """The epoch of its first attempt since it was last finished, unless that is the latest."""
    a = attempt.c
    since = (a.increment_id == record.id, a.epoch > record.queued_epoch)
    epoch: int | None = connection.scalar(select(func.min(a.epoch)).where(*since))
    return epoch


def window_before(
    connection: Connection, source_id: int, end: int | None, *conditions: ColumnElement[bool]
) -> IncrementRecord | None:
    """The last offset window that meets the conditions, and begins before `end` if there is one."""
    mine = [c.source_id == source_id, c.offset_start < c.offset_end, *conditions]
    if end is not None:
        mine.append(c.offset_start < end)
    start = select(c.offset_start).where(*mine).order_by(c.offset_start.desc()).limit(1)
    newest = c.offset_start == start.correlate(None).scalar_subquery()
    return next(iter(where(connection, *mine, newest)), None)


def set_last_row(connection: Connection, id: int, last_row: str) -> None:
    if record := get(connection, id, lock=True):
        evidence = evidence_text(replace(record.progress.evidence, last_row=last_row))
        connection.execute(update(increment).where(c.id == id).values(evidence=evidence))
