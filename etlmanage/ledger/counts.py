"""The rows that finished increments had in the source and the target, then and now."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, func, select, update

from etlmanage.db.types import now
from etlmanage.ledger import increments, jobs, sources, upstream
from etlmanage.ledger.increments import c
from etlmanage.ledger.rows import batches
from etlmanage.ledger.tables import increment
from etlmanage.records import Bound, Clearing, IncrementStatus, SourceKind, SourceRecord

DONE = c.status == IncrementStatus.DONE.value


class Counted(NamedTuple):
    """The little of a window that a recount reads."""

    id: int
    start: Any
    end: Any
    generation: int
    source_rows: int | None
    rows_kept: int
    rows_moved: int
    lost_generation: int
    source_rows_now: int | None
    instance_id: int | None

    @property
    def moved(self) -> int:
        return self.rows_moved * (self.lost_generation == self.generation)

    @property
    def expected(self) -> int | None:
        return None if self.source_rows is None else self.source_rows + self.rows_kept - self.moved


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
    unit = "time" if of.kind is SourceKind.TIME else "offset"
    start, end = c[f"{unit}_start"], c[f"{unit}_end"]
    found = select(c.id, start, end, *(c[name] for name in Counted._fields[3:]))
    found = found.where(c.source_id == of.id, DONE, start.is_not(None))
    found = found if since is None else found.where(start >= since)
    found = found if until is None else found.where(start < until)
    ordered = found.order_by(start.desc() if newest else start).limit(limit)
    return list(map(Counted._make, connection.execute(ordered)))


def change(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    """Each has the `id` and `generation` that were looked at, and the same further columns."""
    same = (c.id == bindparam("me"), c.generation == bindparam("my_generation"))
    named = {"id": "me", "generation": "my_generation"}
    given = [{named.get(name, name): value for name, value in row.items()} for row in rows]
    if given:
        connection.execute(update(increment).where(*same), given)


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
    found = select(c.id).where(*conditions, *[c.id < (below or 0)] * (below is not None))
    return list(connection.scalars(found.order_by(c.id.desc()).limit(limit)))


def hindrances(connection: Connection, id: int) -> Iterator[str]:
    """Why a consumer of that increment, at any depth, would not follow its replay."""
    ids = [id]
    while ids:
        below = (
            upstream.consumers_of(connection, some, only_followers=False) for some in batches(ids)
        )
        records = list(increments.by_ids(connection, (id for some in below for id in some)))
        ids = [one.id for one in records]
        for one in (one for one in records if one.status is not IncrementStatus.SKIPPED):
            job = jobs.get(connection, one.job_id)
            if jobs.get(connection, job.family_id).retired_at:
                continue
            if sources.get(connection, one.source_id or 0).ignores_replays:
                yield f"its consumer {job.label} does not follow replays"
            elif job.clearing is Clearing.NONE or job.transient:
                yield f"its consumer {job.label} cannot take its output back"
