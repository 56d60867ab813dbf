"""How fresh a consumer's input is, which is the most that the consumer can be."""

from __future__ import annotations

from collections import defaultdict
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, func, select

from etlmanage.db.id_lists import among
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import job, source
from etlmanage.sources.upstream.offers import Producers, is_named

c = views.freshness.c


def input_as_of(connection: Connection, producers: Producers) -> datetime | None:
    """The earliest as-of time among the producers. None if that of one is unknown.

    Of each, only the sources that the consumer takes from count. Retired work items do not count,
    unless all are retired.
    """
    consumer = producers.consumer
    family_ids = [id for id in producers.family_ids if id not in producers.retired_ids]
    family_ids = family_ids or producers.family_ids
    if not family_ids:
        return None

    named_job = select(job.c.id).where(job.c.id == c.job_id, is_named(job, consumer))
    is_taken = named_job.scalar_subquery() > 0
    if consumer.upstream_source is None:
        is_taken |= c.source_id.is_(None)  # a step without a source is as fresh as its job's run
    else:
        is_taken &= c.source_id.in_(
            select(source.c.id).where(source.c.name == consumer.upstream_source)
        )
    unknown = func.count() - func.count(c.as_of)
    query = (
        select(c.family_id, c.precedence, func.min(c.as_of), unknown)
        .where(among(c.family_id, family_ids), is_taken)
        .group_by(c.family_id, c.precedence)
    )
    by_family: dict[int, dict[int, Any]] = defaultdict(dict)
    for family_id, precedence, earliest, unknown_count in connection.execute(query):
        by_family[family_id][precedence] = None if unknown_count else earliest
    times = [by_precedence[min(by_precedence)] for by_precedence in by_family.values()]
    if len(times) < len(family_ids) or None in times:
        return None
    as_of: datetime = min(times)
    return as_of
