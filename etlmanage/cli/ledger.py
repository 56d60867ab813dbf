"""The commands that change the ledger."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

import click

from etlmanage.cli import columns, options, output, previews
from etlmanage.cli.options import command, control
from etlmanage.cli.output import say
from etlmanage.cli.runs import launch
from etlmanage.control.replays.queueing import Touched
from etlmanage.model.masks import MASK
from etlmanage.model.records import IncrementRecord, bound_text
from etlmanage.model.wording import counted

_SHOWN = 10

_selectors = options.together(
    options.job(),
    options.source,
    options.work_item,
    click.option("--instance", type=int, metavar="ID", help="What this instance worked on."),
    click.option("--increment", type=int, metavar="ID", multiple=True, help="Repeatable."),
    options.stretch,
)
_queueing = options.together(
    _selectors,
    click.option("--all", is_flag=True, help="Every increment that was loaded."),
    options.then_run,
    options.dry_run,
    click.option("--cancel", is_flag=True, help="Take back what is queued and has not run."),
    click.option("--keep-rows", is_flag=True, help="Go on although the job cannot clear."),
    options.reason,
)


@command("replay", example="etlmanage replay load_orders --from 2024-03-01 --to 2024-03-08")
@_queueing
@click.option("--allow-shrink", is_flag=True, help="Drop rows that the source no longer has.")
@click.option("--only", is_flag=True, help="With upserts: do not let later increments follow.")
def replay(program: tuple[str, ...], **request: Any) -> None:
    """Queue increments to be cleared and loaded again.

    Select them with --instance, --increment, --from and --to, or --all. The job's next run does the
    work, and its consumers follow. A range before the first window is a backfill. COMMAND, if
    given, is run at once.
    """
    _report("replay", control().replay(**request), program, request)


@command("retract", example="etlmanage retract load_files --increment 4711 -- python load.py")
@_queueing
def retract(program: tuple[str, ...], **request: Any) -> None:
    """Queue increments to be cleared and not loaded again.

    It selects as replay does, and consumers follow too.
    """
    _report("retraction", control().retract(**request), program, request)


@command("skip", example='etlmanage skip load_files --increment 4711 --reason "corrupt file"')
@_selectors
@options.needed_reason
def skip(**request: Any) -> None:
    """Give up unfinished increments.

    What their checkpoints committed stays in the target.
    """
    skipped = control().skip(**request)
    _list(f"Skipped {counted(len(skipped), 'increment')}", skipped)


@command("mark", example="etlmanage mark load_orders --source orders --set 2024-03-01T00:00Z")
@options.job()
@options.source
@options.work_item
@click.option(
    "--set", "to", metavar="X", help="Move it forward, and record the stretch as skipped."
)
@options.reason
def mark(job: str, to: str | None, reason: str | None, **which: Any) -> None:
    """Show or move the point before which all windows are done.

    With --source, --set also works before the job's first run.
    """
    if to is None:
        found = control().mark(job, **which)
    else:
        found = control().set_mark(job, to, reason=reason, **which)
    if found is None:
        raise options.Failure(f"{job} has no mark yet. Run the job, or set one with --set.")
    say(bound_text(found))


@command("reconcile", example="etlmanage reconcile load_orders --target postgresql://etl@dwh/dwh")
@options.job()
@click.option("--target", metavar="URL", required=True, help="The database that the job writes to.")
@options.work_item
def reconcile(job: str, target: str, work_item: str | None) -> None:
    """Bring the ledger in line with a target's receipts.

    For a LedgerMismatch, after the control database or the target was lost or restored.
    """
    if f":{MASK}@" in target:
        raise options.Failure(
            f"The --target URL has {MASK} for its password, as error messages show it. Put the "
            "real password in its place."
        )
    done = control().reconcile(job, target, work_item=work_item)
    changes = [f"{number:,} {how}" for how, number in asdict(done).items() if number]
    say(
        f"The ledger of {job} agrees with the target. Increments: "
        f"{', '.join(changes) or 'none changed'}."
    )
    if done.reopened:
        say("The job's next run loads the reopened ones.")


def _report(what: str, touched: Touched, program: tuple[str, ...], request: dict[str, Any]) -> None:
    dry_run, cancel = request["dry_run"], request["cancel"]
    verbs = ("Cancelled", "Would cancel") if cancel else ("Queued", "Would queue")
    groups = [
        (f"the {what} of {{}}", touched.selected),
        ("a backfill of {}", touched.backfill),
        ("the replay of {} that follow because the job upserts", touched.later),
    ]
    for words, records in groups:
        if records:
            _list(f"{verbs[dry_run]} {words.format(counted(len(records), 'increment'))}", records)
    if not cancel:
        may_shrink = request.get("allow_shrink", False)
        effect = previews.retraction
        if what == "replay":
            effect = partial(previews.replay, may_shrink=may_shrink)
        for job, records in previews.by_job(touched, [*touched.selected, *touched.later]):
            say(
                f"{job.label} {'keeps its rows' if request['keep_rows'] else effect(job, records)}."
            )
        previews.say_who_follows(touched, effect, may_shrink=may_shrink)
    if dry_run:
        previews.end_dry_run(touched)
    elif program:
        launch(program)
    elif not cancel:
        say("The job's next run does the work.")


def _list(title: str, records: list[IncrementRecord]) -> None:
    say(f"{title}:", style="bold")
    rows = [columns.row_of(one) for one in records]
    if len(rows) > _SHOWN:  # both ends, which show the range
        between = {
            **rows[0],
            "id": None,
            "range_start": None,
            "upstream_id": None,
            "count_output": 0,
        }
        between["item_key"] = f"({len(rows) - _SHOWN + 1:,} more)"
        rows = [*rows[: _SHOWN - 2], between, rows[-1]]
    output.table(rows, columns.touched(rows))
