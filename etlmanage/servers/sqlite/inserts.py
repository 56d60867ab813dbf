"""Rows into SQLite, whose columns take a value of any of its four types."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime, time
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, Inserter, each
from etlmanage.servers.sqlite import types
from etlmanage.values.types import Family

_TIMES = (Family.DATE, Family.TIME, Family.TIMESTAMP)
_COLLATIONS = """
    SELECT c.name, c.coll FROM pragma_index_list(?1, ?2) i, pragma_index_xinfo(i.name, ?2) c
    WHERE i."unique" AND c.key AND upper(c.coll) <> 'BINARY'
"""


class SqliteInserter(Inserter):
    # Kept, because no table can be dropped while the script reads a result.
    make_scratch = ("CREATE TEMPORARY TABLE IF NOT EXISTS {name} AS {rows}",)
    index_scratch = (*make_scratch, "CREATE INDEX IF NOT EXISTS temp.{name}_key ON {name} ({key})")
    end_scratch = "DELETE FROM {name}"

    def describe(self) -> list[Field]:
        return types.fields(self.db, self.table)

    @cached_property
    def _collations(self) -> dict[str, str]:
        """A scratch table does not inherit them."""
        found = self.db.exec_driver_sql(_COLLATIONS, (self.table.name, self.table.schema or "main"))
        return dict(map(tuple, found))

    def as_key(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return column.collate(self._collations[name]) if name in self._collations else column

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        return sa.func.hex(column) if name in self._collations else None

    def bound(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        return each(_as_stored, values) if field.type.family in _TIMES else values


def _as_stored(value: Any) -> Any:
    """As SQLAlchemy spells it, so that its own comparisons hold."""
    if isinstance(value, datetime):
        nanosecond = getattr(value, "nanosecond", 0)
        return value.isoformat(" ", "microseconds") + (f"{nanosecond:03}" if nanosecond else "")
    if isinstance(value, time):
        return value.isoformat("microseconds")
    return value.isoformat() if isinstance(value, date) else value
