"""The commands that start, stop and resolve runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from etlmanage.cli import options
from etlmanage.cli.options import command, control
from etlmanage.cli.output import say
from etlmanage.model.records import InstanceStatus
from etlmanage.model.wording import counted
from etlmanage.secrets.masking import shown


def launch(program: Sequence[str]) -> None:
    """Run what follows `--`, if anything does, and exit as it does."""
    if program:
        try:
            sys.exit(control().launch(program))
        except KeyboardInterrupt:
            sys.exit(130)


def _params(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    params = {
        name: value for name, equals, value in (one.partition("=") for one in given) if equals
    }
    if len(params) < len(given) or "" in params:
        raise click.BadParameter("Write each as NAME=VALUE, and each name once.")
    return params


@command("run", example="etlmanage run backup --expect-every 25h -- pg_dump -f shop.sql shop")
@click.argument("name")
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND")
@options.work_item
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_params,
    help="Which piece of work this is. Repeatable.",
)
@click.option("--version", metavar="TEXT", help="Default: the working directory's git commit.")
@click.option("--external-id", metavar="TEXT", help="A scheduler's id for the run.")
@click.option("--wait", metavar="DURATION", default="0", help="Queue behind a live instance.")
@click.option("--concurrent", is_flag=True, help="Run beside other instances of the job.")
@click.option(
    "--expect-every", metavar="DURATION", help="Let check report the job if it succeeds less often."
)
def run(name: str, program: tuple[str, ...], **settings: Any) -> None:
    """Run any program as an instance of the job NAME.

    Exits as the program does, with 128 + n if signal n ended it, and with 127 if it is missing.
    SIGTERM, Ctrl-C and etlmanage stop are passed on to it and all that it started, and give 143 or
    130 once those have ended. If etlmanage is killed, so are they.
    """
    from etlmanage.runtime.process.program import CannotStart

    try:
        sys.exit(control().run(name, program, **settings))
    except CannotStart as error:
        raise options.Failure(str(error), error.code) from None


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
