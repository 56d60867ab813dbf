"""How fresh a consumer's input is, which is the most that the consumer can be."""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, func, select

from etlmanage.db.id_lists import among
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import job, source
from etlmanage.sources.upstream.offers import Producers, is_named

c = views.freshness.c


def input_as_of(connection: Connection, producers: Producers) -> datetime | None:
    """The earliest as-of time among the producers. None if that of one is unknown.

    Of each, only the sources that the consumer takes from count. A step that has none is as fresh
    as its job. Retired work items do not count, unless all are retired.
    """
    consumer = producers.consumer
    family_ids = [id for id in producers.family_ids if id not in producers.retired_ids]
    family_ids = family_ids or producers.family_ids
    if not family_ids:
        return None

    named_job = select(job.c.id).where(job.c.id == c.job_id, is_named(job, consumer))
    is_taken = (named_job.scalar_subquery() > 0) & c.source_id.is_not(None)
    if consumer.upstream_source is not None:
        is_taken &= c.source_id.in_(
            select(source.c.id).where(source.c.name == consumer.upstream_source)
        )
    times = _times(connection, family_ids, is_taken)
    without_source = [id for id in family_ids if id not in times]
    if without_source and consumer.upstream_source is None:
        # The sources of the consumer's own job may be waiting for the consumer's time.
        own_family = select(func.coalesce(job.c.owner_id, job.c.id)).where(
            job.c.id == consumer.job_id
        )
        counts = c.source_id.is_(None) | (c.family_id != own_family.scalar_subquery())
        times.update(_times(connection, without_source, counts))
    known = [time for time in times.values() if time]
    return min(known) if len(known) == len(family_ids) else None


def _times(
    connection: Connection, family_ids: list[int], counts: ColumnElement[bool]
) -> dict[int, datetime | None]:
    """By job, the as-of time that its rows of `etl_freshness` with this condition give."""
    unknown = func.count() - func.count(c.as_of)
    query = (
        select(c.family_id, c.precedence, func.min(c.as_of), unknown)
        .where(among(c.family_id, family_ids), counts)
        .group_by(c.family_id, c.precedence)
    )
    by_family: dict[int, dict[int, datetime | None]] = defaultdict(dict)
    for family_id, precedence, earliest, unknown_count in connection.execute(query):
        by_family[family_id][precedence] = None if unknown_count else earliest
    return {id: by_precedence[min(by_precedence)] for id, by_precedence in by_family.items()}
