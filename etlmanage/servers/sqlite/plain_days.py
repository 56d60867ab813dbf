"""Counting by the index alone, on days whose rows are all spelled plainly.

A row with an offset may belong to a window that is a day away, so `iso_text.between` tests the rows
of three days for each. This tests each day once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, literal_column, select, type_coerce
from sqlalchemy.types import NullType

from etlmanage.model.times import uncovered
from etlmanage.servers.conditions import TimeBound, days_around
from etlmanage.servers.sqlite.iso_text import PLAIN

Span = tuple[str, str]


def are_plain(
    db: Connection,
    table: Any,
    column: Any,
    ranges: Sequence[tuple[TimeBound, TimeBound]],
    known: list[Span],
) -> bool:
    """`known` has the days that were found so, and gains the new ones."""
    raw, wanted = type_coerce(column, NullType()), list[Span]()
    for span in sorted(days_around(start.instant, end.instant) for start, end in ranges):
        _add(wanted, span)
    odd: Any = select(literal_column("1")).select_from(table).limit(1)
    odd = odd.where(*(~raw.op("GLOB")(pattern) for pattern in PLAIN))
    for first, last in [one for span in wanted for one in uncovered(*span, known)]:
        if db.scalar(odd.where(raw >= first, raw < last)):
            return False
        _add(known, (first, last))
    return True


def _add(spans: list[Span], new: Span) -> None:
    if spans and spans[-1][0] <= new[0] <= spans[-1][1]:
        spans[-1] = spans[-1][0], max(spans[-1][1], new[1])
    else:
        spans.append(new)
