"""Queries for holders: the increments whose rows a write or a deletion meets in a table.

Each function takes one batch of ids. There may be very many holders, so each is a small tuple.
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
    """What a write must know of a holder. The fields are named as the ledger's columns."""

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
    """What a deletion must know of a holder of its own job and work item."""

    id: int
    job_id: int
    source_id: int | None
    retracted: bool
    epoch: int
    is_older: bool
    """Whether all its rows were written before a given time."""


def read(connection: Connection, ids: Collection[int]) -> dict[int, Holder]:
    columns = [c[name] for name in Holder._fields]
    query = select(*columns).where(c.id.in_(ids))
    return {row.id: Holder(*row) for row in connection.execute(query)}


def stems(connection: Connection, holders: dict[int, Holder]) -> dict[int, Holder]:
    """For each holder, the increment that it was made from through all upstream jobs, or itself."""
    stem_by_id = holders
    level = holders
    while upstream_ids := {holder.upstream_id for holder in level.values() if holder.upstream_id}:
        level = read(connection, upstream_ids)
        stem_by_id = {id: level.get(stem.upstream_id or 0, stem) for id, stem in stem_by_id.items()}
    return stem_by_id


def of_family(
    connection: Connection, ids: Collection[int], family_id: int, time: datetime
) -> list[OwnHolder]:
    """The holders among `ids` that are of that job and work item, by rising id."""
    is_closed = c.status.in_([IncrementStatus.DONE.value, IncrementStatus.SKIPPED.value])
    has_ended = (c.ended_at <= time) & (is_closed | (c.action != Action.LOAD.value))
    # A replay that was refused has ended since, and has written nothing.
    is_unchanged = is_closed & ~c.in_doubt & (c.receipted_at <= time)
    is_older = case((has_ended | is_unchanged, True), else_=False)
    query = select(c.id, c.job_id, c.source_id, c.retracted, c.epoch, is_older)
    # The sum keeps the planner to the primary key.
    query = query.where(c.id.in_(ids), c.family_id + 0 == family_id).order_by(c.id)
    return [OwnHolder(*row) for row in connection.execute(query)]
