"""The table that windows with `db=` are cut from: where it is, its shape, and its counts."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Database
from etlmanage.errors import DatabaseError
from etlmanage.model.places import Place
from etlmanage.sources.column_names import ColumnName
from etlmanage.sources.columns import detached, table_of
from etlmanage.sources.windows.horizon import consult
from etlmanage.sources.windows.table import counting

log = logging.getLogger("etlmanage")


class TrackedTable:
    """The table of a tracked column.

    `column` is that column with its table, and `where_column` stands for it in a script's query.
    """

    def __init__(
        self,
        database: Database,
        *,
        column: Any,
        where_column: Any,
        row_filter: sa.ColumnElement[bool] | None,
        is_counted: bool,
    ) -> None:
        self.database = database
        self.row_filter = row_filter
        self.is_counted = is_counted
        self.column = detached(where_column)  # so that it cannot add a table to a query
        table: Any = sa.select(column).get_final_froms()[0]
        if isinstance(table, sa.Table):  # it may be a copy that the ORM has annotated
            table = table.metadata.tables.get(table.key, table)
        self.table: Any = table
        """None in a worker process, if it could not be pickled."""
        self.place: Place | None = database.place() if is_counted else None
        self.is_indexed = False
        self._column_name = column.name if table_of(column) is not None else None
        """None if an expression is tracked."""
        self._server_notes: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        table = self.table
        if type(table) is sa.TableClause:
            table = sa.table(table.name, schema=table.schema)
        try:
            pickle.dumps(table)
        except Exception:  # a worker can do without, unless it calls read()
            table = None
        return {**vars(self), "table": table}

    # Its columns.

    @property
    def is_declared(self) -> bool:
        """Whether the script has declared the table with its columns, and not only named it."""
        return isinstance(self.table, sa.Table)

    @cached_property
    def primary_key(self) -> list[str]:
        """The columns of its primary key. Empty if it has none, or this user cannot see it."""
        if isinstance(self.table, sa.TableClause):
            with suppress(DatabaseError), consult(self.database) as probe:
                return probe.primary_key(self.table)
        return []

    @property
    def columns(self) -> list[str]:
        """The columns that `read()` gives of the whole table."""
        return [*self._visible_columns, *self._invisible_columns]

    @cached_property
    def _visible_columns(self) -> list[str]:
        """The columns that `SELECT *` gives."""
        no_rows: Any = sa.select(sa.literal_column("*")).select_from(self.table).where(sa.false())
        with consult(self.database) as probe, probe.connection.execute(no_rows) as result:
            return list(map(str, result.keys()))

    @cached_property
    def _invisible_columns(self) -> list[str]:
        """The columns that `SELECT *` leaves out, unless they are computed."""
        if not isinstance(self.table, sa.TableClause):
            return []
        with consult(self.database) as probe:
            return probe.invisible_columns(self.table)

    def select_all(self) -> Any:
        """The query for all columns: those that the script has declared, or else the source's."""
        if self.is_declared:
            return sa.select(self.table).select_from(self.table)
        invisible = [ColumnName(name) for name in self._invisible_columns]
        return sa.select(sa.literal_column("*"), *invisible).select_from(self.table)

    def own_columns(self, query: sa.Select[Any]) -> list[str] | None:
        """The names that a query selects, if it only picks columns of this table as they are."""
        if not self._only_selects_from_table(query):
            return None
        names = []
        for column in query.selected_columns:
            if not isinstance(column, sa.ColumnClause):
                return None
            if column.is_literal and column.name == "*":
                names += self._visible_columns
            else:
                names.append(str(column.name))  # `lower()` would leave a quoted name as it is
        own_names = {name.lower() for name in self.columns}
        return names if all(name.lower() in own_names for name in names) else None

    def _only_selects_from_table(self, query: sa.Select[Any]) -> bool:
        """Whether the query is `SELECT ... FROM` this table, with no clause but `ORDER BY`."""
        froms = query.get_final_froms()
        if len(froms) != 1 or not self._is_same_table(froms[0]):
            return False
        bare = sa.select(*query.selected_columns).select_from(froms[0])
        dialect = self.database.engine.dialect
        unordered_sql = str(query.order_by(None).compile(dialect=dialect))
        return unordered_sql == str(bare.compile(dialect=dialect))

    def _is_same_table(self, other: object) -> bool:
        if not isinstance(other, sa.TableClause) or not isinstance(self.table, sa.TableClause):
            return False
        return other.fullname == self.table.fullname

    def find_index(self, *, has_warned: bool) -> None:
        """Set `is_indexed`, and warn of a missing index unless an earlier run has.

        It stays false where that cannot be told, as for a view.
        """
        name = self._column_name
        if name is None:
            return
        table = self.table
        with suppress(DatabaseError), self.database.connection() as connection:
            indexes = self.database.server.indexes(connection, table)
            first_columns = {columns[0].lower() for columns, _ in indexes or () if columns}
            self.is_indexed = str(name).lower() in first_columns
            if self.is_indexed or has_warned or indexes is None:
                return
            if table.name not in sa.inspect(connection).get_view_names(table.schema):
                log.warning(
                    "No index serves %s, so each window reads the whole table. Run: CREATE INDEX "
                    "%s_%s ON %s (%s)",
                    f"{table.fullname}.{name}",
                    table.name,
                    name,
                    table.fullname,
                    name,
                )

    # Its rows.

    def count(self, ranges: Sequence[counting.Bounds]) -> list[int]:
        """Count the rows in each range that meet `where=`. Raises DatabaseError."""
        rows = counting.RowsToCount(
            table=self.table,
            column=self.column,
            row_filter=self.row_filter,
            is_indexed=self.is_indexed,
        )
        return counting.count(self.database, rows, ranges, self._server_notes)

    def has_row(self, *conditions: sa.ColumnElement[bool]) -> bool:
        """Whether any row meets these conditions. `where=` is not applied."""
        query: Any = sa.select(sa.literal_column("1")).select_from(self.table).where(*conditions)
        with consult(self.database) as probe:
            return probe.value(query.limit(1)) is not None

    def is_empty(self) -> bool:
        """Whether no row meets `where=`."""
        if self.row_filter is None:
            return not self.has_row()
        return not self.has_row(self.row_filter)

    def is_same_key(self, name: str, first: Any, second: Any) -> bool:
        """Whether one row has both spellings in that column of its key, by the column's rules."""
        [exact_name] = [column for column in self.primary_key if column.lower() == name.lower()]
        key: Any = sa.column(sa.quoted_name(exact_name, quote=True))
        # Without a type, which some drivers would cast them to.
        return self.has_row(
            key == sa.type_coerce(first, sa.types.NullType()),
            key == sa.type_coerce(second, sa.types.NullType()),
        )
