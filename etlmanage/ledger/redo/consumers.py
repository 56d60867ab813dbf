"""The consumers of an increment, at any depth, and whether they can follow it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial

from sqlalchemy import Connection, select

from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.schema import tables
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Clearing,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    SourceRecord,
)


@frozen
class Consumer:
    """An increment that was made from an upstream one, in a job that is not retired."""

    record: IncrementRecord
    job: JobRecord
    follows: bool
    """Whether it is done again when its upstream increment is."""

    @property
    def can_clear(self) -> bool:
        return self.job.clearing is not Clearing.NONE and not self.job.transient


def below(connection: Connection, ids: Iterable[int]) -> Iterator[Consumer]:
    """The consumers of these increments, then theirs, and so on. Skipped ones are left out."""
    job_of = cache(partial(jobs.get, connection))
    source_of = cache(partial(sources.get, connection))
    level = _all_consumers_of(connection, ids)
    while level:
        for record in increments.by_ids(connection, level):
            job = job_of(record.job_id)
            family = job_of(job.family_id)
            if record.status is IncrementStatus.SKIPPED or family.retired_at:
                continue
            source = source_of(record.source_id or 0)
            yield Consumer(record=record, job=job, follows=not source.ignores_replays)
        level = _all_consumers_of(connection, level)


def _all_consumers_of(connection: Connection, ids: Iterable[int]) -> list[int]:
    consumer_ids = []
    for batch in batches(ids):
        consumer_ids += consumers_of(connection, batch, only_followers=False)
    return consumer_ids


def has_followers(connection: Connection, ids: Iterable[int]) -> bool:
    """Whether a consumer would follow the replay of one of these increments."""
    return any(consumers_of(connection, batch) for batch in batches(ids))


def consumers_of(
    connection: Connection, ids: list[int], *, only_followers: bool = True
) -> list[int]:
    """The ids of the increments that were made from one of these. Give at most a batch."""
    increment = tables.increment.c
    source = tables.source.c
    query = select(increment.id).where(increment.upstream_id.in_(ids))
    if only_followers:
        query = query.where(source.id == increment.source_id, ~source.ignores_replays)
    return list(connection.scalars(query))


def live_sources(connection: Connection) -> list[SourceRecord]:
    """The sources of all consumers, without those that were reset."""
    return sources.where(connection, sources.c.upstream_job.is_not(None), sources.LIVE)
