"""Deleting an increment's rows, and no others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Select, delete
from sqlalchemy.exc import DBAPIError

from etlmanage.db import Database
from etlmanage.errors import ReplayRefused
from etlmanage.servers import server_of
from etlmanage.targets.base_write import Assignment, RowCounts
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.foreign_keys import Dependents, ForeignKeys
from etlmanage.targets.sql.tables import RowFilter
from etlmanage.targets.table_names import TableName


class IncrementRows:
    """The rows that one increment has in these tables, which are named as the target spells them.

    The methods raise ReplayRefused where a deletion would take too few rows or too many.
    """

    def __init__(self, assignment: Assignment, names: list[TableName]) -> None:
        self._assignment = assignment
        self._id = assignment.record.id
        self._names = names
        self._count_queries: list[tuple[str, Select[Any]]] = [
            (str(name), tables.count_query(name, self._id)) for name in names
        ]
        """Each with the name under which its count is reported."""
        self._rows_in_copies: dict[TableName, int] = {}
        """The increment's rows in tables of the same name in other schemas, as of `clear`."""

    def clear(
        self, connection: Connection, *, required: bool, spared: Collection[TableName]
    ) -> RowCounts:
        """Delete the rows in all but the spared tables. Returns how many there were in each.

        With `required`, an earlier attempt has committed, so its rows must not lie elsewhere.
        """
        own_rows = self.count(connection)
        counts = own_rows
        to_clear = [name for name in self._names if name not in spared]
        if any(own_rows[str(name)] for name in to_clear):
            by_foreign_keys = self.delete(connection, dict.fromkeys(to_clear))
            counts = {**own_rows, **by_foreign_keys}
        if required:
            for name in self._names:
                if name.schema is None:
                    self._check_namesakes(connection, name, had_rows=own_rows[str(name)] > 0)
        return counts

    def count(self, connection: Connection) -> RowCounts:
        """Count the rows, with those of no increment that a foreign key ties to them."""
        for copy, rows_before in self._rows_in_copies.items():
            if connection.scalar(tables.count_query(copy, self._id)) > rows_before:
                raise self._rows_are_elsewhere(copy)
        counts: Counter[str] = Counter()
        for name, query in self._count_queries:
            counts[name] += connection.execute(query).scalar_one()
        return counts

    def delete(
        self, connection: Connection, filters: Mapping[TableName, RowFilter | None]
    ) -> Counter[str]:
        """Delete the increment's rows that each table's filter selects or, for None, all.

        Returns how many rows of no increment the foreign keys take along.
        """
        to_delete = {name: self._own_rows(row_filter) for name, row_filter in filters.items()}
        foreign_keys = ForeignKeys(connection, list(to_delete))
        taken_along = self._count_dependents(connection, foreign_keys, to_delete)
        try:
            for name in foreign_keys.children_first():
                table = tables.clause(name, *to_delete[name].columns)
                connection.execute(delete(table).where(to_delete[name].condition(table)))
        except DBAPIError as error:
            if not server_of(connection).breaks_constraint(error):
                raise
            raise ReplayRefused(
                f"Increment {self._id} was not cleared: other rows refer to its rows "
                f"({Database.reason(error)}). List their table in tables=, retract them first, or "
                "drop the foreign key."
            ) from None
        return taken_along

    def _own_rows(self, row_filter: RowFilter | None) -> RowFilter:
        """Narrow the filter to the rows of this increment."""

        def condition(table: FromClause) -> ColumnElement[bool]:
            is_own = table.c.increment_id == self._id
            return is_own & row_filter.condition(table) if row_filter else is_own

        return RowFilter(condition=condition, columns=row_filter.columns if row_filter else ())

    def _count_dependents(
        self,
        connection: Connection,
        foreign_keys: ForeignKeys,
        to_delete: Mapping[TableName, RowFilter],
    ) -> Counter[str]:
        """Count the rows of no increment that foreign keys take along, now and in each `count`."""
        counts: Counter[str] = Counter()
        for name, deleted in to_delete.items():
            for dependents in foreign_keys.dependents(name, deleted, self._id):
                if dependents.other_increment is not None:
                    raise self._harms_other_increment(dependents)
                label = f"{dependents.key.child} (cleared by a foreign key)"
                self._count_queries.append((label, dependents.count_unmarked))
                counts[label] += connection.execute(dependents.count_unmarked).scalar_one()
        return counts

    def _check_namesakes(self, connection: Connection, name: TableName, *, had_rows: bool) -> None:
        """Look for the increment's rows in tables of that name in other schemas.

        If the table itself had none, they lie there. Otherwise those are only a copy.
        """
        control_guid = None if had_rows else self._assignment.ledger.control_guid
        for namesake in tables.namesakes_with_rows(connection, name, self._id, control_guid):
            if control_guid:
                raise self._rows_are_elsewhere(namesake)
            query = tables.count_query(namesake, self._id)
            self._rows_in_copies[namesake] = connection.execute(query).scalar_one()

    def _harms_other_increment(self, dependents: Dependents) -> ReplayRefused:
        key = dependents.key
        harm = "delete" if key.cascades else "change"
        return ReplayRefused(
            f"Increment {self._id} was not cleared: ON DELETE {key.on_delete} would also {harm} "
            f"rows of increment {dependents.other_increment} in {key.child}. Retract that "
            "increment first and replay it afterwards, or drop the key."
        )

    def _rows_are_elsewhere(self, other: TableName) -> ReplayRefused:
        return ReplayRefused(
            f"Increment {self._id} was not cleared: it has rows in {other}, which is not the table "
            f"that {other.name} means before the script changes its search path or schema. Name "
            f'the schema: tables=["{other}"].'
        )
