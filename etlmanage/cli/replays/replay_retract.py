"""`etlmanage replay` and `retract`, which have the same options and print the same summary."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from etlmanage.cli.replays import previews
from etlmanage.cli.replays.increment_table import say_increments
from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import command, control, launch
from etlmanage.cli.shared.output import say
from etlmanage.control.replays.touched import Touched
from etlmanage.model.wording import counted

_shared_options = options.together(
    options.select_increments,
    click.option("--all", is_flag=True, help="Every increment that was loaded."),
    options.then_run,
    options.dry_run,
    click.option("--cancel", is_flag=True, help="Take back what is queued and has not run."),
    click.option("--keep-rows", is_flag=True, help="Go on although the job cannot clear."),
    options.reason,
)


@command("replay", example="etlmanage replay load_orders --from 2024-03-01 --to 2024-03-08")
@_shared_options
@click.option("--allow-shrink", is_flag=True, help="Drop rows that the source no longer has.")
@click.option("--only", is_flag=True, help="With upserts: do not let later increments follow.")
def replay(program: tuple[str, ...], **request: Any) -> None:
    """Queue increments to be cleared and loaded again.

    Select them with --instance, --increment, --from and --to, or --all. The job's next run does the
    work, and its consumers follow. A range before the first window is a backfill. COMMAND, if
    given, is run at once.
    """
    touched = control().replay(**request)
    effect = partial(previews.replay_effect, may_shrink=request["allow_shrink"])
    _say_summary("replay", touched, effect, request)
    _finish(touched, program, request)


@command("retract", example="etlmanage retract load_files --increment 4711 -- python load.py")
@_shared_options
def retract(program: tuple[str, ...], **request: Any) -> None:
    """Queue increments to be cleared and not loaded again.

    It selects as replay does, and consumers follow too.
    """
    touched = control().retract(**request)
    _say_summary("retraction", touched, previews.retraction_effect, request)
    _finish(touched, program, request)


def _say_summary(
    noun: str, touched: Touched, effect: previews.Effect, request: dict[str, Any]
) -> None:
    """List the increments that were queued or cancelled, and say what happens to their rows."""
    if request["cancel"]:
        _list_touched("Would cancel" if request["dry_run"] else "Cancelled", noun, touched)
        return
    _list_touched("Would queue" if request["dry_run"] else "Queued", noun, touched)
    for job, records in previews.by_job(touched, [*touched.selected, *touched.later]):
        if request["keep_rows"]:
            say(f"{job.label} keeps its rows.")
        else:
            say(f"{job.label} {effect(job, records)}.")
    previews.say_who_follows(touched, effect, may_shrink=request.get("allow_shrink", False))


def _list_touched(verb: str, noun: str, touched: Touched) -> None:
    if touched.selected:
        count = counted(len(touched.selected), "increment")
        say_increments(f"{verb} the {noun} of {count}", touched.selected)
    if touched.sources:
        names = ", ".join(source.name for source in touched.sources)
        say(f"{verb} a fresh load of all rows of {names}, which consumers follow.")
    if touched.backfill:
        count = counted(len(touched.backfill), "increment")
        say_increments(f"{verb} a backfill of {count}", touched.backfill)
    if touched.later:
        count = counted(len(touched.later), "increment")
        title = f"{verb} the replay of {count} that follow because the job upserts"
        say_increments(title, touched.later)


def _finish(touched: Touched, program: tuple[str, ...], request: dict[str, Any]) -> None:
    """End a dry run, launch the program, or say that the work is left to the next run."""
    if request["dry_run"]:
        previews.end_dry_run(touched)
    elif program:
        launch(program)
    elif not request["cancel"]:
        say("The job's next run does the work.")
