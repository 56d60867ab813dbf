"""Advice that several checks give."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from etlmanage.records import JobRecord
from etlmanage.targets.base import Output, TableName, Unreadable


def replaying(job: JobRecord, ids: Iterable[int], *, allow_shrink: bool = False) -> str:
    words = ["etlmanage replay", job.arguments, *(f"--increment {id}" for id in ids)]
    if allow_shrink:
        words.append("--allow-shrink")
    return " ".join(words)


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
