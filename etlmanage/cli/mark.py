"""`etlmanage mark`."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import Failure, command, control
from etlmanage.cli.shared.output import say
from etlmanage.model.records import bound_text


@command("mark", example="etlmanage mark load_orders --source orders --set 2024-03-01T00:00Z")
@options.job()
@options.source
@options.work_item
@click.option(
    "--set", "to", metavar="X", help="Move it forward, and record the stretch as skipped."
)
@options.reason
def mark(job: str, to: str | None, reason: str | None, **request: Any) -> None:
    """Show or move the point before which all windows are done.

    With --source, --set also works before the job's first run.
    """
    if to is None:
        bound = control().mark(job, **request)
    else:
        bound = control().set_mark(job, to, reason=reason, **request)
    if bound is None:
        raise Failure(f"{job} has no mark yet. Run the job, or set one with --set.")
    say(bound_text(bound))
