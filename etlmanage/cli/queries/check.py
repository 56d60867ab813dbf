"""`etlmanage check`, for cron and for Prometheus."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import asdict, fields
from datetime import datetime
from typing import Any

from etlmanage.cli.shared import options, output
from etlmanage.cli.shared.columns import label
from etlmanage.cli.shared.commands import Failure, command, control
from etlmanage.cli.shared.output import say, text
from etlmanage.errors import EtlManageError, UsageError
from etlmanage.monitor.problems import KINDS, Problem
from etlmanage.monitor.reports import Row

# By metric: its column of etl_job_status, and its help.
_GAUGES = {
    "last_success_timestamp_seconds": ("last_success_at", "When the job last succeeded."),
    "last_start_timestamp_seconds": ("last_started_at", "When the job last started."),
    "last_success_duration_seconds": ("last_success_seconds", "How long its last success took."),
    "last_success_output_rows": ("last_success_rows", "The output of its last success."),
    "last_success_rejected_rows": ("last_success_rejected_rows", "The rows that it rejected."),
    "as_of_timestamp_seconds": ("as_of", "Its output holds all that its inputs had until then."),
    "behind_seconds": ("behind_seconds", "From the job's oldest time mark to now, or to its end."),
    "behind_offsets": ("behind_offsets", "From the job's offset marks to their ends."),
    "waiting_increments": ("waiting_increments", "Upstream increments that it has yet to take."),
    "open_increments": ("open_increments", "Unfinished and queued increments."),
    "failed_increments": ("failed_increments", "Increments whose last attempt failed."),
}


@command("check", example="etlmanage check || notify-on-call")
@options.job(required=False)
@options.work_item
@options.formats("prometheus")
def check(form: str, **query: Any) -> None:
    """Report what is failed, dead, found, missing or overdue.

    Prints one line for each problem, with the next move. Exits with 0 if there is none, with 1 if
    there are problems, and with 2 if it could not check. With ETLMANAGE_NOTIFY it also sends the
    alerts that are due.
    """
    try:
        checked = control().notify(**query)
        if form == "prometheus":
            sys.stdout.write(_metrics(checked.statuses, checked.problems))
    except EtlManageError as error:
        raise Failure(str(error), code=2) from None
    rows = [asdict(problem) for problem in checked.problems]
    if form == "table":
        _say_problems(rows)
    elif form != "prometheus":
        output.export(form, rows, [field.name for field in fields(Problem)])
    sys.exit(1 if rows else 0)


def _say_problems(rows: list[Row]) -> None:
    for row in rows:
        say(text(label(row), "bold red"), f": {row['text']} {row['move']}")
    if not rows and sys.stdout.isatty():  # cron mails whatever is printed
        say("All is well.", style="green")


def _metrics(statuses: list[Row], problems: list[Problem]) -> str:
    """Write each job's status and number of problems in Prometheus's text format."""
    try:
        from prometheus_client import CollectorRegistry, Gauge, generate_latest
    except ImportError:
        raise UsageError(
            "--format prometheus needs prometheus-client. Install etlmanage with its extra: "
            "pip install '.[prometheus]'"
        ) from None
    registry = CollectorRegistry()
    job_labels = ["etl_job", "work_item"]  # Prometheus keeps "job" for what it scrapes

    def make_gauge(name: str, help: str, *more_labels: str) -> Gauge:
        return Gauge(f"etlmanage_{name}", help, [*job_labels, *more_labels], registry=registry)

    problem_gauge = make_gauge("problems", "The problems that etlmanage check reports.", "kind")
    blocked_gauge = make_gauge("blocked", "1 if another job's problem holds it up.", "blocked_by")
    gauges_by_column = {column: make_gauge(name, help) for name, (column, help) in _GAUGES.items()}
    counts = Counter((problem.job, problem.work_item, problem.kind) for problem in problems)
    for row in statuses:
        label_values = (row["job"], row["work_item"] or "")
        for kind in KINDS:
            count = counts[row["job"], row["work_item"], kind]
            problem_gauge.labels(*label_values, kind).set(count)
        blocked_gauge.labels(*label_values, row["blocked_by"] or "").set(bool(row["blocked_by"]))
        for column, gauge in gauges_by_column.items():
            value = row[column]
            if isinstance(value, datetime):
                value = value.timestamp()
            if value is not None:
                gauge.labels(*label_values).set(value)
    return generate_latest(registry).decode()
