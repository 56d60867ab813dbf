"""Rows into MariaDB. Each driver makes long INSERT statements of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.feeds import Columns
from etlmanage.servers.inserts import PLACE, Constants, Field, Inserter
from etlmanage.servers.mariadb.packets import parts_that_fit

_OTHER_BYTES = 64
"""For the words of an INSERT, its constants and the head of its packet."""


class MariaInserter(Inserter):
    marker = "%s"
    # CREATE INDEX would commit. Only InnoDB takes part in a savepoint.
    make_scratch = ("CREATE TEMPORARY TABLE {name} ENGINE=InnoDB AS {rows}",)
    index_scratch = ("CREATE TEMPORARY TABLE {name} (INDEX ({key})) ENGINE=InnoDB AS {rows}",)
    end_scratch = "DROP TEMPORARY TABLE {name}"

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        super().__init__(connection, table)
        mode, limit = connection.exec_driver_sql("SELECT @@sql_mode, @@max_allowed_packet").one()
        self._mode, self._packet_limit = str(mode), int(limit)

    # InnoDB waits for each locked row that a scan passes, so the scratch table must come first.

    def by_keys(
        self, rows: sa.Select[Any], keys: sa.TableClause, table: sa.TableClause
    ) -> sa.Select[Any]:
        return rows.select_from(keys, table).prefix_with("STRAIGHT_JOIN")

    def delete_by_keys(
        self, keys: sa.TableClause, table: sa.TableClause, same: sa.ColumnElement[bool]
    ) -> None:
        name = self.db.dialect.identifier_preparer.format_table
        self.db.exec_driver_sql(
            f"DELETE {name(table)} FROM {name(keys)} STRAIGHT_JOIN {name(table)} "
            f"ON {same.compile(self.db)}"
        )

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        return sa.func.hex(column) if isinstance(self.fields[name].native, sa.String) else None

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        if "STRICT_" in self._mode:
            return self._insert_in_parts(into, fields, columns, more)
        set_mode = sa.text("SET sql_mode = :mode")  # or a value that does not fit is cut short
        self.db.execute(set_mode, {"mode": f"{self._mode},STRICT_ALL_TABLES".lstrip(",")})
        try:
            return self._insert_in_parts(into, fields, columns, more)
        finally:
            self.db.execute(set_mode, {"mode": self._mode})

    def _insert_in_parts(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        head = self.spelled(into, [*(field.name for field in fields), *more])
        overhead = len(head.encode()) + _OTHER_BYTES
        for part in parts_that_fit(self.db, fields, columns, self._packet_limit, overhead):
            constants = {**more, PLACE: more[PLACE] + part.start} if PLACE in more else more
            super().insert(into, fields, [values[part] for values in columns], constants)
