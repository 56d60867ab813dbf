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
from etlmanage.sources.windows import counting
from etlmanage.sources.windows.columns import detached, table_of
from etlmanage.sources.windows.horizon import consult

log = logging.getLogger("etlmanage")


class Tracked:
    """`column` is the tracked one, and `name` what stands for it in a query of the script's."""

    def __init__(
        self,
        database: Database,
        column: Any,
        name: Any,
        row_filter: sa.ColumnElement[bool] | None,
        *,
        is_counted: bool,
    ) -> None:
        self.database, self.row_filter, self.is_counted = database, row_filter, is_counted
        self.column = detached(name)  # so that it cannot add a table to a query
        found: Any = sa.select(column).get_final_froms()[0]
        is_declared = isinstance(found, sa.Table)  # perhaps as the ORM annotates it
        self.table: Any = found.metadata.tables.get(found.key, found) if is_declared else found
        self.place: Place | None = database.place() if is_counted else None
        self.is_indexed = False
        self._plain = column.name if table_of(column) is not None else None
        self._notes: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        table = self.table
        if type(table) is sa.TableClause:
            table = sa.table(table.name, schema=table.schema)
        try:
            pickle.dumps(table)
        except Exception:  # a worker can do without, unless it calls read()
            table = None
        return {**vars(self), "table": table}

    @cached_property
    def primary_key(self) -> list[str]:
        """Empty if it has none, or this user cannot see it."""
        if isinstance(self.table, sa.TableClause):
            with suppress(DatabaseError), consult(self.database) as probe:
                return probe.primary_key(self.table)
        return []

    @property
    def columns(self) -> list[str]:
        """Those that `read()` gives of the whole table."""
        return [*self._visible_columns, *self.invisible_columns]

    @cached_property
    def invisible_columns(self) -> list[str]:
        if not isinstance(self.table, sa.TableClause):
            return []
        with consult(self.database) as probe:
            return probe.invisible_columns(self.table)

    @cached_property
    def _visible_columns(self) -> list[str]:
        """Those that `SELECT *` gives."""
        nothing: Any = sa.select(sa.literal_column("*")).select_from(self.table).where(sa.false())
        with consult(self.database) as probe, probe.connection.execute(nothing) as result:
            return list(result.keys())

    def own_columns(self, query: sa.Select[Any]) -> list[str] | None:
        """The names that a query selects, if it only picks columns of this table as they are."""
        froms = query.get_final_froms()
        if len(froms) != 1 or not self._is_table(froms[0]):
            return None
        selected = list(query.selected_columns)
        bare = sa.select(*selected).select_from(froms[0])
        dialect = self.database.engine.dialect
        if str(query.order_by(None).compile(dialect=dialect)) != str(bare.compile(dialect=dialect)):
            return None
        names = []
        for column in selected:
            if not isinstance(column, sa.ColumnClause):
                return None
            is_star = column.is_literal and column.name == "*"
            names += self._visible_columns if is_star else [column.name]
        is_own = set(map(str.lower, names)) <= set(map(str.lower, self.columns))
        return names if is_own else None

    def count(self, ranges: Sequence[counting.Bounds]) -> list[int]:
        """The rows in each range that meet `where=`. Raises DatabaseError."""
        return counting.count(
            self.database,
            counting.Counts(self.table, self.column, self.row_filter, self.is_indexed),
            ranges,
            self._notes,
        )

    def is_empty(self) -> bool:
        any_row: Any = sa.select(sa.literal_column("1")).select_from(self.table).limit(1)
        if self.row_filter is not None:
            any_row = any_row.where(self.row_filter)
        with consult(self.database) as probe:
            return probe.value(any_row) is None

    def is_same_key(self, name: str, first: Any, second: Any) -> bool:
        """Whether one row has both spellings in that column of its key, by the column's rules."""
        [spelled] = [column for column in self.primary_key if column.lower() == name.lower()]
        key: Any = sa.column(sa.quoted_name(spelled, True))
        # Without a type, which some drivers would cast them to.
        both = (key == sa.type_coerce(value, sa.types.NullType()) for value in (first, second))
        row: Any = sa.select(sa.literal_column("1")).select_from(self.table).where(*both)
        with consult(self.database) as probe:
            return probe.value(row.limit(1)) is not None

    def look_for_index(self, *, was_told: bool) -> None:
        """Set `is_indexed`, which stays false where that cannot be told, as for a view."""
        if self._plain is None:
            return
        with suppress(DatabaseError), self.database.connection() as connection:
            indexes = self.database.server.indexes(connection, self.table)
            leading = {names[0].lower() for names, _ in indexes or () if names}
            self.is_indexed = self._plain.lower() in leading
            if self.is_indexed or was_told or indexes is None:
                return
            if self.table.name not in sa.inspect(connection).get_view_names(self.table.schema):
                log.warning(
                    "No index serves %s, so each window reads the whole table. Run: CREATE INDEX "
                    "%s_%s ON %s (%s)",
                    *(f"{self.table.fullname}.{self._plain}", self.table.name, self._plain),
                    *(self.table.fullname, self._plain),
                )

    def _is_table(self, other: object) -> bool:
        if not isinstance(other, sa.TableClause) or not isinstance(self.table, sa.TableClause):
            return False
        return other.fullname == self.table.fullname
