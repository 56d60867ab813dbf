"""What an increment saw in the source and did in the target. Its receipt carries this."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import field, fields
from typing import Any

from etlmanage.model.frozen import frozen
from etlmanage.model.packing import pack, unpack
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById

HAS_TAKEN_FOREIGN_ROWS = "has_foreign_takings"
"""A key in the stored form, by which a query finds takers from other jobs and work items."""


@frozen
class Evidence:
    source_rows: int | None = None
    """How many rows the tracked table had in its window, no later than the script's read."""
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
    """For such a copy, the tables that it has copied to, in lower case."""
    target_rows: Mapping[str, int] | None = None
    """The rows it left, by table in lower case, where counting was cheap. None from 0.1.0."""
    by_hand: bool = False
    """Whether the script has written through the connection."""
    filled: tuple[str, ...] = ()
    """After such writes, the tables that were not empty though no row of its own was counted."""
    is_marked: bool = False
    """Whether `mark --set` has passed it."""
    taken: RowsTakenById = field(default_factory=RowsTakenById)
    """The rows that it has taken from others. Unlike the other fields, this outlasts a replay."""
    yielded_to: tuple[int, ...] = ()
    """Later increments that held some of its keys, by rising id."""
    dropped: int = 0
    """How many of its own rows it has deleted from tables with a key."""
    kept: int = 0
    """How many of its rows a replay or a mending did not write again, and left there."""
    only_deletes: bool = False
    """Whether it stands for a call of `delete_missing`, and so has nothing for a consumer."""

    def as_json(self) -> dict[str, Any]:
        """The stored form, which leaves out each field that has its default."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        stored = {
            name: value for name, value in values.items() if value != getattr(NO_EVIDENCE, name)
        }
        if self.taken:
            stored["taken"] = pack(self.taken.entries())
        if self.taken.has_foreign:
            stored[HAS_TAKEN_FOREIGN_ROWS] = True
        if self.yielded_to:
            stored["yielded_to"] = pack((id, ()) for id in self.yielded_to)
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Evidence:
        if not stored:
            return NO_EVIDENCE
        values: dict[str, Any] = {}
        for name, value in stored.items():
            values[name] = tuple(value) if isinstance(value, list) else value
        values.pop(HAS_TAKEN_FOREIGN_ROWS, None)
        if "taken" in values:
            values["taken"] = _read_rows_taken(values["taken"])
        if isinstance(values.get("yielded_to"), str):  # version 0.2.0 stored a list
            values["yielded_to"] = tuple(id for id, _ in unpack(values["yielded_to"]))
        return cls(**values)


def _read_rows_taken(stored: str | Mapping[str, Any]) -> RowsTakenById:
    if isinstance(stored, str):
        return RowsTakenById(_unpack_rows_taken(stored))
    # Version 0.2.0 stored them unpacked.
    entries = [(int(id), RowsTaken(*values)) for id, values in stored.items()]
    return RowsTakenById(sorted(entries))


def _unpack_rows_taken(packed: str) -> Iterator[tuple[int, RowsTaken]]:
    for id, (generation, rows, moved, is_shared, is_foreign) in unpack(packed):
        yield id, RowsTaken(generation, rows, moved, bool(is_shared), bool(is_foreign))


NO_EVIDENCE = Evidence()
