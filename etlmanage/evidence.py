"""What an increment saw in the source and did in the target. Its receipt carries this."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple

from etlmanage.frozen import frozen
from etlmanage.packing import pack, unpack

HAS_FOREIGN_TAKINGS = "has_foreign_takings"
"""A key in the stored form, by which a query finds takers from other jobs and work items."""


class Taking(NamedTuple):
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

    def after(self, earlier: Taking | None) -> Taking:
        """Together with what was taken before of the same load."""
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(
            rows=self.rows + earlier.rows,
            moved=self.moved + earlier.moved,
            is_shared=self.is_shared or earlier.is_shared,
        )

    def since(self, earlier: Taking | None) -> Taking:
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(rows=self.rows - earlier.rows, moved=self.moved - earlier.moved)


class Takings(Mapping[int, Taking]):
    """By the other increment's id. There may be very many, so each takes only 16 bytes."""

    def __init__(self, by_rising_id: Iterable[tuple[int, Taking]] = ()) -> None:
        self._ids = array("q")
        self._takings: list[Taking] = []
        distinct: dict[Taking, Taking] = {}
        for id, taking in by_rising_id:
            self._ids.append(id)
            self._takings.append(distinct.setdefault(taking, taking))

    def __getitem__(self, id: int) -> Taking:
        at = bisect_left(self._ids, id)
        if at == len(self._ids) or self._ids[at] != id:
            raise KeyError(id)
        return self._takings[at]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Takings):
            return NotImplemented
        return self._ids == other._ids and self._takings == other._takings

    def __repr__(self) -> str:
        return f"<takings from {len(self)} increments>"

    def entries(self) -> Iterator[tuple[int, Taking]]:
        """As `items`, without a search for each."""
        return zip(self._ids, self._takings, strict=True)

    @property
    def rows(self) -> int:
        return sum(taking.rows for taking in self._takings)

    @property
    def has_foreign(self) -> bool:
        return any(taking.is_foreign for taking in self._takings)

    def plus(self, later: Takings) -> Takings:
        """What lies between the ids of `later` is copied in slices, so that a few cost little."""
        if not self or not later:
            return self or later
        both, distinct, copied = Takings(), dict[Taking, Taking](), 0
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

    def since(self, earlier: Takings) -> Takings:
        """What has been added to those."""
        if not earlier:
            return self
        pairs = ((id, taking, earlier.get(id)) for id, taking in self.entries())
        return Takings((id, now.since(before)) for id, now, before in pairs if now != before)


@frozen
class Evidence:
    source_rows: int | None = None
    """How many the tracked table had in its window, no later than the script's read."""
    place: tuple[Any, ...] | None = None
    """The `Place` of that table."""
    last_row: str | None = None
    """The `LastRow` below the window's end, if SQLite may give its id to a new row."""
    lookback_us: int | None = None
    """Its `lookback`, in microseconds."""
    row_filter: str | None = None
    """A digest of the window's `where=`, which is empty without one. None from before 0.3.0."""
    input_removed: int = 0
    """For a consumer, the rows of its upstream increment that someone had removed by then."""
    key: tuple[str, ...] = ()
    """If it is a plain copy that includes the source's primary key: that key, in lower case."""
    copied: tuple[str, ...] = ()
    """Then, the tables that it has copied to, in lower case."""
    target_rows: Mapping[str, int] | None = None
    """Those that it left, by table in lower case, where counting was cheap. None from 0.1.0."""
    by_hand: bool = False
    """Whether the script has written through the connection."""
    filled: tuple[str, ...] = ()
    """Then, of the tables where it counted none, those that were not empty."""
    is_marked: bool = False
    """`mark --set` has passed it."""
    taken: Takings = field(default_factory=Takings)
    """It outlasts a replay; the rest is of the latest load."""
    yielded_to: tuple[int, ...] = ()
    """Later increments that held some of its keys, by rising id."""
    dropped: int = 0
    """Its own rows that it has deleted from tables with a key."""
    kept: int = 0
    """Those that a replay or a mending did not write again, and left there."""
    only_deletes: bool = False
    """It stands for a call of `delete_missing`, and has nothing for a consumer."""

    def as_json(self) -> dict[str, Any]:
        """Without what is as by default."""
        found = {one.name: getattr(self, one.name) for one in fields(self)}
        stored = {name: value for name, value in found.items() if value != getattr(NONE, name)}
        if self.taken:
            stored["taken"] = pack(self.taken.entries())
        if self.taken.has_foreign:
            stored[HAS_FOREIGN_TAKINGS] = True
        if self.yielded_to:
            stored["yielded_to"] = pack((id, ()) for id in self.yielded_to)
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Evidence:
        if not stored:
            return NONE
        given: Any = {
            name: tuple(one) if isinstance(one, list) else one for name, one in stored.items()
        }
        given.pop(HAS_FOREIGN_TAKINGS, None)
        if "taken" in given:
            given["taken"] = _read_takings(given["taken"])
        if isinstance(given.get("yielded_to"), str):
            given["yielded_to"] = tuple(id for id, _ in unpack(given["yielded_to"]))
        return cls(**given)


def _read_takings(stored: str | Mapping[str, Any]) -> Takings:
    """Version 0.2.0 stored them unpacked."""
    if not isinstance(stored, str):
        return Takings(sorted((int(id), Taking(*values)) for id, values in stored.items()))
    return Takings(
        (id, Taking(generation, rows, moved, bool(is_shared), bool(is_foreign)))
        for id, (generation, rows, moved, is_shared, is_foreign) in unpack(stored)
    )


NONE = Evidence()
