"""The tree on an increment's page: what it was made from, and what was made from it."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.dashboard import queries
from etlmanage.ledger import sources
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema import views
from etlmanage.monitor import reports

_FINISHED = ("done", "skipped")


def consumers(connection: Connection, increment: Values, limit: int) -> list[Values]:
    """The increments that were made from this one or have waited for it, and those below them."""
    below = _made_from(connection, increment["id"], limit)
    if not increment["time_start"]:
        return below
    known_ids = {row["id"] for row in below}
    for row in queries.waiting_consumers(connection, increment, limit):
        if row["id"] not in known_ids and len(below) < limit:
            # In this tree it hangs from the window, and not from what it was made from.
            below.append({**row, "upstream_id": increment["id"], "has_waited": True})
            below += _made_from(connection, row["id"], limit - len(below))
            known_ids.update(row["id"] for row in below)
    return below


def _made_from(connection: Connection, id: int, limit: int) -> list[Values]:
    """The increments that were made from this one, and from those, a level at a time."""
    below: list[Values] = []
    level = [id]
    while level and len(below) < limit:
        rows = queries.consumers(connection, level, limit - len(below))
        below += rows
        level = [row["id"] for row in rows]
    return below


def awaited_windows(connection: Connection, increment: Values, limit: int) -> list[Values]:
    """The windows that an increment has waited for, each with its `job`. Up to `limit` a source."""
    start = increment["stem_start"]
    end = increment["stem_end"]
    if start is None:
        return []
    awaited = []
    for link in queries.awaited_sources(connection, increment["source_id"]):
        source = sources.get(connection, link["awaited_source_id"])
        windows = queries.windows(connection, source, limit, since=start, before=end)
        windows += queries.windows(connection, source, 1, before=start)  # which may reach into it
        overlapping = [window for window in reversed(windows) if window["time_end"] > start]
        awaited += [{**window, "job": link["awaited_job"]} for window in overlapping]
    return awaited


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
