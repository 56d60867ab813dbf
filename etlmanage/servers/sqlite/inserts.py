"""Rows into SQLite, whose columns take a value of any of its four types."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime, time
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, Inserter, map_non_null
from etlmanage.servers.sqlite import types
from etlmanage.values.types import Family

_TIME_FAMILIES = (Family.DATE, Family.TIME, Family.TIMESTAMP)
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
        return types.fields(self.connection, self.table)

    @cached_property
    def _collations(self) -> dict[str, str]:
        """The collation of each unique column that has its own. A scratch table inherits none."""
        rows = self.connection.exec_driver_sql(
            _COLLATIONS, (self.table.name, self.table.schema or "main")
        )
        return dict(map(tuple, rows))

    def as_key(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return column.collate(self._collations[name]) if name in self._collations else column

    def as_exact_bytes(
        self, name: str, column: sa.ColumnElement[Any]
    ) -> sa.ColumnElement[Any] | None:
        return sa.func.hex(column) if name in self._collations else None

    def for_driver(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        return map_non_null(_time_text, values) if field.type.family in _TIME_FAMILIES else values


def _time_text(value: Any) -> Any:
    """Spell a date or time as SQLAlchemy does, so that its own comparisons hold."""
    if isinstance(value, datetime):
        text = value.isoformat(" ", "microseconds")
        nanosecond = getattr(value, "nanosecond", 0)
        return f"{text}{nanosecond:03}" if nanosecond else text
    if isinstance(value, time):
        return value.isoformat("microseconds")
    if isinstance(value, date):
        return value.isoformat()
    return value
