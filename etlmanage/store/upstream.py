"""Which increments of other jobs a consumer has yet to take, or to take again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, case, func, select

from etlmanage.records import IncrementStatus, JobRecord, SourceRecord
from etlmanage.store import instances, jobs
from etlmanage.store.ledger import OPEN, c
from etlmanage.store.tables import increment, source


class Offer(NamedTuple):
    id: int
    epoch: int
    generation: int
    shrink_generation: int
    retracted: bool
    taken_as: int | None
    seen: int | None


def offers(
    connection: Connection,
    consumer: SourceRecord,
    job_ids: list[int],
    source_name: str | None,
    uncommitted: Mapping[int, int],
) -> list[Offer]:
    """Finished increments that the consumer has not taken in their present generation.

    `uncommitted` has, by id, the generations that the consumer's own transaction has finished.
    """
    mine = increment.alias("mine")
    done: ColumnElement[bool] = c.status == IncrementStatus.DONE.value
    gone = (c.status == IncrementStatus.SKIPPED.value) & c.retracted
    generation: ColumnElement[int] = c.generation
    if uncommitted:
        done = done | c.id.in_(uncommitted)
        generation = case(dict(uncommitted), value=c.id, else_=c.generation)
    new = done & mine.c.id.is_(None) & (c.id >= consumer.start)
    behind = (done | gone) & (generation > mine.c.upstream_seen)
    taken = (mine.c.upstream_id == c.id) & (mine.c.source_id == consumer.id)
    found = (
        select(
            c.id, c.epoch, generation, c.shrink_generation, gone, mine.c.id, mine.c.upstream_seen
        )
        .outerjoin_from(increment, mine, taken)
        .where(c.job_id.in_(job_ids), c.epoch >= consumer.scan_from, new | behind)
    )
    if source_name is not None:
        found = found.join(source, source.c.id == c.source_id).where(source.c.name == source_name)
    return sorted(Offer(*row) for row in connection.execute(found))


def lowest_live_epoch(connection: Connection, producers: list[JobRecord], ceiling: int) -> int:
    """No increment of these jobs will finish with a lower epoch than this.

    `ceiling` is an id drawn before `producers` was read. An increment yet to finish is open now,
    or gets the id of an instance running now, or draws a new one.
    """
    ids = [one.id for one in producers]
    jobs.await_starts(connection, ids)
    i = instances.c
    running = select(func.min(i.id + 0)).where(i.job_id.in_(ids), instances.OPEN, instances.RUNNING)
    families = {one.family_id for one in producers}
    unfinished = select(func.min(c.epoch + 0)).where(c.family_id.in_(families), OPEN)
    # "+ 0" keeps the planner from walking the whole history in search of the first match.
    return min(filter(None, (connection.scalar(running), connection.scalar(unfinished), ceiling)))


def consumers_of(connection: Connection, ids: list[int]) -> list[int]:
    """The increments that took one of these, up to a batch of them."""
    return list(connection.scalars(select(c.id).where(c.upstream_id.in_(ids))))
