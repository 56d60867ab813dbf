"""An increment's page."""

from __future__ import annotations

import json
from datetime import datetime

from sqlalchemy import Connection

from etlmanage.dashboard import limits, lineage, queries
from etlmanage.dashboard.pages import Page
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.states import States
from etlmanage.ledger import ids
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema import views
from etlmanage.monitor import reports


def increment_page(reader: Reader, id: int) -> Page | None:
    """An increment with its lineage and history. None if the id is not an increment's."""

    def read(connection: Connection, states: States) -> Page | None:
        chain = reports.lineage(connection, [id])
        if not chain:
            return None
        [row] = reports.by_ids(connection, views.increments, [id])
        above = queries.increments(connection, [link["increment_id"] for link in chain])
        below = lineage.consumers(connection, row, limits.ROWS)
        nodes = lineage.nodes(connection, states.increments(above + below))
        history = _history(connection, row)
        run_ids = [node["instance_id"] for node in nodes.values() if node["instance_id"]]
        return {
            "now": ids.clock(connection),
            "increment": {**row, **nodes[id]},
            "counters": sorted(json.loads(row["counters"] or "{}").items()),
            "origin": nodes[chain[-1]["increment_id"]],
            "findings": queries.findings_of_increment(connection, id),
            "lineage": list(nodes.values()),
            "awaited": {
                link["id"]: lineage.awaited_windows(connection, link, limits.SHORT_LIST + 1)
                for link in above
            },
            "cut": len(below) == limits.ROWS,
            "kept": queries.existing_runs(connection, run_ids),
            "history": history,
        }

    return reader.read(read)


def _history(connection: Connection, row: Values) -> list[tuple[datetime, Values]]:
    """An increment's requests and earlier attempts, each with its time, newest first."""
    limit = limits.SHORT_LIST + 1  # one more than is shown, to know whether there are more
    requests = queries.requests(connection, row["job_id"], row["id"], limit)
    history = [(request["requested_at"], request) for request in requests]
    for attempt in queries.attempts(connection, row["id"], limit):
        when = attempt["started_at"] or attempt["ended_at"] or row["created_at"]
        history.append((when, attempt))
    return sorted(history, key=lambda event: event[0], reverse=True)
