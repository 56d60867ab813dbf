"""`etlmanage report`: the daily trend, failures, the slowest jobs and gaps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.queries import filters
from etlmanage.control.queries.filters import When
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger.schema import views
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row

REPORTS = {
    "trend": views.daily_trend,
    "failures": views.failures,
    "slowest": views.slowest,
    "gaps": views.gaps,
}


def _place_of_gap(row: Row) -> tuple[Any, ...]:
    starts = (row["time_start"], row["offset_start"], row["increment_id"])
    start = next(start for start in starts if start is not None)
    return row["job"], row["work_item"] or "", row["source"], start


_SORT_KEYS: dict[str, Callable[[Row], Any]] = {
    "trend": lambda row: -row["day"].toordinal(),
    "failures": lambda row: -row["id"],
    "slowest": lambda row: -row["avg_seconds"],
    "gaps": _place_of_gap,
}


class ReportCommand(Base):
    def report(
        self,
        name: str,
        job: str | None = None,
        *,
        work_item: object = None,
        since: When | None = None,
    ) -> list[Row]:
        """Rows of a report's view: "trend" or "failures", newest first, "slowest" or "gaps"."""
        name = name.strip().lower()
        if name not in REPORTS:
            raise NotFound(f"There is no report {name!r}. Use one of: {', '.join(REPORTS)}.")
        if since is not None and name not in ("trend", "failures"):
            raise UsageError(f"--since applies to trend and failures, not to {name}. Leave it out.")
        view = REPORTS[name]

        def read_report(connection: Connection) -> list[Row]:
            if name != "gaps":
                filters.refuse_step(connection, job)
            conditions = filters.job_conditions(connection, view, job, work_item, with_steps=True)
            if since is not None:
                moment = filters.parse_when(connection, since, "--since")
                if name == "trend":
                    conditions.append(view.c.day >= moment.date())
                else:
                    conditions.append(view.c.started_at >= moment)
            by_job = reports.sorted_by_job(reports.rows(connection, view, *conditions))
            return sorted(by_job, key=_SORT_KEYS[name])  # rows that tie stay in the order of jobs

        return self._refresh_and_read(read_report)
