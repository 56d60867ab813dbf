"""`etlmanage reset`."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli.replays import previews
from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import command, control, launch
from etlmanage.cli.shared.output import say
from etlmanage.control.replays.touched import Touched
from etlmanage.model.records import SourceRecord
from etlmanage.secrets.masking import shown


@command("reset", example="etlmanage reset load_orders -- python load_orders.py")
@options.job()
@options.source
@options.work_item
@options.then_run
@options.dry_run
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--cancel", is_flag=True, help="Take back a reset that has not run.")
@click.option("--keep-rows", is_flag=True, help="Leave the old rows in the target.")
@click.option("--allow-shrink", is_flag=True, help="Drop rows that the source cannot give again.")
@options.reason
def reset(program: tuple[str, ...], dry_run: bool, yes: bool, **request: Any) -> None:
    """Take back all that a source has loaded, and start over.

    The job's next run retracts every increment, and begins at the script's start, with whatever
    column, kind or database the script now gives. Consumers follow. COMMAND, if given, is run at
    once.
    """
    if request["cancel"]:
        control().reset(dry_run=dry_run, **request)
        say("Nothing was changed." if dry_run else "The reset is cancelled.")
        return
    touched = control().reset(dry_run=True, **request)
    _say_preview(touched, keep_rows=request["keep_rows"])
    if dry_run:
        previews.end_dry_run(touched)
        return
    if not yes and not touched.refusal:  # no need to ask about what will be refused
        click.confirm("Go on?", abort=True)
    control().reset(**request)
    say("The job's next run does the work.")
    launch(program)


def _say_preview(touched: Touched, *, keep_rows: bool) -> None:
    for source in touched.sources:
        given_up = _given_up(touched, source, keep_rows=keep_rows)
        say(f"Source {shown(source.name)!r} starts over. It gives up {given_up}.")
    previews.say_who_follows(touched, previews.retraction_effect, may_shrink=False)
    for job in touched.repeaters:
        say(f"{job.label} has follow_replays=False. It keeps its rows, and takes all input again.")


def _given_up(touched: Touched, source: SourceRecord, *, keep_rows: bool) -> str:
    """Say how many increments of a source are retracted, and what happens to their rows."""
    records = [record for record in touched.selected if record.source_id == source.id]
    if not records:
        return "nothing"
    amount = previews.amount(records)
    job = touched.jobs.get(source.job_id)
    if job is None:
        return amount
    effect = "keeps its rows" if keep_rows else previews.retraction_effect(job, records)
    return f"{amount}, and {effect}"
