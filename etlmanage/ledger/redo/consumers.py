"""The consumers of an increment, at any depth, and whether they can follow it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from sqlalchemy import (
    Connection,
    select,
)

from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.increments import c
from etlmanage.ledger.schema.tables import source
from etlmanage.model.batches import batches
from etlmanage.model.records import (
    Clearing,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    SourceRecord,
)


class Consumer(NamedTuple):
    """One increment of a job that is not retired."""

    record: IncrementRecord
    job: JobRecord
    follows: bool

    @property
    def can_clear(self) -> bool:
        return self.job.clearing is not Clearing.NONE and not self.job.transient


def below(connection: Connection, ids: Iterable[int]) -> Iterator[Consumer]:
    """Those that took these increments, and those that took theirs."""
    job_of = cache(partial(jobs.get, connection))
    source_of = cache(partial(sources.get, connection))
    while ids := [
        id for some in batches(ids) for id in consumers_of(connection, some, only_followers=False)
    ]:
        for record in increments.by_ids(connection, ids):
            job = job_of(record.job_id)
            is_retired = job_of(job.family_id).retired_at
            if record.status is not IncrementStatus.SKIPPED and not is_retired:
                source = source_of(record.source_id or 0)
                yield Consumer(record, job, follows=not source.ignores_replays)


def has_followers(connection: Connection, ids: Iterable[int]) -> bool:
    return any(consumers_of(connection, some) for some in batches(ids))


def consumers_of(
    connection: Connection, ids: list[int], *, only_followers: bool = True
) -> list[int]:
    """The increments that took one of these, up to a batch of them."""
    follows = (source.c.id == c.source_id, ~source.c.ignores_replays) * only_followers
    return list(connection.scalars(select(c.id).where(c.upstream_id.in_(ids), *follows)))


def live_sources(connection: Connection) -> list[SourceRecord]:
    return sources.where(connection, sources.c.upstream_job.is_not(None), sources.LIVE)
