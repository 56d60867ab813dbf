"""Which increments of other jobs a consumer has yet to take, or to take again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Select,
    case,
    exists,
    func,
    literal,
    select,
    true,
)

from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.increments import c
from etlmanage.ledger.rows import among
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema.tables import increment, job, source
from etlmanage.model.batches import batches
from etlmanage.model.records import IncrementRecord, IncrementStatus, SourceRecord

_mine, _family = increment.alias("mine"), job.alias("family")
_NAME = func.coalesce(source.c.was_named, source.c.name)
_DONE = c.status == IncrementStatus.DONE.value
_RUNNING = c.status == IncrementStatus.RUNNING.value
_GONE = (c.status == IncrementStatus.SKIPPED.value) & c.retracted


class Offer(NamedTuple):
    id: int
    generation: int
    shrink_generation: int
    retracted: bool
    taken_as: int | None
    seen: int | None


class Scope(NamedTuple):
    """What a consumer's source takes from. It goes by families, so partitions cost nothing."""

    consumer: SourceRecord
    family_ids: list[int]
    has_recent: bool
    """Whether one of them has an increment from `scan_from` on."""
    upserting: int | None
    """One that upserts by hand into a target."""

    def select(self, *columns: ColumnElement[Any]) -> Select[Any]:
        """From the recent upstream increments, each beside the consumer's own that took it."""
        taken = (_mine.c.upstream_id == c.id) & (_mine.c.source_id == self.consumer.id)
        found = select(*columns).outerjoin_from(increment, _mine, taken)
        return self.narrow(found).where(c.epoch >= self.consumer.scan_from)

    def narrow(self, query: Select[Any]) -> Select[Any]:
        if (name := self.consumer.upstream_source) is not None:
            query = query.join(source, (source.c.id == c.source_id) & (name == _NAME))
        # Not a join, which a planner might begin at the jobs.
        is_meant = select(job.c.id).where(job.c.id == c.job_id, _is_named(job, self.consumer))
        return query.where(among(c.family_id, self.family_ids), is_meant.scalar_subquery() > 0)

    def untaken(
        self, done: ColumnElement[bool], generation: ColumnElement[int]
    ) -> ColumnElement[bool]:
        new = done & _mine.c.id.is_(None) & (c.id >= self.consumer.start) & ~c.only_deletes
        if self.consumer.ignores_replays:
            return new
        return new | ((done | _GONE) & (generation > _mine.c.upstream_seen))


def scope(connection: Connection, consumer: SourceRecord) -> Scope:
    """With `scan_from` as it is now."""
    name, item, f = str(consumer.upstream_job), consumer.upstream_work_item, _family.c
    named = [_is_named(one, consumer) & _has_source(one, consumer) for one in (_family, job)]
    step = select(job.c.id).where(job.c.owner_id == f.id, named[1]).limit(1).scalar_subquery()
    since = select(source.c.scan_from).where(source.c.id == consumer.id).scalar_subquery()
    newest = select(c.epoch).where(c.family_id == f.id).order_by(c.epoch.desc()).limit(1)
    by_hand = f.upserts & f.target.is_not(None) & f.table_keys.is_(None)
    found = select(f.id, newest.scalar_subquery(), by_hand, since).where(
        f.owner_id.is_(None),
        f.name.in_(jobs.with_owners(name)) | _is_below(_family, name),
        *([] if item is None else [f.work_item == item]),
        case((named[0], f.id), else_=step) > 0,
    )
    rows = connection.execute(found.order_by(f.id)).all()
    return Scope(
        replace(consumer, scan_from=rows[0][3]) if rows else consumer,
        [id for id, *_ in rows],
        any(epoch and epoch >= lowest for _, epoch, _, lowest in rows),
        next((id for id, _, upserts, _ in rows if upserts), None),
    )


def _is_named(one: FromClause, consumer: SourceRecord) -> ColumnElement[bool]:
    name = str(consumer.upstream_job)
    named = (one.c.name == name) | (one.c.owner_id.is_not(None) & _is_below(one, name))
    # A step that consumes its own job must not be offered what it has loaded itself.
    return named if consumer.upstream_source else named & (one.c.id != consumer.job_id)


def _is_below(one: FromClause, name: str) -> ColumnElement[bool]:
    start = literal(f"{name}/")  # LIKE may ignore case
    return func.substr(one.c.name, 1, func.char_length(start)) == start


def _has_source(one: FromClause, consumer: SourceRecord) -> ColumnElement[bool]:
    if (name := consumer.upstream_source) is None:
        return true()
    found = exists().where(source.c.job_id == one.c.id, literal(name) == _NAME)
    return found.correlate_except(source)


def offers(
    connection: Connection, scope: Scope, uncommitted: Mapping[int, int], before: datetime | None
) -> list[Offer]:
    """Finished increments that the consumer has not taken in their present generation.

    `uncommitted` has, by id, the generations that the consumer's own transaction has finished.
    With `before`, what has finished since then is left for a later run.
    """
    done = _done_before(before)
    generation: ColumnElement[int] = c.generation
    if uncommitted:
        done = done | c.id.in_(uncommitted)
        generation = case(dict(uncommitted), value=c.id, else_=c.generation)
    found = scope.select(
        c.id, generation, c.shrink_generation, _GONE, _mine.c.id, _mine.c.upstream_seen
    ).where(scope.untaken(done, generation))
    return sorted(map(Offer._make, connection.execute(found)))


def _done_before(moment: datetime | None) -> ColumnElement[bool]:
    if moment is None:
        return _DONE
    return _DONE & (c.ended_at < moment) & (c.lost_at.is_(None) | (c.lost_at < moment))


def finished(connection: Connection, id: int, before: datetime | None) -> IncrementRecord | None:
    return next(iter(increments.where(connection, c.id == id, _done_before(before))), None)


def stemming_from(connection: Connection, ids: Collection[int], source_id: int) -> int | None:
    """One of these increments that was made, at any depth, from an increment of that source."""
    heirs = {id: id for id in ids}
    while heirs:
        above = {}
        for batch in batches(heirs):
            made = select(c.id, c.source_id, c.upstream_id).where(c.id.in_(batch))
            for id, of_source, upstream_id in connection.execute(made):
                if of_source == source_id:
                    return heirs[id]
                if upstream_id is not None:
                    above[upstream_id] = heirs[id]
        heirs = above
    return None


def move_scan(connection: Connection, scope: Scope, ceiling: int) -> int:
    """Raise `scan_from` to the lowest epoch with which an increment may yet be offered.

    `ceiling` is an id drawn before the scope was read. An increment yet to finish is running now,
    or gets the id of a job that is running now, or draws a new one. Whatever finishes one under an
    old epoch calls `sources.offer_again`, which takes the same lock on the producer.
    """
    jobs.lock(connection, scope.family_ids)
    scope = scope._replace(consumer=sources.get(connection, scope.consumer.id, lock=True))
    i = instances.c
    family = select(func.coalesce(job.c.owner_id, job.c.id)).where(job.c.id == i.job_id)
    # "+ 0" keeps the planner from walking the whole history in search of the first match.
    live = select(func.min(i.id + 0)).where(
        instances.OPEN, instances.RUNNING, among(family.scalar_subquery(), scope.family_ids)
    )
    left = scope.select(func.min(c.epoch + 0)).where(_RUNNING | scope.untaken(_DONE, c.generation))
    # In one statement: between two, a run could end, or an increment be finished, unseen.
    found = connection.execute(select(live.scalar_subquery(), left.scalar_subquery())).one()
    lowest: int = min(filter(None, (*found, ceiling)))
    if lowest > scope.consumer.scan_from:
        sources.change(connection, scope.consumer.id, scan_from=lowest)
    return max(lowest, scope.consumer.scan_from)


def last_taken_elsewhere(connection: Connection, scope: Scope) -> int | None:
    """The newest increment in scope that the consumer's job has taken through another source."""
    consumer = scope.consumer
    taken = (_mine.c.upstream_id == c.id) & (_mine.c.job_id == consumer.job_id)
    found = select(func.max(c.id)).join_from(increment, _mine, taken)
    others = [
        one.id for one in sources.of_job(connection, consumer.job_id) if one.id != consumer.id
    ]
    newest: int | None = connection.scalar(scope.narrow(found).where(_mine.c.source_id.in_(others)))
    return newest


def finished_in(
    connection: Connection, ids: list[int], target: str, before: datetime | None
) -> list[IncrementRecord]:
    """Those of these increments, up to a batch, that the ledger has as done in that target."""
    there = (c.receipted_at.is_not(None), job.c.target == target)
    return increments.where(connection, c.id.in_(ids), _done_before(before), *there)
