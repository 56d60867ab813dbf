"""`etlmanage report`."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli.shared import columns, options, output
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import Column
from etlmanage.control.queries.report import REPORTS
from etlmanage.ledger.schema import views
from etlmanage.monitor.reports import Row


def _aftermath(row: Row) -> str | None:
    """Say what became of a failed run."""
    if row["is_open"]:
        return "still open"
    return "resumed" if row["resumed_by"] else None


def _drift(row: Row) -> str | None:
    """Say how much longer a job has taken lately than before."""
    recent = row["recent_seconds"]
    earlier = row["earlier_seconds"]
    if recent is None or not earlier:
        return None
    return f"{recent / earlier - 1:+,.0%}"


def _job_and_source(row: Row) -> str:
    return f"{columns.label(row)}, {row['source']}"


_COLUMNS = {
    "trend": [
        columns.time_column("day", "day"),
        columns.JOB,
        columns.count_column("runs", "runs"),
        columns.count_column("failed", "failures"),
        columns.duration_column("avg", "avg_seconds"),
        columns.duration_column("max", "max_seconds"),
        columns.OUTPUT,
    ],
    "failures": [
        columns.ID,
        columns.JOB,
        columns.STATUS,
        columns.STARTED,
        Column(title="then", cell=_aftermath),
        columns.MESSAGE,
    ],
    "slowest": [
        columns.JOB,
        columns.count_column("runs", "runs"),
        columns.duration_column("avg", "avg_seconds"),
        columns.duration_column("max", "max_seconds"),
        columns.duration_column("last 7 days", "recent_seconds"),
        Column(title="drift", cell=_drift, right=True, optional=True),
    ],
    "gaps": [
        columns.id_column("id", "increment_id"),
        Column(title="job, source", cell=_job_and_source, wraps=True),
        columns.PIECE,
        columns.STATUS,
        Column(title="reason", cell=lambda row: columns.brief(row["reason"]), below=True),
    ],
}
_IF_EMPTY = {
    "trend": "No run has ended yet.",
    "failures": "No run has failed.",
    "slowest": "No run has succeeded yet.",
    "gaps": "There are no gaps.",
}


@command("report", example="etlmanage report trend load_orders --since 30d")
@click.argument("name", type=click.Choice(list(REPORTS), case_sensitive=False))
@options.job(required=False)
@options.work_item
@options.since
@options.limit
@options.formats()
def report(name: str, form: str, limit: int | None, **query: Any) -> None:
    """Report the trend, failures, slowest jobs or gaps.

    \b
    trend     runs, failures, duration and rows of each job by day
    failures  runs that did not succeed, newest first
    slowest   jobs by average duration, and their last week against before
    gaps      input that failed, waits, was skipped or has no window
    """
    output.listing(
        form,
        control().report(name, **query)[:limit],
        names=views.names(REPORTS[name]),
        columns=lambda rows: _COLUMNS[name],
        empty=_IF_EMPTY[name],
        cut=slice(limit or output.TABLE_ROWS),
    )
