"""Advice that several checks give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from etlmanage.ledger.redo import consumers
from etlmanage.model.records import Clearing, JobRecord
from etlmanage.targets.base import Output, TableName, Unreadable


def replaying(
    connection: Connection, job: JobRecord, ids: Sequence[int], *, allow_shrink: bool = False
) -> str:
    """The command that replays these increments, as `with_consumers` gives it."""
    words = ["etlmanage replay", job.arguments, *(f"--increment {id}" for id in ids)]
    if allow_shrink:
        words.append("--allow-shrink")
    return with_consumers(connection, " ".join(words), ids)


def with_consumers(
    connection: Connection, command: str, ids: Iterable[int], *, is_reset: bool = False
) -> str:
    """A command that replays or resets these increments, and what that costs their consumers."""
    cannot_follow = (Clearing.NONE, Clearing.UPSERTS) if is_reset else (Clearing.NONE,)
    prices = []
    for _, job, follows in consumers.below(connection, ids):
        if follows and job.clearing in cannot_follow:
            prices.append(
                f"The consumer {job.label} cannot take its output back, so it then fails until it "
                "declares tables= or cleanup=, or you skip those of its increments"
            )
        elif is_reset and not follows:
            prices.append(
                f"The consumer {job.label} has follow_replays=False, so it then takes all of its "
                "input a second time"
            )
    return ". ".join([command, *dict.fromkeys(prices)])


def may_hold_copies(output: Output, tables: Iterable[TableName]) -> TableName | None:
    """A table that lacks rows of the job, and may have them under no id, as after a swap.

    Loading them again would then double them.
    """
    for table in tables:
        with suppress(Unreadable):
            if table not in output.keys and output.target.has_foreign_rows(table):
                return table
    return None


def about_copies(table: TableName) -> str:
    return (
        f"{table} has rows that carry no increment's id. If those are the missing ones, loading "
        "them again would double them, so give them their ids back. If they are others, see "
        '"A table was emptied" in the manual.'
    )
