"""The rows that an increment has taken over from others, or deleted."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class RowsTaken(NamedTuple):
    """The rows that an increment has overwritten or deleted of one load of another."""

    generation: int
    rows: int = 0
    """In all tables."""
    moved: int = 0
    """How many rows of the source have thereby left the other's range."""
    is_shared: bool = False
    """Whether the other's input may still hold some of the keys."""
    is_foreign: bool = False
    """Whether the other is of another job or work item."""

    def after(self, earlier: RowsTaken | None) -> RowsTaken:
        """Together with what was taken before of the same load."""
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(
            rows=self.rows + earlier.rows,
            moved=self.moved + earlier.moved,
            is_shared=self.is_shared or earlier.is_shared,
        )

    def since(self, earlier: RowsTaken | None) -> RowsTaken:
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(rows=self.rows - earlier.rows, moved=self.moved - earlier.moved)


class RowsTakenById(Mapping[int, RowsTaken]):
    """By the other increment's id. There may be very many, so each takes only 16 bytes."""

    def __init__(self, by_rising_id: Iterable[tuple[int, RowsTaken]] = ()) -> None:
        self._ids = array("q")
        self._takings: list[RowsTaken] = []
        distinct: dict[RowsTaken, RowsTaken] = {}
        for id, taking in by_rising_id:
            self._ids.append(id)
            self._takings.append(distinct.setdefault(taking, taking))

    def __getitem__(self, id: int) -> RowsTaken:
        at = bisect_left(self._ids, id)
        if at == len(self._ids) or self._ids[at] != id:
            raise KeyError(id)
        return self._takings[at]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RowsTakenById):
            return NotImplemented
        return self._ids == other._ids and self._takings == other._takings

    def __repr__(self) -> str:
        return f"<takings from {len(self)} increments>"

    def entries(self) -> Iterator[tuple[int, RowsTaken]]:
        """As `items`, without a search for each."""
        return zip(self._ids, self._takings, strict=True)

    @property
    def rows(self) -> int:
        return sum(taking.rows for taking in self._takings)

    @property
    def has_foreign(self) -> bool:
        return any(taking.is_foreign for taking in self._takings)

    def plus(self, later: RowsTakenById) -> RowsTakenById:
        """What lies between the ids of `later` is copied in slices, so that a few cost little."""
        if not self or not later:
            return self or later
        both, distinct, copied = RowsTakenById(), dict[RowsTaken, RowsTaken](), 0
        for id, taking in later.entries():
            at = bisect_left(self._ids, id, copied)
            both._ids += self._ids[copied:at]
            both._takings += self._takings[copied:at]
            copied = at
            if at < len(self._ids) and self._ids[at] == id:
                taking, copied = taking.after(self._takings[at]), at + 1
            both._ids.append(id)
            both._takings.append(distinct.setdefault(taking, taking))
        both._ids += self._ids[copied:]
        both._takings += self._takings[copied:]
        return both

    def since(self, earlier: RowsTakenById) -> RowsTakenById:
        """What has been added to those."""
        if not earlier:
            return self
        pairs = ((id, taking, earlier.get(id)) for id, taking in self.entries())
        return RowsTakenById((id, now.since(before)) for id, now, before in pairs if now != before)
