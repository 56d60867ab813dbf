"""Counting by the index alone, on days whose rows are all spelled plainly.

A row with an offset may belong to a window that is a day away, so the template in iso_text.py tests
the rows of three days for each window. This tests each day once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, literal_column, select, type_coerce
from sqlalchemy.types import NullType

from etlmanage.model.times import uncovered
from etlmanage.servers.conditions import TimeBound, days_around
from etlmanage.servers.sqlite.iso_text import PLAIN_SPELLINGS

Days = tuple[str, str]
"""A range of days as ISO text: the first one, and the one after the last."""


def are_plain(
    connection: Connection,
    table: Any,
    column: Any,
    ranges: Sequence[tuple[TimeBound, TimeBound]],
    *,
    known_plain: list[Days],
) -> bool:
    """Whether every row on the days around these ranges has a plain spelling.

    The days in `known_plain` are not tested again, and those that pass are added to it.
    """
    wanted: list[Days] = []
    for days in sorted(days_around(start.instant, end.instant) for start, end in ranges):
        _append_or_extend(wanted, days)
    untested: list[Days] = []
    for first_day, end_day in wanted:
        untested += uncovered(first_day, end_day, known_plain)

    stored = type_coerce(column, NullType())
    is_not_plain = [~stored.op("GLOB")(pattern) for pattern in PLAIN_SPELLINGS]
    other_row: Any = select(literal_column("1")).select_from(table).where(*is_not_plain).limit(1)
    for first_day, end_day in untested:
        if connection.scalar(other_row.where(stored >= first_day, stored < end_day)):
            return False
        _append_or_extend(known_plain, (first_day, end_day))
    return True


def _append_or_extend(ranges: list[Days], days: Days) -> None:
    """Add the days to the list. If they begin within its last range, extend that."""
    first_day, end_day = days
    if ranges:
        last_start, last_end = ranges[-1]
        if last_start <= first_day <= last_end:
            ranges[-1] = (last_start, max(last_end, end_day))
            return
    ranges.append(days)
