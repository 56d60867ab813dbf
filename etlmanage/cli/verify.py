"""`etlmanage verify`."""

from __future__ import annotations

import sys
from typing import Any

import click

from etlmanage.cli.shared import columns, options, output
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import Column, say, text
from etlmanage.control.verify import Verified
from etlmanage.model.wording import counted
from etlmanage.monitor.reports import Row

_SIDES = ("source", "target")


@command("verify", example="etlmanage verify load_orders -- python load_orders.py")
@options.job()
@options.source
@options.work_item
@options.from_and_to
@options.then_run
@click.option("--cancel", is_flag=True, help="Take back a verify that has not finished.")
def verify(job: str, program: tuple[str, ...], **request: Any) -> None:
    """Count each increment's rows in the source and the target.

    In a mirror it compares their values.
    The job's next run does the work, and etl_increments has the counts. COMMAND, if given, is run
    at once. Then this prints what differs and the totals, and exits with 1 if a finding is open.
    """
    since = control().verify(job, **request)
    if request["cancel"]:
        say("The verify is cancelled.")
        return
    if not program:
        say("The job's next run does the work. Then see: etlmanage check")
        return
    program_code = control().launch(program)
    verified = control().verified(job, since, work_item=request["work_item"])
    _say_verified(verified)
    sys.exit(_exit_code(verified, program_code))


def _exit_code(verified: Verified, program_code: int) -> int:
    if verified.findings:
        return 1
    if program_code:
        return program_code
    return 1 if verified.waiting else 0


def _say_verified(verified: Verified) -> None:
    mirrored = [row for row in verified.increments if row["source"] in verified.mirrors]
    by_count = [row for row in verified.increments if row["source"] not in verified.mirrors]
    if by_count or not verified.mirrors:
        _say_counted(by_count)
    if verified.mirrors:
        rows = counted(sum(row["target_rows_now"] or 0 for row in mirrored), "row")
        tables = counted(len({row["source"] for row in mirrored}), "mirrored table")
        say(f"Compared the values of {rows} in {tables}.", style="bold")
    for finding in verified.findings:
        say(text(finding["kind"], "bold red"), f": {finding['message']} {finding['move']}")
    if verified.waiting:
        say(f"The command has not checked {', '.join(verified.waiting)}.", style="bold red")


def _say_counted(increments: list[Row]) -> None:
    if differing := [row for row in increments if _differs(row)]:
        output.listing(
            "table", differing, names=[], columns=_columns, empty="", cut=slice(output.TABLE_ROWS)
        )
    say(f"Verified {counted(len(increments), 'increment')}.", style="bold")
    for side in _SIDES:
        _say_totals(side, increments)
    if taken := sum(row["rows_taken"] for row in increments):
        say(f"Later increments have updated or deleted {taken:,} of those.")


def _differs(row: Row) -> bool:
    """Whether the source or the target has another number of an increment's rows than it had."""
    for side in _SIDES:
        then = row[f"{side}_rows"]
        now = row[f"{side}_rows_now"]
        if then is not None and now is not None and then != now:
            return True
    return False


def _say_totals(side: str, rows: list[Row]) -> None:
    recounted = [row for row in rows if row[f"{side}_rows_now"] is not None]
    if recounted:
        then = sum(row[f"{side}_rows"] or 0 for row in recounted)
        now = sum(row[f"{side}_rows_now"] for row in recounted)
        say(f"The {side} had {counted(then, 'row')} when they were loaded, and has {now:,}.")


def _columns(rows: list[Row]) -> list[Column]:
    def count_with_zero(title: str, name: str) -> Column:
        return Column(title=title, cell=lambda row: row[name], right=True, optional=True)

    return [
        columns.ID,
        columns.PIECE,
        count_with_zero("source", "source_rows"),
        count_with_zero("now", "source_rows_now"),
        count_with_zero("target", "target_rows"),
        count_with_zero("now", "target_rows_now"),
        columns.count_column("taken", "rows_taken", optional=True),
    ]
