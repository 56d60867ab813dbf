"""The little that a write or a deletion must know of the increments whose rows it meets.

Each function takes one batch of ids.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, select

from etlmanage.ledger.increments import c
from etlmanage.ledger.rows import read_bound
from etlmanage.model.records import Action, IncrementStatus


class Holder(NamedTuple):
    id: int
    family_id: int
    source_id: int | None
    instance_id: int | None
    upstream_id: int | None
    range_start: str | None

    @property
    def start(self) -> Any:
        return read_bound(self.range_start)


class OwnHolder(NamedTuple):
    id: int
    job_id: int
    source_id: int | None
    retracted: bool
    epoch: int
    is_older: bool
    """Whether all its rows were written before a given time."""


def read(connection: Connection, ids: Collection[int]) -> dict[int, Holder]:
    query = select(*(c[name] for name in Holder._fields)).where(c.id.in_(ids))
    return {row.id: Holder(*row) for row in connection.execute(query)}


def stems(connection: Connection, holders: dict[int, Holder]) -> dict[int, Holder]:
    """For each, the increment that it was made from through all upstream jobs, or itself."""
    found = above = holders
    while wanted := {holder.upstream_id for holder in above.values() if holder.upstream_id}:
        above = read(connection, wanted)
        found = {id: above.get(stem.upstream_id or 0, stem) for id, stem in found.items()}
    return found


def of_family(
    connection: Connection, ids: Collection[int], family_id: int, time: datetime
) -> list[OwnHolder]:
    """Those of that job and work item, by rising id."""
    is_closed = c.status.in_([IncrementStatus.DONE.value, IncrementStatus.SKIPPED.value])
    has_ended = (c.ended_at <= time) & (is_closed | (c.action != Action.LOAD.value))
    # A replay that was refused has ended since, and has written nothing.
    is_unchanged = is_closed & ~c.in_doubt & (c.receipted_at <= time)
    is_older = case((has_ended | is_unchanged, True), else_=False)
    query = select(c.id, c.job_id, c.source_id, c.retracted, c.epoch, is_older)
    # The sum keeps the planner to the primary key.
    own = query.where(c.id.in_(ids), c.family_id + 0 == family_id).order_by(c.id)
    return [OwnHolder(*row) for row in connection.execute(own)]
