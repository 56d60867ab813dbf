"""A table of a mirror: where its rows come from, and what the ledger has of it."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from etlmanage.ledger.increments import c
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import storable
from etlmanage.model.records import SourceRecord
from etlmanage.servers.snapshots import Origin, Relation
from etlmanage.targets.table_names import TableName

ROW_HASH = "row_hash"


@frozen
class MirroredTable:
    """One table of a call. It can be sent to another process."""

    origin: Origin
    name: TableName
    """Its name in the target."""
    exclusions: Sequence[str] = ()
    """Names and patterns of the columns that must not leave the source."""
    columns_when_chosen: Sequence[str] = ()
    """Its columns at the start of the call. They are only asked for if there are exclusions."""

    def __repr__(self) -> str:
        return f"<mirror of {self.source_name}>"  # a query may hold a secret

    def excludes(self, column: str) -> bool:
        return any(fits(pattern, column) for pattern in self.exclusions)

    @property
    def excluded(self) -> list[str]:
        """The columns that the exclusions matched at the start of the call."""
        return [name for name in self.columns_when_chosen if self.excludes(name)]

    @property
    def source_name(self) -> str:
        return source_name(self.name)

    @property
    def tracked_by(self) -> str | None:
        """The source's table. None for a query."""
        return str(self.origin) if isinstance(self.origin, Relation) else None


def source_name(table: TableName) -> str:
    """The name of the job's source for a table: the table's own, if a command can take that."""
    name = str(table)
    return name if name == name.strip() and name.isprintable() else repr(name)


def fits(pattern: str, name: str) -> bool:
    """Whether the name fits a pattern, in any case. Only `*` and `?` stand for other characters."""
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return bool(re.fullmatch(expression, name, re.IGNORECASE | re.DOTALL))


# What the ledger has.


def was_table(record: SourceRecord | None, relation: Relation) -> bool:
    """Whether it has been mirrored as a table, though it may be a view or a partition by now."""
    return bool(record and record.was_table and record.tracked_by == storable(str(relation)))


_LATEST_LOAD = case((c.generation > 1, c.generation), else_=1)
_ROWS_LEFT = func.coalesce(c.target_rows, 0) - case(
    (c.lost_generation == _LATEST_LOAD, c.rows_lost), else_=0
)
"""The rows that an increment has written, and that no later one has deleted."""


class Holdings(NamedTuple):
    """The rows of a table, and the sum of their `increment_id`, which shows whose they are."""

    rows: int = 0
    id_sum: int = 0


class Holder(NamedTuple):
    """An increment that has rows on record."""

    generation: int
    rows: int


def holdings_on_record(connection: Connection, job_id: int) -> Mapping[int, Holdings]:
    """By source, the rows that its finished or half-done increments have on record."""
    totals = (func.sum(_ROWS_LEFT), func.sum(_ROWS_LEFT * c.id))
    query = select(c.source_id, *totals).where(c.job_id == job_id).group_by(c.source_id)
    return {
        source_id: Holdings(rows=int(rows), id_sum=int(id_sum))
        for source_id, rows, id_sum in connection.execute(query)
    }


def holders_on_record(
    connection: Connection, source: SourceRecord, besides: Container[object] = ()
) -> dict[int, Holder]:
    """By id, the source's increments that have rows on record, and those among `besides`."""
    of_source = (c.job_id == source.job_id, c.source_id == source.id)
    query = select(c.id, _LATEST_LOAD, _ROWS_LEFT).where(*of_source)
    return {
        id: Holder(generation=generation, rows=rows)
        for id, generation, rows in connection.execute(query)
        if rows or id in besides
    }
