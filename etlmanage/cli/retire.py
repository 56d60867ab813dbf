"""`etlmanage retire`."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import say
from etlmanage.model.wording import counted


@command("retire", example="etlmanage retire old_export")
@options.job()
@options.work_item
@click.option("--undo", is_flag=True, help="Watch it again.")
@options.reason
def retire(**request: Any) -> None:
    """Take a job out of status and check, until it runs again.

    Its history and its ledger stay.
    """
    job = control().retire(**request)
    if job.retired_at:
        say(f"{job.label} is retired until it runs again.")
        [status] = control().status(job.name, work_item=job.work_item or "")
        if status["open_increments"]:
            undone = counted(status["open_increments"], "increment")
            say(f"That leaves {undone} unfinished, or queued for a replay or retraction.")
    else:
        say(f"{job.label} is watched again.")
