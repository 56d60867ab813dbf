"""The rows that an increment has taken over from others, or deleted."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class RowsTaken(NamedTuple):
    """The rows that an increment has overwritten or deleted of one load of another.

    It is a tuple because there may be very many, and they are stored as rows of numbers.
    """

    generation: int
    """Which load of the other increment."""
    rows: int = 0
    """How many rows, in all tables together."""
    moved: int = 0
    """How many rows of the source have thereby left the other's range."""
    is_shared: bool = False
    """Whether the other's input may still hold some of the keys."""
    is_foreign: bool = False
    """Whether the other is of another job or work item."""

    def after(self, earlier: RowsTaken | None) -> RowsTaken:
        """Add what was taken earlier, if that is of the same load."""
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(
            rows=self.rows + earlier.rows,
            moved=self.moved + earlier.moved,
            is_shared=self.is_shared or earlier.is_shared,
        )

    def since(self, earlier: RowsTaken | None) -> RowsTaken:
        """Subtract what was taken earlier, if that is of the same load."""
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(rows=self.rows - earlier.rows, moved=self.moved - earlier.moved)


class RowsTakenById(Mapping[int, RowsTaken]):
    """The rows taken from each other increment, by its id.

    There may be very many, so each entry takes only 16 bytes: equal values share one object.
    """

    def __init__(self, by_rising_id: Iterable[tuple[int, RowsTaken]] = ()) -> None:
        self._ids = array("q")
        self._values: list[RowsTaken] = []
        distinct: dict[RowsTaken, RowsTaken] = {}
        for id, taken in by_rising_id:
            self._ids.append(id)
            self._values.append(distinct.setdefault(taken, taken))

    def __getitem__(self, id: int) -> RowsTaken:
        index = bisect_left(self._ids, id)
        if index == len(self._ids) or self._ids[index] != id:
            raise KeyError(id)
        return self._values[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RowsTakenById):
            return NotImplemented
        return self._ids == other._ids and self._values == other._values

    def __repr__(self) -> str:
        return f"<rows taken from {len(self)} increments>"

    def entries(self) -> Iterator[tuple[int, RowsTaken]]:
        """The pairs of id and value. It is faster than `items`, which searches for each id."""
        return zip(self._ids, self._values, strict=True)

    @property
    def rows(self) -> int:
        return sum(taken.rows for taken in self._values)

    @property
    def has_foreign(self) -> bool:
        """Whether rows were taken from another job or work item."""
        return any(taken.is_foreign for taken in self._values)

    def plus(self, later: RowsTakenById) -> RowsTakenById:
        """Merge in what was taken later.

        What lies between the ids of `later` is copied in slices, so that adding a few costs little.
        """
        if not self:
            return later
        if not later:
            return self
        merged = RowsTakenById()
        distinct: dict[RowsTaken, RowsTaken] = {}
        first_uncopied = 0
        for id, taken in later.entries():
            index = bisect_left(self._ids, id, first_uncopied)
            merged._ids += self._ids[first_uncopied:index]
            merged._values += self._values[first_uncopied:index]
            first_uncopied = index
            if index < len(self._ids) and self._ids[index] == id:
                taken = taken.after(self._values[index])
                first_uncopied += 1
            merged._ids.append(id)
            merged._values.append(distinct.setdefault(taken, taken))
        merged._ids += self._ids[first_uncopied:]
        merged._values += self._values[first_uncopied:]
        return merged

    def since(self, earlier: RowsTakenById) -> RowsTakenById:
        """What has been taken beyond `earlier`."""
        if not earlier:
            return self

        def additions() -> Iterator[tuple[int, RowsTaken]]:
            for id, taken in self.entries():
                taken_earlier = earlier.get(id)
                if taken != taken_earlier:
                    yield id, taken.since(taken_earlier)

        return RowsTakenById(additions())
