"""The tree on an increment's page: what it was made from, and what was made from it."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.dashboard import queries
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema import views
from etlmanage.monitor import reports

_FINISHED = ("done", "skipped")


def consumers(connection: Connection, id: int, limit: int) -> list[Values]:
    """The increments that were made from this one, and from those, a level at a time."""
    below: list[Values] = []
    level = [id]
    while level and len(below) < limit:
        rows = queries.consumers(connection, level, limit - len(below))
        below += rows
        level = [row["id"] for row in rows]
    return below


def nodes(connection: Connection, increments: list[Values]) -> dict[int, Values]:
    """By id, each increment with its row of `etl_lineage`, and with what it `waits` for."""
    by_id = {increment["id"]: increment for increment in increments}
    tree: dict[int, Values] = {}
    # An increment is younger than its input, which therefore comes first in the order of ids.
    for row in reports.rows_with_ids(
        connection, views.lineage, "increment_id", by_id, "increment_id"
    ):
        node = {**row, **by_id[row["increment_id"]]}
        node["waits"] = _waits_for(node, tree.get(node["upstream_id"]))
        if node["waits"] and node["status"] in _FINISHED:
            node["state"] = "waiting"
        tree[row["increment_id"]] = node
    return tree


def _waits_for(node: Values, upstream: Values | None) -> str | None:
    """Say why an increment is yet to be redone, or return None.

    It is "upstream" while its input has yet to change, and "stale" once that has changed.
    """
    if upstream and not node["ignores_replays"]:
        is_about_to_change = upstream["waits"] or upstream["status"] not in _FINISHED
        if is_about_to_change:
            return "upstream"
    return "stale" if node["is_stale"] else None
