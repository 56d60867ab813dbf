"""The rowids of a SQLite table, and the rows behind them."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from sqlalchemy import ColumnClause, ColumnElement

from etlmanage.servers.probe import Probe, table_columns

_ROWID_NAMES = ("rowid", "oid", "_rowid_")


def are_reused(probe: Probe, column: ColumnElement[Any]) -> bool:
    """Whether the column is a rowid, and a deleted row's may be given to a new one.

    A new row's rowid is the highest plus one, unless the table has AUTOINCREMENT.
    """
    if not isinstance(column, ColumnClause) or not table_columns(column):
        return False
    return RowsById(probe, column).reuses_ids()


class RowsById:
    """The rows of a table or view, by their id in `column`."""

    def __init__(self, probe: Probe, column: Any) -> None:
        self._probe = probe
        self._table_name: str = column.table.name
        self._id_name = str(column.name).lower()  # `lower()` would leave a quoted name as it is
        self._quote = probe.connection.dialect.identifier_preparer.quote_identifier
        self._schema_sql = self._quote(column.table.schema or "main")
        self._name_sql = self._quote(column.table.name)
        self._table_sql = f"{self._schema_sql}.{self._name_sql}"
        self._id_sql = self._quote(column.name)

        declared_columns = self._pragma("table_info", self._name_sql)
        self._declared_id = _named(declared_columns, self._id_name)
        """The id's row in `table_info`. The rowid itself has none."""
        self._other_names: list[str] = [
            declared.name for declared in declared_columns if declared is not self._declared_id
        ]

    def reuses_ids(self) -> bool:
        table = self._table_of_rowid()
        if not table:
            return False
        return not self._has_autoincrement(table)

    def last_below(self, end: int) -> tuple[int, dict[str, bytes | None]] | None:
        """Return the id of the last row before `end`, and its other values by column.

        The values come as bytes, on which no decoder or converter can fail.
        """
        blobs = [f"CAST({self._quote(name)} AS BLOB)" for name in self._other_names]
        query = (
            f"SELECT {', '.join([self._id_sql, *blobs])} FROM {self._table_sql} "
            f"WHERE {self._id_sql} < ? ORDER BY {self._id_sql} DESC LIMIT 1"
        )
        rows = self._probe.rows(query, (end,))
        if not rows:
            return None
        row_id, *values = rows[0]
        return row_id, dict(zip(self._other_names, values, strict=True))

    def _has_autoincrement(self, table: str) -> bool:
        if not self._pragma("table_info", "sqlite_sequence"):
            return False
        query = f"SELECT 1 FROM {self._schema_sql}.sqlite_sequence WHERE name = ? COLLATE NOCASE"
        return bool(self._probe.rows(query, (table,)))

    def _table_of_rowid(self) -> str | None:
        """Name the table whose rowid the column is. None if it is no rowid."""
        name = self._table_name
        view = self._name_in_catalog("type = 'view' AND name = ? COLLATE NOCASE", name)
        if view is not None:
            return self._name_in_catalog("rootpage = ?", self._root_page_behind_view())
        if self._declared_id is None:
            return name if self._id_name in _ROWID_NAMES else None
        # Any primary key but the rowid has an index of its own.
        indexes = self._pragma("index_list", self._name_sql)
        key_has_index = any(index.origin == "pk" for index in indexes)
        return name if self._declared_id.pk and not key_has_index else None

    def _root_page_behind_view(self) -> int | None:
        """Find the root page of the table whose rowid the view's column is.

        No catalog says where a view's column comes from, but the plan for a look-up does.
        """
        # Each text is new, or the driver would keep a plan from before the schema changed.
        query = (
            f"SELECT {self._id_sql} FROM {self._table_sql} WHERE {self._id_sql} = 1 -- {uuid4()}"
        )
        first_step = self._probe.rows(f"EXPLAIN QUERY PLAN {query}")[0]
        if "USING INTEGER PRIMARY KEY" not in first_step[-1]:
            return None
        program = self._probe.rows(f"EXPLAIN {query}")
        # In both instructions p1 is the number of a cursor. OpenRead has the root page in p2.
        page_by_cursor = {step.p1: step.p2 for step in program if step.opcode == "OpenRead"}
        for step in program:
            if step.opcode == "SeekRowid":
                return page_by_cursor.get(step.p1)
        return None

    def _name_in_catalog(self, condition: str, parameter: object) -> str | None:
        query = f"SELECT name FROM {self._schema_sql}.sqlite_master WHERE {condition}"
        rows = self._probe.rows(query, (parameter,))
        return rows[0][0] if rows else None

    def _pragma(self, pragma: str, table_sql: str) -> list[Any]:
        return self._probe.rows(f"PRAGMA {self._schema_sql}.{pragma}({table_sql})")


def _named(declared_columns: list[Any], name: str) -> Any:
    """Return the column of that name in any letter case, or None."""
    for declared in declared_columns:
        if declared.name.lower() == name.lower():
            return declared
    return None
