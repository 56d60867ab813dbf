"""Reading the report views. A row is a dict of the view's columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import ColumnElement, Connection, TableClause, select

from etlmanage.db.id_lists import among
from etlmanage.db.statements import fetch_large_query
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import talend_instance
from etlmanage.model.batches import batches

Row = dict[str, Any]


def rows(
    connection: Connection,
    view: TableClause,
    *conditions: ColumnElement[bool],
    order: Collection[ColumnElement[Any]] = (),
) -> list[Row]:
    query = select(view).where(*conditions).order_by(*order)
    if view is views.job_status or view is views.blocked:
        return fetch_large_query(connection, query)
    return [dict(row) for row in connection.execute(query).mappings()]


def newest_ids(
    connection: Connection, view: TableClause, *conditions: ColumnElement[bool], limit: int | None
) -> list[int]:
    query = select(view.c.id).where(*conditions).order_by(view.c.id.desc()).limit(limit)
    return list(connection.scalars(query))


def rows_with_ids(
    connection: Connection, view: TableClause, column: str, ids: Iterable[int], *order: str
) -> list[Row]:
    """The rows whose `column` is one of `ids`, sorted by the columns in `order`."""
    matching = []
    for batch in batches(ids):
        matching += rows(connection, view, view.c[column].in_(batch))
    return sorted(matching, key=lambda row: [row[name] for name in order])


def of_jobs(view: TableClause, ids: list[int]) -> ColumnElement[bool]:
    return among(view.c.job_id, ids)


def by_ids(connection: Connection, view: TableClause, ids: Collection[int]) -> list[Row]:
    """The rows with these ids, in the order of `ids`."""
    by_id = {row["id"]: row for row in rows_with_ids(connection, view, "id", ids)}
    return [by_id[id] for id in ids if id in by_id]


def sorted_by_job(unsorted: list[Row]) -> list[Row]:
    """Sort rows by job and work item. Each server would collate the names in its own way."""
    return sorted(unsorted, key=lambda row: (row["job"], row["work_item"] or ""))


def lineage(connection: Connection, ids: list[int]) -> list[Row]:
    """Each increment, followed by the one that it was made from, and so on."""
    known: dict[int, Row] = {}
    level = set(ids)
    while level:
        level_rows = rows_with_ids(connection, views.lineage, "increment_id", level)
        known.update((row["increment_id"], row) for row in level_rows)
        level = {row["upstream_id"] for row in level_rows} - {None, *known}
    chains = []
    for id in ids:
        while id in known:  # an upstream increment is older, so this ends
            chains.append(known[id])
            id = known[id]["upstream_id"]
    return chains


def instance_as_lineage(connection: Connection, instance_id: int) -> list[Row]:
    """The instance as a row with the columns of etl_lineage. Empty if there is no such instance."""
    start, end = _talend_range(connection, instance_id)
    given = {"instance_id": instance_id, "range_start": start, "range_end": end, "is_stale": False}
    return [
        {name: given.get(name, run.get(name)) for name in views.names(views.lineage)}
        for run in by_ids(connection, views.instances, [instance_id])
    ]


def _talend_range(connection: Connection, instance_id: int) -> tuple[Any, Any]:
    """The start and end of what an instance loaded. Only one imported from Talend has them."""
    c = talend_instance.c
    ranges = select(c.time_range_start, c.time_range_end, c.value_range_start, c.value_range_end)
    row = connection.execute(ranges.where(c.instance_id == instance_id)).first()
    if row is None:
        return None, None
    start = row.time_range_start.isoformat() if row.time_range_start else row.value_range_start
    end = row.time_range_end.isoformat() if row.time_range_end else row.value_range_end
    return start, end
