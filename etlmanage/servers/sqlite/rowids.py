"""The rowids of a SQLite table, and the rows behind them."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from sqlalchemy import ColumnClause, ColumnElement

from etlmanage.servers.probe import Probe, table_columns

_ROWID = ("rowid", "oid", "_rowid_")


def are_reused(probe: Probe, column: ColumnElement[Any]) -> bool:
    """A new row's rowid is the highest plus one, unless the table has AUTOINCREMENT."""
    if not isinstance(column, ColumnClause) or not table_columns(column):
        return False
    return Rows(probe, column).reuse_ids()


class Rows:
    """A table's rows by their id. Values come as bytes, which no decoder or converter can fail."""

    def __init__(self, probe: Probe, column: Any) -> None:
        self._ask, self._column = probe.rows, column
        self._quote = quote = probe.connection.dialect.identifier_preparer.quote_identifier
        self._schema, self._name = quote(column.table.schema or "main"), quote(column.table.name)
        self._table, self._id = f"{self._schema}.{self._name}", quote(column.name)
        declared = self._ask(f"PRAGMA {self._schema}.table_info({self._name})")
        self._own = next((one for one in declared if one.name.lower() == column.name.lower()), None)
        self._names: list[str] = [found.name for found in declared if found is not self._own]

    def reuse_ids(self) -> bool:
        table = self._numbered_table()
        if not table or not self._ask(f"PRAGMA {self._schema}.table_info(sqlite_sequence)"):
            return bool(table)
        counter = f"SELECT 1 FROM {self._schema}.sqlite_sequence WHERE name = ? COLLATE NOCASE"
        return not self._ask(counter, (table,))

    def last_below(self, end: int) -> tuple[int, dict[str, bytes | None]] | None:
        """The id of the last row before `end`, and its other values by column."""
        values = [f"CAST({self._quote(name)} AS BLOB)" for name in self._names]
        query = (
            f"SELECT {', '.join([self._id, *values])} FROM {self._table} "
            f"WHERE {self._id} < ? ORDER BY {self._id} DESC LIMIT 1"
        )
        for id, *found in self._ask(query, (end,)):
            return id, dict(zip(self._names, found, strict=True))
        return None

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
