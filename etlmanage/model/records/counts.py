"""Counts of rows: a script's counters, `expect_rows`, and a window's rows in the source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from etlmanage.model.frozen import frozen

Counts = Mapping[str, int]
"""The counters of a run or an increment, by name."""

STANDARD_COUNTS = ("input", "output", "updated", "rejected", "deleted")


def add_counts(*parts: Counts) -> dict[str, int]:
    total: dict[str, int] = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total.get(name, 0) + value
    return total


def subtract_counts(whole: Counts, part: Counts) -> dict[str, int]:
    """The difference, without the counters that come to zero."""
    negated = {name: -value for name, value in part.items()}
    difference = add_counts(whole, negated)
    return {name: value for name, value in difference.items() if value}


def _counter_property(name: str) -> Any:
    return property(lambda record: record.counts.get(name, 0))


class WithStandardCounts:
    """Gives a record that has `counts` an attribute for each standard counter."""

    count_input: int = _counter_property("input")
    count_output: int = _counter_property("output")
    count_updated: int = _counter_property("updated")
    count_rejected: int = _counter_property("rejected")
    count_deleted: int = _counter_property("deleted")


@frozen
class RowBound:
    """One end of `expect_rows`."""

    number: float
    is_multiple: bool = False
    """Whether `number` is a multiple of the usual output, rather than a number of rows."""


ExpectedRows = tuple[RowBound | None, RowBound | None]


@frozen
class SourceCounts:
    """What the ledger knows of a window's rows in the source, since its latest load."""

    generation: int = 0
    source_rows: int | None = None
    """The count at that load. None if it was not counted."""
    rows_kept: int = 0
    """Further rows that it stands for: kept from earlier loads, or late and accepted."""
    lowest_rows: int | None = None
    """The lowest count, once a recount has found fewer rows or an `accept` has raised it."""
    lowest_with_moved: int | None = None
    """The lowest sum of a count and the rows that were known to have moved by then."""
    lookback_us: int | None = None
    """With a `lookback`, the counts are of the stretch that no later window reads."""
    knows_keys: bool = False
    """Whether it is a plain copy that includes the source's primary key."""
    lost_generation: int = 0
    """The load from which other increments have last taken rows."""
    rows_moved: int = 0
    """How many of those rows have moved to other windows in the source."""

    @property
    def lowest(self) -> int:
        """The lowest count since its latest load."""
        if self.lowest_rows is not None:
            return self.lowest_rows
        return self.source_rows or 0

    @property
    def moved(self) -> int:
        """How many rows are known to have moved on to other windows."""
        is_of_latest_load = self.lost_generation == self.generation
        return self.rows_moved if self.knows_keys and is_of_latest_load else 0

    @property
    def expected_rows(self) -> int | None:
        """The count above which the window has grown. None if it was never counted."""
        if self.source_rows is None:
            return None
        # A move may also be what lowered the count, so moves are not taken off the lowest.
        not_moved = self.source_rows + self.rows_kept - self.moved
        return max(min(self.lowest, not_moved), 0)

    def rows_gone(self, rows_now: int | None = None) -> int:
        """How many of its rows the source is known to have lost, whatever it has gained since."""
        if self.source_rows is None:
            return 0
        lowest = self.lowest if rows_now is None else min(self.lowest, rows_now)
        return max(self.source_rows + self.rows_kept - lowest, self.moved)
