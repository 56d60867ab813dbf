"""`etlmanage stop`, `resume` and `abandon`."""

from __future__ import annotations

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import command, control, launch
from etlmanage.cli.shared.output import say
from etlmanage.model.records import InstanceStatus
from etlmanage.model.wording import counted
from etlmanage.secrets.masking import shown


@command("stop", example="etlmanage stop 812")
@options.instance_id
@click.option("--force", is_flag=True, help="Declare it dead and send no signal: for a lost host.")
@options.reason
def stop(id: int, force: bool, reason: str | None) -> None:
    """Ask a run, on any host, to roll back and end."""
    run = control().stop(id, force=force, reason=reason)
    if run.status is InstanceStatus.RUNNING:
        say(f"Instance {id} of {shown(run.job)} was asked to stop, and is still running.")
        say(f"If its host is lost or it is frozen: etlmanage stop {id} --force")
    else:
        say(f"Instance {id} of {shown(run.job)} has ended: {run.status}.")


@command("resume", example="etlmanage resume 812 -- python nightly.py")
@options.instance_id
@options.then_run
@options.reason
def resume(id: int, program: tuple[str, ...], reason: str | None) -> None:
    """Let the next run resume an unsuccessful one.

    That run skips the steps that this one finished. COMMAND, if given, is run at once.
    """
    run = control().resume(id, reason=reason)
    say(f"The next run of {shown(run.job)} with the same params resumes instance {id}.")
    launch(program)


@command("abandon", example='etlmanage abandon 812 --reason "Monday is not needed any more"')
@options.instance_id
@click.option("--keep-rows", is_flag=True, help="Leave what it loaded halfway in the target.")
@options.reason
def abandon(id: int, keep_rows: bool, reason: str | None) -> None:
    """Give up an unsuccessful run; the next starts afresh."""
    half_done = control().abandon(id, keep_rows=keep_rows, reason=reason)
    say(f"Instance {id} is abandoned.")
    if half_done and not keep_rows:
        say(f"The next run first clears {counted(len(half_done), 'half-done increment')}.")
