"""Rows into a table by SQLAlchemy's own INSERT, which knows each driver's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.base import Server
from etlmanage.servers.inserts import Constants, Field, Inserter, with_constants
from etlmanage.servers.portable.columns import TableColumns, Transferred
from etlmanage.values.rows.feeds import Columns

Row = Sequence[Any]


class CallbackTable(sa.TableClause):
    """Stands in for a scratch table: `take` gets the names and the rows that are sent to it."""

    inherit_cache = True

    def __init__(self, name: str, take: Callable[[list[str], list[Row]], None]) -> None:
        super().__init__(name)
        self.take = take


class PortableInserter(Inserter):
    def __init__(self, columns: TableColumns, server: Server) -> None:
        self.server = server
        self._columns = columns
        super().__init__(columns.connection, columns.table)
        self.transfers = {
            name: columns.transfer(field.type, field.native) for name, field in self.fields.items()
        }
        self.rows = sa.Table(
            self.table.name,
            sa.MetaData(),
            *map(self._column, columns.reflected),
            schema=self.table.schema,
            implicit_returning=False,
        )
        """The table, with column types that follow `transfers`."""

    def describe(self) -> Iterable[Field]:
        return self._columns.fields()

    def name(self, column: str) -> str:
        """The name as reflected: where a server folds names to upper case, quotes change it."""
        return self.fields[column].name if column in self.fields else column

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, constants: Constants
    ) -> None:
        names, rows = with_constants(fields, columns, constants)
        if isinstance(into, CallbackTable):
            into.take(names, list(rows))
        else:
            self.add(names, list(rows))

    def add(self, names: Sequence[str], rows: Sequence[Row]) -> None:
        """Insert rows into the table itself."""
        parameters = [dict(zip(names, row, strict=True)) for row in rows]
        if parameters:
            self.connection.execute(sa.insert(self.rows), parameters)

    def _column(self, reflected: Any) -> sa.Column[Any]:
        name = reflected["name"]
        kind = Transferred(self.transfers[name])
        if reflected.get("identity"):  # so that SQLAlchemy lets SQL Server take a value for it
            return sa.Column(name, kind, sa.Identity(), primary_key=True)
        return sa.Column(name, kind)
