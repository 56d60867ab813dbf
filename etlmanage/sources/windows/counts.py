"""The statements on the control database that read and store the counts of increments.

These are the rows that finished increments had in the source and the target, then and now. As in
`ledger/`, each function takes a connection and never commits.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from typing import Any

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

DONE = c.status == IncrementStatus.DONE.value


@frozen
class CountedWindow(SourceCounts):
    """A finished window, with only those columns that a recount needs."""

    id: int
    start: Any
    end: Any
    instance_id: int | None
    source_rows_now: int | None
    """At its latest recount. None if there was none."""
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
        """Its rows now, together with those known to have moved on to other windows."""
        return (self.source_rows_now or 0) + self.moved

    @property
    def least_with_moved(self) -> int:
        """The lowest that `now_with_moved` has been while every move was known."""
        if self.lowest_with_moved is not None:
            return self.lowest_with_moved
        loaded = self.source_rows or 0
        if self.cause == Cause.MEND.value:
            return loaded
        # A replay runs before the new windows, so rows that it has kept may yet move on.
        return loaded + self.rows_kept

    @property
    def may_have_grown(self) -> bool:
        """Whether a late row may have taken the place of one that has moved on.

        That is so if the count has not fallen with the moves since all of them were last known.
        """
        return self.knows_keys and self.now_with_moved > self.least_with_moved


@frozen
class RecountState:
    """What the recount hands on from run to run, as JSON in the source's row."""

    turn: str | None
    """Where the older windows begin whose turn is next. None for the very first."""
    is_indexed: bool | None
    """Whether an index serves the tracked column. None until a run has looked for one."""

    @classmethod
    def parse(cls, stored: str | None) -> RecountState:
        values = json.loads(stored or "{}")
        return cls(turn=values.get("turn"), is_indexed=values.get("is_indexed"))

    def __str__(self) -> str:
        return json.dumps({"turn": self.turn, "is_indexed": self.is_indexed})


_COUNTED_COLUMNS = [c[field.name] for field in fields(CountedWindow) if field.name in c]


def _bound_columns(source: SourceRecord) -> tuple[Any, Any]:
    """The columns that hold the start and the end of this source's windows."""
    if source.kind is SourceKind.TIME:
        return c.time_start, c.time_end
    return c.offset_start, c.offset_end


def done_windows(
    connection: Connection,
    source: SourceRecord,
    since: Bound | None = None,
    until: Bound | None = None,
    *,
    newest: bool = False,
    limit: int | None = None,
) -> list[CountedWindow]:
    """The source's done windows that begin in that range, from the oldest or from the newest."""
    start, end = _bound_columns(source)
    query = select(start.label("start"), end.label("end"), *_COUNTED_COLUMNS)
    query = query.where(c.source_id == source.id, DONE, start.is_not(None))
    if since is not None:
        query = query.where(start >= since)
    if until is not None:
        query = query.where(start < until)
    query = query.order_by(start.desc() if newest else start).limit(limit)
    return [CountedWindow(**row) for row in connection.execute(query).mappings()]


def start_around(connection: Connection, source: SourceRecord, point: Any) -> Any:
    """The start of the window that holds this point, or else the point itself."""
    start, end = _bound_columns(source)
    earlier = select(start, end).where(c.source_id == source.id, start < point, start < end)
    window = connection.execute(earlier.order_by(start.desc()).limit(1)).first()
    if window is None:
        return point
    window_start, window_end = window
    return window_start if window_end > point else point


def newest_first(
    connection: Connection, *conditions: ColumnElement[bool], below: int | None, limit: int
) -> list[int]:
    """A page of the ids of the increments that meet the conditions, from `below` downwards."""
    query = select(c.id).where(*conditions)
    if below is not None:
        query = query.where(c.id < below)
    return list(connection.scalars(query.order_by(c.id.desc()).limit(limit)))


def change(connection: Connection, rows: Sequence[dict[str, Any]], **common: Any) -> None:
    """Update increments, except those that have finished again since they were read.

    Each row has the `id` and `generation` that were read, and values for the same further columns.
    `common` has values that all of them get.
    """
    if not rows:
        return
    statement = update(increment).where(
        c.id == bindparam("wanted_id"), c.generation == bindparam("wanted_generation")
    )
    if common:
        statement = statement.values(common)
    parameters = []
    for row in rows:
        values = dict(row)
        values["wanted_id"] = values.pop("id")
        values["wanted_generation"] = values.pop("generation")
        parameters.append(values)
    connection.execute(statement, parameters)


def note_recounted(connection: Connection, counted: Sequence[CountedWindow]) -> None:
    rows = [
        {
            "id": window.id,
            "generation": window.generation,
            "source_rows": window.source_rows,
            "source_rows_now": window.source_rows_now,
            "rows_kept": window.rows_kept,
            "lowest_rows": window.lowest_rows,
            "lowest_with_moved": window.lowest_with_moved,
        }
        for window in counted
    ]
    change(connection, rows, counted_at=now())


def note_verified(connection: Connection, ids: Sequence[int]) -> None:
    """Note that these increments have been verified just now."""
    # A window that the recount has just had loaded again was counted during that load.
    rows_now = func.coalesce(c.source_rows_now, c.source_rows)
    statement = update(increment).values(verified_at=now(), source_rows_now=rows_now)
    for batch in batches(ids):
        connection.execute(statement.where(c.id.in_(batch)))


def forget(connection: Connection, source_id: int) -> None:
    """Drop the source's counts, so that each window's next is its first. Known losses stay."""
    of_source = update(increment).where(c.source_id == source_id)
    with_lost_rows = c.rows_kept + c.source_rows - c.lowest_rows
    connection.execute(of_source.where(c.lowest_rows.is_not(None)).values(rows_kept=with_lost_rows))
    connection.execute(
        of_source.values(
            source_rows=None,
            source_rows_now=None,
            tried_rows=None,
            lowest_rows=None,
            lowest_with_moved=None,
        )
    )
