"""Rows into SQLite, whose columns take a value of any of its four types."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, Holds, Inserter, time_of_day

_COLLATIONS = """
    SELECT c.name, c.coll FROM pragma_index_list(?1, ?2) i, pragma_index_xinfo(i.name, ?2) c
    WHERE i."unique" AND c.key AND upper(c.coll) <> 'BINARY'
"""


class SqliteInserter(Inserter):
    native = frozenset({int, float, str, bytes, bool})
    # Kept, because no table can be dropped while the script reads a result.
    make_scratch = ("CREATE TEMPORARY TABLE IF NOT EXISTS {name} AS {rows}",)
    index_scratch = (*make_scratch, "CREATE INDEX IF NOT EXISTS temp.{name}_key ON {name} ({key})")
    end_scratch = "DELETE FROM {name}"

    def describe(self) -> Iterable[Field]:
        for one in super().describe():  # 1.5 fits into an INTEGER here, and 1.0 becomes 1
            yield replace(one, holds=Holds.OTHER) if one.holds is Holds.INTEGERS else one

    @cached_property
    def _collations(self) -> dict[str, str]:
        """A scratch table does not inherit them."""
        found = self.db.exec_driver_sql(_COLLATIONS, (self.table.name, self.table.schema or "main"))
        return dict(map(tuple, found))

    def as_key(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return column.collate(self._collations[name]) if name in self._collations else column

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        return sa.func.hex(column) if name in self._collations else None

    def adapt(self, field: Field, value: Any) -> Any:
        if isinstance(value, timedelta):
            value = time_of_day(value)
        if isinstance(value, Decimal):
            return str(value)  # a column of numbers converts it
        if not isinstance(value, (date, time)):
            return super().adapt(field, value)
        if isinstance(field.type, (sa.DateTime, sa.Date, sa.Time)):
            dialect = self.db.dialect
            spell: Any = field.type.dialect_impl(dialect).bind_processor(dialect)
            return spell(value)
        return value.isoformat(" ") if isinstance(value, datetime) else value.isoformat()
