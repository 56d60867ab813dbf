"""A table in `keys=`, and how its rows are matched to the keys in a scratch table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.servers import server_of
from etlmanage.targets.sql.destination import Destination
from etlmanage.targets.sql.keys.holders import NOBODY, rows_by_holder
from etlmanage.targets.sql.tables import RowFilter, literal_number


class KeyedTable:
    """A destination with its key. Making one checks that an index keeps the key unique."""

    def __init__(self, destination: Destination, key: Sequence[str]) -> None:
        self.destination = destination
        self.key = [destination.inserter.name(column) for column in destination.unique_key(key)]

    def key_columns(self, table: sa.FromClause) -> list[sa.ColumnElement[Any]]:
        return [table.c[name] for name in self.key]

    def same_key(self, left: sa.FromClause, right: sa.FromClause) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that join two tables by the key."""
        as_key = self.destination.inserter.as_key
        return [left.c[name] == as_key(name, right.c[name]) for name in self.key]

    def rows_not_among(self, keys: sa.TableClause) -> RowFilter:
        """Select the rows whose key is not in that scratch table."""

        def condition(table: sa.FromClause) -> sa.ColumnElement[bool]:
            return ~sa.exists().where(*self.same_key(table, keys))

        return RowFilter(condition=condition, columns=self.key)

    def lock_rows(
        self, connection: sa.Connection, keys: sa.TableClause, *join: Any
    ) -> RowsTakenById:
        """Lock the rows that `join` ties to these keys, and no others. Returns them by holder."""
        table = self.destination.table
        holder = sa.func.coalesce(self.destination.holder, literal_number(NOBODY))
        rows = sa.select(holder.label("id")).where(*join)
        rows = self.destination.inserter.by_keys(rows, keys, table)
        if server_of(connection).target.has_row_locks:
            rows = rows.with_for_update(of=table)
        counts = rows_by_holder(connection, rows.subquery("held").c.id)
        return RowsTakenById((id, RowsTaken(generation=0, rows=count)) for id, count in counts)
