"""Rows into MariaDB. Each driver makes long INSERT statements of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.feeds import Columns
from etlmanage.servers.inserts import Constants, Field, Inserter


class MariaInserter(Inserter):
    marker = "%s"
    # CREATE INDEX would commit. Only InnoDB takes part in a savepoint.
    make_scratch = ("CREATE TEMPORARY TABLE {name} ENGINE=InnoDB AS {rows}",)
    index_scratch = ("CREATE TEMPORARY TABLE {name} (INDEX ({key})) ENGINE=InnoDB AS {rows}",)
    end_scratch = "DROP TEMPORARY TABLE {name}"

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        super().__init__(connection, table)
        self._mode = str(connection.exec_driver_sql("SELECT @@sql_mode").scalar())

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        return sa.func.hex(column) if isinstance(self.fields[name].type, sa.String) else None

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        if "STRICT_" in self._mode:
            return super().insert(into, fields, columns, more)
        set_mode = sa.text("SET sql_mode = :mode")  # or a value that does not fit is cut short
        self.db.execute(set_mode, {"mode": f"{self._mode},STRICT_ALL_TABLES".lstrip(",")})
        try:
            return super().insert(into, fields, columns, more)
        finally:
            self.db.execute(set_mode, {"mode": self._mode})
