"""The commands that only look."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli import columns, details, options, output
from etlmanage.cli.options import command, control
from etlmanage.cli.output import TABLE_ROWS, fetch_limit, listing
from etlmanage.control.reports import REPORTS
from etlmanage.ledger.schema import views
from etlmanage.model.records import IncrementStatus, InstanceStatus
from etlmanage.model.wording import counted

_REPORTS = {
    "trend": (columns.trend, "No run has ended yet."),
    "failures": (columns.failures, "No run has failed."),
    "slowest": (columns.slowest, "No run has succeeded yet."),
    "gaps": (columns.gaps, "There are no gaps."),
}


def _statuses(words: type[InstanceStatus | IncrementStatus]) -> options.Decorator[Any]:
    text = f"One or more of: {', '.join(words)}."
    return click.option("--status", multiple=True, metavar="A,B", help=text)


@command("status", example="etlmanage status")
@options.job(required=False)
@options.work_item
@click.option("--all", "retired", is_flag=True, help="Include retired jobs.")
@options.formats()
def status(form: str, **query: Any) -> None:
    """Show each job's last run and how far behind it is.

    Open counts unfinished and queued increments. Behind is the way from the job's mark to now or
    to its end, or the upstream increments that wait for it. Recount is how far the present round
    of recounts has got through the history.
    """
    rows = control().status(**query)
    listing(form, rows, views.names(views.job_status), columns.status, empty="There are no jobs.")
    if form == "table" and (unresolved := sum(row["unresolved_runs"] for row in rows)):
        runs = counted(unresolved, "unsuccessful run")
        output.say(f"{runs} to resume or abandon. See: etlmanage check", style="red")


@command("list", example="etlmanage list load_orders --status failed,dead --since 7d")
@options.job(required=False)
@options.work_item
@_statuses(InstanceStatus)
@options.since
@click.option("--until", metavar="WHEN", help="Only those that started before this.")
@click.option(
    "--steps/--no-steps", default=None, help="List steps too. Default: unless JOB is given."
)
@options.limit
@options.formats()
def list_instances(form: str, limit: int | None, **query: Any) -> None:
    """List instances, newest first."""
    rows = control().instances(limit=fetch_limit(form, limit), **query)
    names, cut = views.names(views.instances), slice(limit or TABLE_ROWS)
    listing(form, rows, names, columns.instances, empty="No instance matches.", cut=cut)


@command("show", example="etlmanage show 812")
@options.instance_id
@click.option("--all", "whole", is_flag=True, help="Do not cut long lists short.")
@options.formats()
def show(id: int, whole: bool, form: str) -> None:
    """Show one instance, with its tree, counters and traceback.

    CSV and JSON hold the instance, and then its descendants.
    """
    shown = control().show(id)
    if form == "table":
        details.instance(shown, whole=whole)
    else:
        output.export(form, [shown.instance, *shown.descendants], views.names(views.instances))


@command("increments", example="etlmanage increments load_orders --status failed")
@options.job()
@options.source
@options.work_item
@_statuses(IncrementStatus)
@options.limit
@options.formats()
def increments(form: str, limit: int | None, **query: Any) -> None:
    """Show the ledger of a job and its steps.

    The oldest comes first, and a limit keeps the newest.
    """
    rows = control().increments(limit=fetch_limit(form, limit), **query)
    names, cut = views.names(views.increments), slice(-(limit or TABLE_ROWS), None)
    listing(form, rows, names, columns.increments, empty="No increment matches.", cut=cut)


@command("trace", example="etlmanage trace 4711")
@click.argument("id", type=int)
@options.formats()
def trace(id: int, form: str) -> None:
    """Follow the id in a row back to its window or file.

    ID is the row's increment_id, or an instance's id as job.id or Talend stamps it.
    """
    rows = control().trace(id)
    if form == "table":
        details.lineage(rows)
    else:
        output.export(form, rows, views.names(views.lineage))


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
    rows = control().report(name, **query)[:limit]
    shown, empty = _REPORTS[name]
    cut = slice(limit or TABLE_ROWS)
    listing(form, rows, views.names(REPORTS[name]), shown, empty=empty, cut=cut)
