"""Deleting an increment's rows, and no others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, FromClause, Select, delete
from sqlalchemy.exc import DBAPIError

from etlmanage.db import Database
from etlmanage.errors import ReplayRefused
from etlmanage.servers import server_of
from etlmanage.targets.base import Assignment, RowCounts, TableName
from etlmanage.targets.sql import tables
from etlmanage.targets.sql.foreign_keys import Condition, ForeignKeys


class Cleared:
    """Making one deletes the rows. Raises ReplayRefused if that would take too few or too many."""

    def __init__(
        self,
        connection: Connection,
        assignment: Assignment,
        *,
        required: bool,
        spared: Collection[TableName] = (),
    ) -> None:
        self._id = id = assignment.record.id
        found = tables.resolve(connection, assignment, required=required)
        self._counts: list[tuple[str, Select[Any]]] = [
            (str(one), tables.counting(one, id)) for one in found
        ]
        self._copies: dict[TableName, int] = {}
        self.rows = own = self.count_again(connection)
        if any(own[str(one)] for one in found if one not in spared):
            along = self.delete(connection, {one: ([], None) for one in found if one not in spared})
            self.rows = {**own, **along}
        for name in (one for one in found if required and one.schema is None):
            # Where its rows were not found, they lie elsewhere. Else a namesake's are a copy.
            guid = None if own[str(name)] else assignment.ledger.control_guid
            for other in tables.namesakes_with_rows(connection, name, id, guid):
                if guid:
                    raise self._in_namesake(other)
                self._copies[other] = connection.execute(tables.counting(other, id)).scalar_one()

    def count_again(self, connection: Connection) -> RowCounts:
        """With the rows of no increment that a foreign key ties to this one's."""
        for other, before in self._copies.items():
            if connection.scalar(tables.counting(other, self._id)) > before:
                raise self._in_namesake(other)
        rows: Counter[str] = Counter()
        for name, count in self._counts:
            rows[name] += connection.execute(count).scalar_one()
        return rows

    def delete(
        self, connection: Connection, which: Mapping[TableName, tuple[list[str], Condition | None]]
    ) -> Counter[str]:
        """The increment's rows in each table, or those that meet a condition on some columns.

        Returns the rows of no increment that foreign keys take along.
        """

        def is_deleted(name: TableName, rows: FromClause) -> ColumnElement[bool]:
            mine, narrow = rows.c.increment_id == self._id, which[name][1]
            return mine & narrow(rows) if narrow else mine

        keys, along = ForeignKeys(connection, list(which)), Counter[str]()
        for name, (columns, _) in which.items():
            for one in keys.dependents(name, columns, partial(is_deleted, name), self._id):
                if one.other_increment is not None:
                    harm = "delete" if one.key.on_delete == "CASCADE" else "change"
                    raise ReplayRefused(
                        f"Increment {self._id} was not cleared: ON DELETE {one.key.on_delete} "
                        f"would also {harm} rows of increment {one.other_increment} in "
                        f"{one.key.child}. Retract that increment first and replay it afterwards, "
                        "or drop the key."
                    )
                self._counts.append((f"{one.key.child} (cleared by a foreign key)", one.unmarked))
                along[self._counts[-1][0]] += connection.execute(one.unmarked).scalar_one()
        try:
            for name in keys.children_first():
                rows = tables.clause(name, *which[name][0])
                connection.execute(delete(rows).where(is_deleted(name, rows)))
        except DBAPIError as error:
            if not server_of(connection).breaks_constraint(error):
                raise
            raise ReplayRefused(
                f"Increment {self._id} was not cleared: other rows refer to its rows "
                f"({Database.reason(error)}). List their table in tables=, retract them first, or "
                "drop the foreign key."
            ) from None
        return along

    def _in_namesake(self, other: TableName) -> ReplayRefused:
        return ReplayRefused(
            f"Increment {self._id} was not cleared: it has rows in {other}, which is not the table "
            f"that {other.name} means before the script changes its search path or schema. Name "
            f'the schema: tables=["{other}"].'
        )
