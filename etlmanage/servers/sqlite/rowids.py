"""The rowids of a SQLite table, and the rows behind them."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from sqlalchemy import ColumnClause, ColumnElement

from etlmanage.servers.probe import Probe, table_columns

Row = tuple[bytes | None, ...]
_ROWID = ("rowid", "oid", "_rowid_")
_SAMPLE = 100


def are_reused(probe: Probe, column: ColumnElement[Any]) -> bool:
    """A new row's rowid is the highest plus one, unless the table has AUTOINCREMENT."""
    if not isinstance(column, ColumnClause) or not table_columns(column):
        return False
    return Rows(probe, column).reuse_ids()


class Rows:
    """A table's rows by their id. Values come as bytes, which no decoder or converter can fail."""

    def __init__(self, probe: Probe, column: Any) -> None:
        self._ask, self._column = probe.rows, column
        quote = probe.connection.dialect.identifier_preparer.quote_identifier
        self._schema, self._name = quote(column.table.schema or "main"), quote(column.table.name)
        self._table, self._id = f"{self._schema}.{self._name}", quote(column.name)
        declared = self._ask(f"PRAGMA {self._schema}.table_info({self._name})")
        self._own = next((one for one in declared if one.name.lower() == column.name.lower()), None)
        self.names: list[str] = [one.name for one in declared if one is not self._own]
        self._values = [f"CAST({quote(name)} AS BLOB)" for name in self.names]

    def reuse_ids(self) -> bool:
        table = self._numbered_table()
        if not table or not self._ask(f"PRAGMA {self._schema}.table_info(sqlite_sequence)"):
            return bool(table)
        counter = f"SELECT 1 FROM {self._schema}.sqlite_sequence WHERE name = ? COLLATE NOCASE"
        return not self._ask(counter, (table,))

    def first(self, start: int, end: int) -> tuple[int, Row] | None:
        return self._outermost(start, end, "ASC")

    def last(self, start: int, end: int) -> tuple[int, Row] | None:
        return self._outermost(start, end, "DESC")

    def variety(self) -> tuple[int, list[int]]:
        """Of the newest rows: their number, and how many values each column has."""
        heads = [f"substr({one}, 1, 200) AS c{n}" for n, one in enumerate(self._values)]
        counts = [f"count(DISTINCT c{n} COLLATE BINARY)" for n in range(len(heads))]
        sample = (
            f"SELECT {', '.join(['1', *heads])} FROM {self._table} "
            f"ORDER BY {self._id} DESC LIMIT {_SAMPLE}"
        )
        query = f"SELECT {', '.join(['count(*)', *counts])} FROM ({sample})"
        [(rows, *distinct)] = self._ask(query)
        return rows, distinct

    def _numbered_table(self) -> str | None:
        """The table whose rowid the column is, if it is one."""
        name: str = self._column.table.name
        catalog = f"SELECT name FROM {self._schema}.sqlite_master WHERE"
        if self._ask(f"{catalog} type = 'view' AND name = ? COLLATE NOCASE", (name,)):
            page = self._page_behind_view()
            return next((one for (one,) in self._ask(f"{catalog} rootpage = ?", (page,))), None)
        if self._own is None:
            return name if self._column.name.lower() in _ROWID else None
        # Any primary key but the rowid has an index of its own.
        indexes = self._ask(f"PRAGMA {self._schema}.index_list({self._name})")
        return name if self._own.pk and all(one.origin != "pk" for one in indexes) else None

    def _page_behind_view(self) -> int | None:
        """No catalog says where a view's column comes from, but the plan for a look-up does."""
        # Each text is new, or the driver would keep a plan from before the schema changed.
        query = f"SELECT {self._id} FROM {self._table} WHERE {self._id} = 1 -- {uuid4()}"
        if "USING INTEGER PRIMARY KEY" not in self._ask(f"EXPLAIN QUERY PLAN {query}")[0][-1]:
            return None
        steps = self._ask(f"EXPLAIN {query}")
        pages = {step.p1: step.p2 for step in steps if step.opcode == "OpenRead"}
        return next((pages.get(step.p1) for step in steps if step.opcode == "SeekRowid"), None)

    def _outermost(self, start: int, end: int, order: str) -> tuple[int, Row] | None:
        columns = ", ".join([self._id, *self._values])
        between = f"FROM {self._table} WHERE {self._id} >= ? AND {self._id} < ?"
        query = f"SELECT {columns} {between} ORDER BY {self._id} {order} LIMIT 1"
        return next(((row[0], tuple(row[1:])) for row in self._ask(query, (start, end))), None)
