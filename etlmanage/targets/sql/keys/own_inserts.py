"""Refusing a script's own inserts into a table of `keys=`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.servers import server_of
from etlmanage.servers.sql_text import NamePart, inserted_tables
from etlmanage.targets.sql import tables
from etlmanage.targets.table_names import TableName


class InsertGuard:
    """Watches for inserts into these tables. Each name is `table` or `schema.table`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._tables = [TableName.parse(name) for name in names]
        self._search_texts = [_search_text(table) for table in self._tables]

    def may_concern(self, sql: str) -> bool:
        """Whether `sql` may name one of the tables. It quickly rules most statements out."""
        lower = sql.lower()
        return any(text in lower for text in self._search_texts)

    def refuse_inserts(self, connection: Connection, sql: str) -> None:
        """Raise if `sql` inserts into one of the tables. The server says what a name means."""
        server = server_of(connection).target
        for written in inserted_tables(sql, server.syntax):
            for table in self._tables:
                if table.name.lower() != written[-1].text.lower():
                    continue
                declared = _name_parts(tables.find(connection, table) or table)
                if server.identify(connection, written) == server.identify(connection, declared):
                    raise UsageError(
                        f"{table} is declared in keys=, and only write() can tell whose rows it "
                        "overwrites there. Pass it the rows or the result of a query, or declare "
                        "the table in tables=."
                    )


def _search_text(table: TableName) -> str:
    """Return the table's name in lower case, but only up to a quote, which SQL may double."""
    return re.split(r"[\"'`\]]", table.name)[0].lower()


def _name_parts(table: TableName) -> list[NamePart]:
    schemas = table.schema.split(".") if table.schema else []
    return [NamePart(text, is_quoted=True) for text in (*schemas, table.name)]
