"""`etlmanage status`."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

import click
from rich.text import Text

from etlmanage.cli.shared import columns, options, output
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import Column, say, text
from etlmanage.ledger.schema import views
from etlmanage.model.wording import counted
from etlmanage.monitor.problems import HELD_BACK_AFTER
from etlmanage.monitor.reports import Row


@command("status", example="etlmanage status")
@options.job(required=False)
@options.work_item
@click.option("--all", "retired", is_flag=True, help="Include retired jobs.")
@options.formats()
def status(form: str, **query: Any) -> None:
    """Show each job's last run and how far behind it is.

    A job's output holds all that its inputs had as of the time shown. Open counts unfinished and
    queued increments. Behind is the way from the job's mark to now or to its end, or the upstream
    increments that wait for it. Recount is how far the present round of recounts has got through
    the history.
    """
    rows = control().status(**query)
    output.listing(
        form,
        rows,
        names=views.names(views.job_status),
        columns=_columns,
        empty="There are no jobs.",
    )
    unresolved = sum(row["unresolved_runs"] for row in rows)
    if form == "table" and unresolved:
        runs = counted(unresolved, "unsuccessful run")
        say(f"{runs} to resume or abandon. See: etlmanage check", style="red")


def _columns(rows: list[Row]) -> list[Column]:
    return [
        columns.JOB,
        columns.id_column("run", "last_instance_id"),
        columns.STATUS,
        Column(
            title="last success UTC", cell=lambda row: row["last_success_at"] or "never", wraps=True
        ),
        Column(title="as of UTC", cell=lambda row: row["as_of"] or "unknown", wraps=True),
        Column(title="open", cell=_open_increments, right=True),
        Column(title="behind", cell=_behind),
        Column(title="recount", cell=_recount, right=True, optional=True),
        Column(title="blocked", cell=_blocked_by, below=True),
        Column(title="waits", cell=_waits_for, below=True),
        columns.MESSAGE,
    ]


def _open_increments(row: Row) -> Text:
    style = "bold red" if row["failed_increments"] else ""
    return text(row["open_increments"] or None, style)


def _behind(row: Row) -> Text:
    """Say in which ways a job is behind, one to a line."""
    lines = []
    if row["behind_seconds"]:
        lines.append(text(columns.duration(row["behind_seconds"])))
    if row["behind_offsets"]:
        lines.append(text(counted(row["behind_offsets"], "offset")))
    if row["waiting_increments"]:
        lines.append(text(f"{row['waiting_increments']:,} waiting"))
    if row["held_since"] and datetime.now(timezone.utc) - row["held_since"] >= HELD_BACK_AFTER:
        lines.append(text("held back", "bold red"))
    if row["retired_at"]:
        lines.append(text("retired", "dim"))
    elif row["is_overdue"]:
        lines.append(text("overdue", "bold red"))
    return Text("\n").join(lines)


def _recount(row: Row) -> str | None:
    return None if row["recount_percent"] is None else f"{row['recount_percent']}%"


def _blocked_by(row: Row) -> Text | None:
    return text(f"Blocked by {row['blocked_by']}.", "bold red") if row["blocked_by"] else None


def _waits_for(row: Row) -> str | None:
    return f"Waits for {row['waits_for']}." if row["waits_for"] else None
