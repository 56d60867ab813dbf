"""Advice that several checks give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from etlmanage.ledger.redo import consumers
from etlmanage.model.records import Clearing, JobRecord
from etlmanage.targets.base import Unreadable
from etlmanage.targets.job_output import Output
from etlmanage.targets.table_names import TableName


def replaying(
    connection: Connection, job: JobRecord, ids: Sequence[int], *, allow_shrink: bool = False
) -> str:
    """The command that replays these increments, and what that means for their consumers."""
    words = ["etlmanage replay", job.arguments, *(f"--increment {id}" for id in ids)]
    if allow_shrink:
        words.append("--allow-shrink")
    return with_consumers(connection, " ".join(words), ids)


def with_consumers(
    connection: Connection, command: str, ids: Iterable[int], *, is_reset: bool = False
) -> str:
    """Add to a command that replays or resets these increments what it means for consumers."""
    cannot_follow = (Clearing.NONE, Clearing.UPSERTS) if is_reset else (Clearing.NONE,)
    warnings = []
    for consumer in consumers.below(connection, ids):
        job = consumer.job
        if consumer.follows and job.clearing in cannot_follow:
            warnings.append(
                f"The consumer {job.label} cannot take its output back, so it then fails until it "
                "declares tables= or cleanup=, or you skip those of its increments"
            )
        elif is_reset and not consumer.follows:
            warnings.append(
                f"The consumer {job.label} has follow_replays=False, so it then takes all of its "
                "input a second time"
            )
    distinct_warnings = dict.fromkeys(warnings)
    return ". ".join([command, *distinct_warnings])


def table_with_rows_without_id(output: Output, tables: Iterable[TableName]) -> TableName | None:
    """Of tables that lack rows of the job, find one without a key that has rows under no id.

    Those may be the missing rows, as after a swap. Loading them again would then double them.
    """
    for table in tables:
        with suppress(Unreadable):
            if table not in output.keys and output.target.has_foreign_rows(table):
                return table
    return None


def about_rows_without_id(table: TableName) -> str:
    return (
        f"{table} has rows that carry no increment's id. If those are the missing ones, loading "
        "them again would double them, so give them their ids back. If they are others, see "
        '"A table was emptied" in the manual.'
    )
