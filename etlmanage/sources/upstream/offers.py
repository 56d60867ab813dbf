"""The statements on the control database by which a consumer finds its input.

They say which increments of other jobs it has yet to take, or to take again. As in `ledger/`, each
function takes a connection and never commits.
"""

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

from etlmanage.db.id_lists import among
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema.tables import increment, job, source
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, IncrementStatus, SourceRecord

_taker = increment.alias("mine")
"""The consumer's increment that has taken an upstream one. `increment` is the upstream one."""
_family = job.alias("family")

_SOURCE_NAME = func.coalesce(source.c.was_named, source.c.name)
_DONE = increment.c.status == IncrementStatus.DONE.value
_RUNNING = increment.c.status == IncrementStatus.RUNNING.value
_RETRACTED = (increment.c.status == IncrementStatus.SKIPPED.value) & increment.c.retracted


class Offer(NamedTuple):
    """An upstream increment that the consumer has not taken in its present generation."""

    id: int
    generation: int
    shrink_generation: int
    retracted: bool
    taken_as: int | None
    """The consumer's increment that took an earlier generation. None if it is new."""
    seen_generation: int | None
    """The latest generation that this increment of the consumer knows of."""
    is_ready: bool
    """False while it is being done again, or if it finished after the consumer's snapshot."""


@frozen
class Producers:
    """The jobs that a consumer's source takes from. By families, so partitions cost nothing."""

    consumer: SourceRecord
    family_ids: list[int]
    retired_ids: set[int]
    has_recent: bool
    """Whether one of them has an increment from the consumer's `scan_from` on."""
    upserting_id: int | None
    """The first of them that upserts by hand into a target, if any does."""

    def select_recent(self, *columns: ColumnElement[Any]) -> Select[Any]:
        """Select from their increments since `scan_from`, each beside its `_taker`, if any."""
        return self.select_all(*columns).where(increment.c.epoch >= self.consumer.scan_from)

    def select_all(self, *columns: ColumnElement[Any]) -> Select[Any]:
        has_taken = (_taker.c.upstream_id == increment.c.id) & (
            _taker.c.source_id == self.consumer.id
        )
        return self.narrow(select(*columns).outerjoin_from(increment, _taker, has_taken))

    def narrow(self, query: Select[Any]) -> Select[Any]:
        """Narrow a query of increments to the jobs and the source that the consumer names."""
        source_name = self.consumer.upstream_source
        if source_name is not None:
            is_of_source = (source.c.id == increment.c.source_id) & (source_name == _SOURCE_NAME)
            query = query.join(source, is_of_source)
        # Not a join, which a planner might begin at the jobs.
        named_job = select(job.c.id).where(
            job.c.id == increment.c.job_id, is_named(job, self.consumer)
        )
        in_families = among(increment.c.family_id, self.family_ids)
        return query.where(in_families, named_job.scalar_subquery() > 0)

    def is_untaken(
        self, is_done: ColumnElement[bool], generation: ColumnElement[int]
    ) -> ColumnElement[bool]:
        """The condition for an increment that is new to the consumer, or has changed since."""
        is_new = (
            is_done
            & _taker.c.id.is_(None)
            & (increment.c.id >= self.consumer.start)
            & ~increment.c.only_deletes
        )
        if self.consumer.ignores_replays:
            return is_new
        has_changed = (is_done | _RETRACTED) & (generation > _taker.c.upstream_seen)
        return is_new | has_changed


def find_producers(connection: Connection, consumer: SourceRecord) -> Producers:
    """Find the jobs that a consumer takes from, and read its `scan_from` anew."""
    family = _family.c
    newest_epoch = (
        select(increment.c.epoch)
        .where(increment.c.family_id == family.id)
        .order_by(increment.c.epoch.desc())
        .limit(1)
        .scalar_subquery()
    )
    upserts_by_hand = family.upserts & family.target.is_not(None) & family.table_keys.is_(None)
    scan_from = select(source.c.scan_from).where(source.c.id == consumer.id).scalar_subquery()
    query = select(family.id, family.retired_at, newest_epoch, upserts_by_hand, scan_from)
    rows = connection.execute(query.where(*_family_conditions(consumer)).order_by(family.id)).all()

    family_ids = []
    upserting_ids = []
    has_recent = False
    for family_id, _, epoch, upserts, lowest_epoch in rows:
        family_ids.append(family_id)
        if upserts:
            upserting_ids.append(family_id)
        if epoch and epoch >= lowest_epoch:
            has_recent = True
    if rows:
        *_, lowest_epoch = rows[0]  # it is the same in every row
        consumer = replace(consumer, scan_from=lowest_epoch)
    return Producers(
        consumer=consumer,
        family_ids=family_ids,
        retired_ids={row.id for row in rows if row.retired_at},
        has_recent=has_recent,
        upserting_id=upserting_ids[0] if upserting_ids else None,
    )


def _family_conditions(consumer: SourceRecord) -> list[ColumnElement[bool]]:
    """The conditions for a family whose job, or one of whose steps, the consumer takes from."""
    name = str(consumer.upstream_job)
    family = _family.c
    conditions: list[ColumnElement[bool]] = [
        family.owner_id.is_(None),
        family.name.in_(jobs.with_owners(name)) | _is_below(_family, name),
    ]
    if consumer.upstream_work_item is not None:
        conditions.append(family.work_item == consumer.upstream_work_item)
    job_produces = is_named(_family, consumer) & _has_source(_family, consumer)
    step_produces = is_named(job, consumer) & _has_source(job, consumer)
    first_step = select(job.c.id).where(job.c.owner_id == family.id, step_produces).limit(1)
    producer_id = case((job_produces, family.id), else_=first_step.scalar_subquery())
    return [*conditions, producer_id > 0]


def is_named(job_table: FromClause, consumer: SourceRecord) -> ColumnElement[bool]:
    """The condition for the job that the consumer names, and for its steps."""
    name = str(consumer.upstream_job)
    is_its_step = job_table.c.owner_id.is_not(None) & _is_below(job_table, name)
    has_name = (job_table.c.name == name) | is_its_step
    if consumer.upstream_source:
        return has_name
    # A step that consumes its own job must not be offered what it has loaded itself.
    return has_name & (job_table.c.id != consumer.job_id)


def _is_below(job_table: FromClause, name: str) -> ColumnElement[bool]:
    """The condition for a job whose name begins with this one and a slash."""
    prefix = literal(f"{name}/")  # LIKE may ignore case
    return func.substr(job_table.c.name, 1, func.char_length(prefix)) == prefix


def _has_source(job_table: FromClause, consumer: SourceRecord) -> ColumnElement[bool]:
    """The condition for a job that has the source which the consumer names, if it names one."""
    name = consumer.upstream_source
    if name is None:
        return true()
    has_source = exists().where(source.c.job_id == job_table.c.id, literal(name) == _SOURCE_NAME)
    return has_source.correlate_except(source)


def open_offers(
    connection: Connection,
    producers: Producers,
    uncommitted: Mapping[int, int],
    before: datetime | None,
) -> list[Offer]:
    """The finished increments that the consumer has not taken in their present generation.

    `uncommitted` has, by id, the generations that the consumer's own transaction has finished.
    With `before`, what has finished since then is not ready.
    """
    is_done = _DONE
    is_ready = _done_before(before) | _RETRACTED
    generation: ColumnElement[int] = increment.c.generation
    if uncommitted:
        is_done = is_done | increment.c.id.in_(uncommitted)
        is_ready = is_ready | increment.c.id.in_(uncommitted)
        generation = case(dict(uncommitted), value=increment.c.id, else_=increment.c.generation)
    columns = (
        increment.c.id,
        generation,
        increment.c.shrink_generation,
        _RETRACTED,
        _taker.c.id,
        _taker.c.upstream_seen,
        is_ready,
    )
    finished = producers.select_recent(*columns).where(producers.is_untaken(is_done, generation))
    was_done = increment.c.prior_status == IncrementStatus.DONE.value
    being_redone = producers.select_all(*columns).where(
        increments.OPEN, ~is_done, producers.is_untaken(was_done, generation)
    )
    # In one statement: between two, an increment could pass from one kind to the other unseen.
    rows = connection.execute(finished.union_all(being_redone))
    return sorted(map(Offer._make, rows))


def _done_before(moment: datetime | None) -> ColumnElement[bool]:
    if moment is None:
        return _DONE
    lost_at = increment.c.lost_at
    return _DONE & (increment.c.ended_at < moment) & (lost_at.is_(None) | (lost_at < moment))


def finished(
    connection: Connection, increment_id: int, before: datetime | None
) -> IncrementRecord | None:
    """Fetch the increment, if it is done, and was so before that moment."""
    records = increments.where(connection, increment.c.id == increment_id, _done_before(before))
    return records[0] if records else None


def finished_in(
    connection: Connection, ids: list[int], target: str, before: datetime | None
) -> list[IncrementRecord]:
    """Fetch those of a batch of increments that the ledger has as done in that target."""
    return increments.where(
        connection,
        increment.c.id.in_(ids),
        _done_before(before),
        increment.c.receipted_at.is_not(None),
        job.c.target == target,
    )


def stemming_from(connection: Connection, ids: Collection[int], source_id: int) -> int | None:
    """Find one of these increments that was made, at any depth, from one of that source."""
    # For each increment at this depth, the one of `ids` that was made from it.
    descendants = {increment_id: increment_id for increment_id in ids}
    while descendants:
        next_level = {}
        for batch in batches(descendants):
            query = select(increment.c.id, increment.c.source_id, increment.c.upstream_id)
            for row in connection.execute(query.where(increment.c.id.in_(batch))):
                if row.source_id == source_id:
                    return descendants[row.id]
                if row.upstream_id is not None:
                    next_level[row.upstream_id] = descendants[row.id]
        descendants = next_level
    return None


def move_scan(connection: Connection, producers: Producers, ceiling: int) -> int:
    """Raise `scan_from` to the lowest epoch with which an increment may yet be offered.

    `ceiling` is an id drawn before the producers were read. An increment yet to finish is running
    now, or gets the id of a job that is running now, or draws a new one. Whatever finishes one
    under an old epoch calls `sources.offer_again`, which takes the same lock on the producer.
    Returns `scan_from` as it is afterwards.
    """
    jobs.lock(connection, producers.family_ids)
    consumer = sources.get(connection, producers.consumer.id, lock=True)
    producers = replace(producers, consumer=consumer)

    family_of_run = (
        select(func.coalesce(job.c.owner_id, job.c.id))
        .where(job.c.id == instances.c.job_id)
        .scalar_subquery()
    )
    # "+ 0" keeps the planner from walking the whole history in search of the first match.
    oldest_run = select(func.min(instances.c.id + 0)).where(
        instances.OPEN, instances.RUNNING, among(family_of_run, producers.family_ids)
    )
    oldest_pending = producers.select_recent(func.min(increment.c.epoch + 0)).where(
        _RUNNING | producers.is_untaken(_DONE, increment.c.generation)
    )
    # In one statement: between two, a run could end, or an increment be finished, unseen.
    both = select(oldest_run.scalar_subquery(), oldest_pending.scalar_subquery())
    run_id, pending_epoch = connection.execute(both).one()

    lowest: int = min(epoch for epoch in (run_id, pending_epoch, ceiling) if epoch)
    if lowest <= consumer.scan_from:
        return consumer.scan_from
    sources.change(connection, consumer.id, scan_from=lowest)
    return lowest


def last_taken_elsewhere(connection: Connection, producers: Producers) -> int | None:
    """The producers' newest increment that the consumer's job has taken through another source."""
    consumer = producers.consumer
    other_ids = [
        other.id for other in sources.of_job(connection, consumer.job_id) if other.id != consumer.id
    ]
    has_taken = (_taker.c.upstream_id == increment.c.id) & (_taker.c.job_id == consumer.job_id)
    query = select(func.max(increment.c.id)).join_from(increment, _taker, has_taken)
    query = producers.narrow(query).where(_taker.c.source_id.in_(other_ids))
    newest: int | None = connection.scalar(query)
    return newest
