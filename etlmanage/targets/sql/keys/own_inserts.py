"""Refusing a script's own inserts into a table of `keys=`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.servers import server_of
from etlmanage.servers.sql_text import NamePart, inserted_tables
from etlmanage.targets.base import TableName
from etlmanage.targets.sql import tables


class KeyedTables:
    """Each name is `table` or `schema.table`."""

    def __init__(self, names: Iterable[str]) -> None:
        split = (name.rpartition(".") for name in names)
        self._tables = [TableName(schema or None, table) for schema, _, table in split]
        # Only up to a quote in the name, which SQL may double.
        stems = (re.split(r"[\"'`\]]", table.name)[0] for table in self._tables)
        self._stems = [stem.lower() for stem in stems]

    def may_be_in(self, sql: str) -> bool:
        """A quick look, which spares most statements the rest."""
        lower = sql.lower()
        return any(stem in lower for stem in self._stems)

    def refuse_inserts(self, connection: Connection, sql: str) -> None:
        """Raise if `sql` inserts into one of them. The server says what a name means."""
        server = server_of(connection).target
        for written in inserted_tables(sql, server.syntax):
            for table in self._namesakes(written):
                declared = _parts(tables.spelled(connection, table) or table)
                if server.identify(connection, written) == server.identify(connection, declared):
                    raise UsageError(
                        f"{table} is declared in keys=, and only write() can tell whose rows it "
                        "overwrites there. Pass it the rows or the result of a query, or declare "
                        "the table in tables=."
                    )

    def _namesakes(self, written: Sequence[NamePart]) -> Iterator[TableName]:
        return (table for table in self._tables if table.name.lower() == written[-1].text.lower())


def _parts(table: TableName) -> list[NamePart]:
    schemas = table.schema.split(".") if table.schema else []
    return [NamePart(text, is_quoted=True) for text in (*schemas, table.name)]
