"""Reading the report views. A row is a dict of the view's columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from sqlalchemy import ColumnElement, Connection, TableClause, select

from etlmanage.ledger.rows import among
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import increment, talend_instance
from etlmanage.model.batches import batches

Row = dict[str, Any]


def rows(
    connection: Connection,
    view: TableClause,
    *conditions: ColumnElement[bool],
    order: Collection[ColumnElement[Any]] = (),
) -> list[Row]:
    query = select(view).where(*conditions).order_by(*order)
    return [dict(row) for row in connection.execute(query).mappings()]


def newest_ids(
    connection: Connection, view: TableClause, *conditions: ColumnElement[bool], limit: int | None
) -> list[int]:
    query = select(view.c.id).where(*conditions).order_by(view.c.id.desc()).limit(limit)
    return list(connection.scalars(query))


def having(
    connection: Connection, view: TableClause, column: str, ids: Iterable[int], *order: str
) -> list[Row]:
    """The rows whose `column` is one of `ids`."""
    found = (rows(connection, view, view.c[column].in_(batch)) for batch in batches(ids))
    return sorted(chain.from_iterable(found), key=lambda row: [row[name] for name in order])


def of_jobs(view: TableClause, ids: list[int]) -> ColumnElement[bool]:
    return among(view.c.job_id, ids)


def by_ids(connection: Connection, view: TableClause, ids: Collection[int]) -> list[Row]:
    """In the order of `ids`."""
    found = {row["id"]: row for row in having(connection, view, "id", ids)}
    return [found[id] for id in ids if id in found]


def by_job(found: list[Row]) -> list[Row]:
    """Sorted here, because each server collates names in its own way."""
    return sorted(found, key=lambda row: (row["job"], row["work_item"] or ""))


def first_failed(
    connection: Connection, family_ids: Iterable[int], but_in: Collection[int]
) -> dict[int, Row]:
    """By source, the oldest failed increment of these jobs, found among the open ones.

    Those that failed in the instances `but_in` are left out.
    """
    c = increment.c
    begun = (c.open_since.is_not(None), c.status.in_(["failed", "running"]))
    found = select(c.id, c.source_id, c.instance_id).where(among(c.family_id, family_ids), *begun)
    first: dict[int, Row] = {}
    for batch in batches(sorted(connection.execute(found))):
        ids = [
            id
            for id, source_id, instance_id in batch
            if source_id and source_id not in first and instance_id not in but_in
        ]
        for row in by_ids(connection, views.increments, ids):
            if row["status"] == "failed":  # the view knows whether a running one has died
                first.setdefault(row["source_id"], row)
    return first


def lineage(connection: Connection, ids: list[int]) -> list[Row]:
    """Each increment, followed by the one that it was made from, and so on."""
    known: dict[int, Row] = {}
    wave = set(ids)
    while wave:
        found = having(connection, views.lineage, "increment_id", wave)
        known.update((row["increment_id"], row) for row in found)
        wave = {row["upstream_id"] for row in found} - {None, *known}
    chains = []
    for id in ids:
        while id in known:  # an upstream increment is older, so this ends
            chains.append(known[id])
            id = known[id]["upstream_id"]
    return chains


def as_lineage(connection: Connection, instance_id: int) -> list[Row]:
    """The instance, if there is one, with the columns of etl_lineage. Talend's have a range."""
    t = talend_instance.c
    ranges = select(t.time_range_start, t.time_range_end, t.value_range_start, t.value_range_end)
    bounds = connection.execute(ranges.where(t.instance_id == instance_id)).first() or [None] * 4
    start, end = (
        time.isoformat() if time else value for time, value in (bounds[0::2], bounds[1::2])
    )
    given = {"instance_id": instance_id, "range_start": start, "range_end": end, "is_stale": False}
    return [
        {name: given.get(name, run.get(name)) for name in views.names(views.lineage)}
        for run in by_ids(connection, views.instances, [instance_id])
    ]
