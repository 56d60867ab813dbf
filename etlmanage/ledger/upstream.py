"""Which increments of other jobs a consumer has yet to take, or to take again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, case, func, select

from etlmanage.ledger import increments, instances, jobs, sources
from etlmanage.ledger.increments import OPEN, c
from etlmanage.ledger.rows import among, batches
from etlmanage.ledger.tables import increment, job, source
from etlmanage.records import IncrementRecord, IncrementStatus, SourceRecord

_mine = increment.alias("mine")
_NAME = func.coalesce(source.c.was_named, source.c.name)
_DONE = c.status == IncrementStatus.DONE.value
_GONE = (c.status == IncrementStatus.SKIPPED.value) & c.retracted


class Offer(NamedTuple):
    id: int
    generation: int
    shrink_generation: int
    retracted: bool
    taken_as: int | None
    seen: int | None


class Scope(NamedTuple):
    """What a consumer's source takes from."""

    consumer: SourceRecord
    job_ids: list[int]
    source_name: str | None

    def select(self, *columns: ColumnElement[Any]) -> Select[Any]:
        """From the recent upstream increments, each beside the consumer's own that took it."""
        taken = (_mine.c.upstream_id == c.id) & (_mine.c.source_id == self.consumer.id)
        found = select(*columns).outerjoin_from(increment, _mine, taken)
        return self.narrow(found).where(c.epoch >= self.consumer.scan_from)

    def narrow(self, query: Select[Any]) -> Select[Any]:
        if self.source_name is not None:
            named = (source.c.id == c.source_id) & (self.source_name == _NAME)
            query = query.join(source, named)
        return query.where(among(c.job_id, self.job_ids))

    def untaken(
        self, done: ColumnElement[bool], generation: ColumnElement[int]
    ) -> ColumnElement[bool]:
        new = done & _mine.c.id.is_(None) & (c.id >= self.consumer.start) & ~c.only_deletes
        if self.consumer.ignores_replays:
            return new
        return new | ((done | _GONE) & (generation > _mine.c.upstream_seen))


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

    `ceiling` is an id drawn before the scope was read. An increment yet to finish is open now, or
    gets the id of an instance running now, or draws a new one. The producers' rows stay locked,
    so that a reconcile cannot slip older work in meanwhile.
    """
    jobs.await_starts(connection, scope.job_ids)
    i = instances.c
    # "+ 0" keeps the planner from walking the whole history in search of the first match.
    running = select(func.min(i.id + 0)).where(
        among(i.job_id, scope.job_ids), instances.OPEN, instances.RUNNING
    )
    live = connection.scalar(running)
    # Only then, and in one statement: between two, a queued and cancelled replay could hide.
    scope = scope._replace(consumer=sources.get(connection, scope.consumer.id, lock=True))
    left = scope.select(func.min(c.epoch + 0)).where(OPEN | scope.untaken(_DONE, c.generation))
    lowest: int = min(filter(None, (live, connection.scalar(left), ceiling)))
    if not scope.job_ids or lowest <= scope.consumer.scan_from:
        return scope.consumer.scan_from
    sources.change(connection, scope.consumer.id, scan_from=lowest)
    return lowest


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


def consumers_of(
    connection: Connection, ids: list[int], *, only_followers: bool = True
) -> list[int]:
    """The increments that took one of these, up to a batch of them."""
    follows = (source.c.id == c.source_id, ~source.c.ignores_replays) * only_followers
    return list(connection.scalars(select(c.id).where(c.upstream_id.in_(ids), *follows)))
