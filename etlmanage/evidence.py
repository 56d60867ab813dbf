"""What an increment saw in the source and did in the target. Its receipt carries this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple

from etlmanage.frozen import frozen


class Taking(NamedTuple):
    """The rows that an increment has overwritten or deleted of one load of another."""

    generation: int
    rows: int = 0
    """In all tables."""
    moved: int = 0
    """How many rows of the source have thereby left the other's range."""
    is_shared: bool = False
    """Whether the other's input may still hold some of the keys."""

    def after(self, earlier: Taking | None) -> Taking:
        """Together with what was taken before of the same load."""
        if earlier is None or earlier.generation != self.generation:
            return self
        rows, moved = self.rows + earlier.rows, self.moved + earlier.moved
        return Taking(self.generation, rows, moved, self.is_shared or earlier.is_shared)

    def since(self, earlier: Taking | None) -> Taking:
        if earlier is None or earlier.generation != self.generation:
            return self
        return self._replace(rows=self.rows - earlier.rows, moved=self.moved - earlier.moved)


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
    taken: Mapping[int, Taking] = field(default_factory=dict)
    """By the other increment's id. It outlasts a replay; the rest is of the latest load."""
    yielded_to: tuple[int, ...] = ()
    """Later increments that held some of its keys."""
    dropped: int = 0
    """Its own rows that it has deleted from tables with a key."""
    kept: int = 0
    """Those that a replay or a mending did not write again, and left there."""
    only_deletes: bool = False
    """It stands for a call of `delete_missing`, and has nothing for a consumer."""

    def as_json(self) -> dict[str, Any]:
        """Without what is as by default."""
        found = {one.name: getattr(self, one.name) for one in fields(self)}
        return {name: value for name, value in found.items() if value != getattr(NONE, name)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Evidence:
        if not stored:
            return NONE
        taken = {int(id): Taking(*one) for id, one in stored.get("taken", {}).items()}
        given: Any = {
            name: tuple(one) if isinstance(one, list) else one for name, one in stored.items()
        }
        return cls(**{**given, "taken": taken})


NONE = Evidence()
