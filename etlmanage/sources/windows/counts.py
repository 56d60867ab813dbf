"""The rows that finished increments had in the source and the target, then and now."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, func, select, update

from etlmanage.db.types import now
from etlmanage.ledger.increments import c
from etlmanage.ledger.schema.tables import increment
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Bound,
    Cause,
    IncrementStatus,
    SourceCounts,
    SourceKind,
    SourceRecord,
)

if TYPE_CHECKING:
    pass

DONE = c.status == IncrementStatus.DONE.value
_LOWEST = ("lowest_rows", "lowest_with_moved")
_AS_READ = (c.id == bindparam("me"), c.generation == bindparam("my_generation"))


@frozen
class Counted(SourceCounts):
    """The little of a window that a recount reads."""

    id: int
    start: Any
    end: Any
    instance_id: int | None
    source_rows_now: int | None
    counted_at: datetime | None
    cause: str | None

    @property
    def latest_rows(self) -> int | None:
        return self.source_rows if self.source_rows_now is None else self.source_rows_now

    @property
    def has_grown(self) -> bool:
        expected = self.expected_rows
        return expected is not None and (self.source_rows_now or 0) > expected

    @property
    def now_with_moved(self) -> int:
        return (self.source_rows_now or 0) + self.moved

    @property
    def least_with_moved(self) -> int:
        """A replay runs before the new windows, so rows that it has kept may yet move on."""
        if self.lowest_with_moved is not None:
            return self.lowest_with_moved
        return (self.source_rows or 0) + (0 if self.cause == Cause.MEND.value else self.rows_kept)

    @property
    def may_have_grown(self) -> bool:
        """A row has moved on, and the count has not fallen since every move was last known."""
        return self.knows_keys and self.now_with_moved > self.least_with_moved


_STORED = [c[field.name] for field in fields(Counted) if field.name in c]


def _bounds(of: SourceRecord) -> tuple[Any, Any]:
    unit = "time" if of.kind is SourceKind.TIME else "offset"
    return c[f"{unit}_start"], c[f"{unit}_end"]


def windows(
    connection: Connection,
    of: SourceRecord,
    since: Bound | None = None,
    until: Bound | None = None,
    *,
    newest: bool = False,
    limit: int | None = None,
) -> list[Counted]:
    """The done ones that begin in that range."""
    start, end = _bounds(of)
    found = select(start.label("start"), end.label("end"), *_STORED)
    found = found.where(c.source_id == of.id, DONE, start.is_not(None))
    if since is not None:
        found = found.where(start >= since)
    if until is not None:
        found = found.where(start < until)
    ordered = found.order_by(start.desc() if newest else start).limit(limit)
    return [Counted(**row) for row in connection.execute(ordered).mappings()]


def start_around(connection: Connection, of: SourceRecord, point: Any) -> Any:
    """The start of the window that holds this point, or else the point itself."""
    start, end = _bounds(of)
    before = select(start, end).where(c.source_id == of.id, start < point, start < end)
    last = connection.execute(before.order_by(start.desc()).limit(1)).first()
    return last[0] if last and last[1] > point else point


def change(connection: Connection, rows: Sequence[dict[str, Any]], **same: Any) -> None:
    """Each has the `id` and `generation` that were looked at, and the same further columns."""
    named = {"id": "me", "generation": "my_generation"}
    given = [{named.get(name, name): value for name, value in row.items()} for row in rows]
    if given:
        statement = update(increment).where(*_AS_READ)
        connection.execute(statement.values(same) if same else statement, given)


def note_recounted(connection: Connection, counted: Sequence[Counted]) -> None:
    names = ("id", "generation", "source_rows", "source_rows_now", "rows_kept", *_LOWEST)
    rows = [{name: getattr(window, name) for name in names} for window in counted]
    change(connection, rows, counted_at=now())


def forget(connection: Connection, source_id: int) -> None:
    """Drop the source's counts, so that each window's next is its first. Known losses stay."""
    has_shrunk = (c.source_id == source_id, c.lowest_rows.is_not(None))
    lost = c.rows_kept + c.source_rows - c.lowest_rows
    connection.execute(update(increment).where(*has_shrunk).values(rows_kept=lost))
    unknown = dict.fromkeys(("source_rows", "source_rows_now", "tried_rows", *_LOWEST))
    connection.execute(update(increment).where(c.source_id == source_id).values(unknown))


def note_verified(connection: Connection, ids: Sequence[int]) -> None:
    """A window that the recount has just loaded again was counted as it was."""
    values = {
        "verified_at": now(),
        "source_rows_now": func.coalesce(c.source_rows_now, c.source_rows),
    }
    for some in batches(ids):
        connection.execute(update(increment).where(c.id.in_(some)).values(values))


def newest_first(
    connection: Connection, *conditions: ColumnElement[bool], below: int | None, limit: int
) -> list[int]:
    found = select(c.id).where(*conditions)
    if below is not None:
        found = found.where(c.id < below)
    return list(connection.scalars(found.order_by(c.id.desc()).limit(limit)))


class RecountState(NamedTuple):
    """What the recount hands on from run to run."""

    turn: str | None
    """Where the next of the older windows begin."""
    is_indexed: bool | None

    @classmethod
    def parse(cls, stored: str | None) -> RecountState:
        return cls._make(map(json.loads(stored or "{}").get, cls._fields))

    def __str__(self) -> str:
        return json.dumps(self._asdict())
