"""The overview: every job, worst first, and the results of a search."""

from __future__ import annotations

from collections import Counter

from sqlalchemy import Connection

from etlmanage.dashboard import limits, queries, search
from etlmanage.dashboard.drawing.outliers import usual_maximum
from etlmanage.dashboard.health import with_health
from etlmanage.dashboard.pages import Page
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.states import States
from etlmanage.ledger import ids
from etlmanage.monitor.graph import STATES


def overview_page(reader: Reader, text: str, health: str, skip: int) -> Page:
    """The jobs that match the search `text` and have that `health`, after the first `skip`."""
    checked = reader.statuses_with_problems()

    def read(connection: Connection, states: States) -> Page:
        matching = [
            with_health(status, problems, states)
            for status, problems in checked
            if search.matches(text, status["job"], status["work_item"])
        ]
        chosen = [row for row in matching if health in ("", row["health"])]
        chosen.sort(key=lambda row: STATES.index(row["health"]))
        chosen.sort(key=lambda row: search.distance(text, row["job"], row["work_item"]))
        start_of_last_page = (len(chosen) - 1) // limits.JOBS * limits.JOBS
        start = max(min(skip, start_of_last_page), 0)
        end = start + limits.JOBS
        shown = chosen[start:end]
        for row in shown:
            row["runs"] = states.runs(queries.runs(connection, row["job_id"], limits.STRIP))
            successes = [run for run in row["runs"] if run["status"] == "succeeded"]
            row["longest"] = usual_maximum(run["seconds"] for run in successes) or 1
        return {
            "now": ids.clock(connection),
            "jobs": shown,
            "tally": Counter(row["health"] for row in matching),
            "steps": search.steps(connection, text, {row["job_id"] for row in matching}),
            "by_id": search.by_id(connection, text),
            "misjudged": states.misjudged(),
            "previous": max(start - limits.JOBS, 0) if start else None,
            "next": end if len(chosen) > end else None,
        }

    return reader.read(read)
