"""The commands that audit, accept and start over."""

from __future__ import annotations

import sys
from typing import Any

import click

from etlmanage.cli import columns, options, output, previews
from etlmanage.cli.options import command, control
from etlmanage.cli.output import say
from etlmanage.cli.runs import launch
from etlmanage.control.findings import Verified
from etlmanage.ledger.findings import Kind
from etlmanage.model.wording import counted
from etlmanage.secrets.masking import shown


@command("accept", example='etlmanage accept load_orders --reason "moved to the new server"')
@options.job(required=False)
@options.source
@options.work_item
@click.option(
    "--kind",
    type=click.Choice(list(map(str, Kind))),
    metavar="KIND",
    help="Only the findings of this kind, such as volume.",
)
@click.option("--all", is_flag=True, help="The findings of every job.")
@options.needed_reason
def accept(**request: Any) -> None:
    """Say that what a run has found is right.

    What it saw becomes the baseline, and a further change is a new finding.
    """
    for one in control().accept(**request):
        say(f"Accepted {one['kind']} of {columns.label(one)}: {one['message']}")


@command("verify", example="etlmanage verify load_orders -- python load_orders.py")
@options.job()
@options.source
@options.work_item
@options.stretch
@options.then_run
@click.option("--cancel", is_flag=True, help="Take back a verify that has not finished.")
def verify(job: str, program: tuple[str, ...], **which: Any) -> None:
    """Count each increment's rows in the source and the target.

    The job's next run does the work, and etl_increments has the counts. COMMAND, if given, is run
    at once. Then this prints what differs and the totals, and exits with 1 if a finding is open.
    """
    since = control().verify(job, **which)
    if which["cancel"]:
        say("The verify is cancelled.")
        return
    if not program:
        say("The job's next run does the work. Then see: etlmanage check")
        return
    code = control().launch(program)
    found = control().verified(job, since, work_item=which["work_item"])
    _say_verified(found)
    sys.exit(1 if found.findings else code or int(bool(found.waiting)))


def _say_verified(found: Verified) -> None:
    def differs(row: Any) -> bool:
        pairs = ((row[f"{side}_rows"], row[f"{side}_rows_now"]) for side in ("source", "target"))
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

    if other := [one for one in found.increments if differs(one)]:
        output.listing("table", other, [], columns.verified, empty="", cut=slice(output.TABLE_ROWS))
    say(f"Verified {counted(len(found.increments), 'increment')}.", style="bold")
    for side in ("source", "target"):
        if rows := [one for one in found.increments if one[f"{side}_rows_now"] is not None]:
            then, now = (
                sum(one[f"{side}_rows{when}"] or 0 for one in rows) for when in ("", "_now")
            )
            say(f"The {side} had {counted(then, 'row')} when they were loaded, and has {now:,}.")
    if taken := sum(one["rows_taken"] for one in found.increments):
        say(f"Later increments have updated or deleted {taken:,} of those.")
    for one in found.findings:
        say(output.text(one["kind"], "bold red"), f": {one['message']} {one['move']}")
    if found.waiting:
        say(f"The command has not checked {', '.join(found.waiting)}.", style="bold red")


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
    for source in touched.sources:
        going = [one for one in touched.selected if one.source_id == source.id]
        job = touched.jobs.get(source.job_id)
        what = previews.amount(going) if going else "nothing"
        if going and job:
            rows = "keeps its rows" if request["keep_rows"] else previews.retraction(job, going)
            what += f", and {rows}"
        say(f"Source {shown(source.name)!r} starts over. It gives up {what}.")
    previews.say_who_follows(touched, previews.retraction, may_shrink=False)
    for one in touched.repeaters:
        say(f"{one.label} has follow_replays=False. It keeps its rows, and takes all input again.")
    if dry_run:
        previews.end_dry_run(touched)
        return
    if not yes and not touched.refusal:
        click.confirm("Go on?", abort=True)
    control().reset(**request)
    say("The job's next run does the work.")
    launch(program)
