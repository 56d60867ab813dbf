"""Getting rows into one table fast. Their values have been made to fit its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from etlmanage.model.frozen import frozen
from etlmanage.servers.reflected import type_of
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.types import ColumnType


@frozen
class Field:
    """A column of the table."""

    name: str
    type: ColumnType
    native: Any = None
    """Its type as the server's module describes it."""
    is_key: bool = False
    """Whether it is part of the primary key."""
    is_required: bool = False
    """Whether it is NOT NULL."""
    is_computed: bool = False
    is_fixed: bool = False
    """Whether an INSERT may give it a value, and no UPDATE."""


class RowTooLarge(Exception):
    """`row` is its place in the batch, and `field` has its largest value."""

    def __init__(self, field: Field, *, row: int, why: str, move: str) -> None:
        super().__init__(why)
        self.field, self.row, self.move = field, row, move


Constants = Mapping[str, int]
"""Further columns, with the value of the first row. Only PLACE rises from row to row."""
PLACE = "etl_place"


class Inserter:
    """Making one reads the table's columns. `into` is that table, or a scratch table like it."""

    marker: ClassVar[str] = "?"
    overriding: ClassVar[str] = ""
    """What lets an INSERT fill an identity column."""
    make_scratch: ClassVar[tuple[str, ...]] = ("CREATE TEMPORARY TABLE {name} AS {rows}",)
    index_scratch: ClassVar[tuple[str, ...]] = ()
    """In place of `make_scratch`, for one that is looked up by `{key}`."""
    end_scratch: ClassVar[str] = "DROP TABLE {name}"

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        self.db, self.table = connection, table
        self.fields = {one.name: one for one in self.describe()}
        self.refuses_known_keys = False
        """Whether rows that are piped in fail at once, and as a whole, for a key that is there."""
        self.takes_rows = True
        """False if rows can reach it only by way of a scratch table."""

    def describe(self) -> Iterable[Field]:
        catalog, table = sa.inspect(self.db), self.table
        key = catalog.get_pk_constraint(table.name, table.schema)["constrained_columns"]
        for column in catalog.get_columns(table.name, table.schema):
            yield Field(
                name=column["name"],
                type=self.type_of(column["type"]),
                native=column["type"],
                is_key=column["name"] in key,
                is_required=not column["nullable"],
                is_computed="computed" in column,
            )

    def type_of(self, reflected: Any) -> ColumnType:
        return type_of(reflected)

    def name(self, column: str) -> str:
        return sa.quoted_name(column, True)

    def spelled(self, into: sa.TableClause, names: Iterable[str]) -> str:
        """`table (a, b)`"""
        preparer = self.db.dialect.identifier_preparer
        columns = ", ".join(preparer.quote(self.name(one)) for one in names)
        return f"{preparer.format_table(into)} ({columns})"

    def insert_from(self, names: Iterable[str], rows: sa.Select[Any]) -> sa.CursorResult[Any]:
        """`rows` has no parameters."""
        into = self.spelled(self.table, names)
        return self.db.exec_driver_sql(
            f"INSERT INTO {into} {self.overriding} {rows.compile(self.db)}"
        )

    def by_keys(
        self, rows: sa.Select[Any], keys: sa.TableClause, table: sa.TableClause
    ) -> sa.Select[Any]:
        """For a join of the table with a scratch table, which must lock only the rows it finds."""
        return rows

    def delete_by_keys(
        self, keys: sa.TableClause, table: sa.TableClause, same: sa.ColumnElement[bool]
    ) -> None:
        """Delete the rows that match one of that scratch table, and lock no other."""
        self.db.execute(sa.delete(table).where(sa.exists().select_from(keys).where(same)))

    def as_key(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        """That column of a scratch table, to be compared as the table's key is."""
        return column

    def exactly(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any] | None:
        """To be compared byte for byte. None if it is so anyway."""
        return None

    def pipe(
        self, source: sa.Connection, query: sa.Select[Any]
    ) -> tuple[Sequence[str], Callable[..., int | None]] | None:
        """The query's names and a way to fetch its rows unread, where the two servers allow it.

        That is called with `into`, a field or None for each name, and the constants. It returns
        the number of rows, or None if it has found that it cannot.
        """
        return None

    def takes_arrow(self, field: Field, array: Any) -> bool:
        """Whether `insert` may be given this Arrow array in place of the column's values."""
        return False

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        """The values are as `writing/conversion.py` gives them."""
        names, rows = with_constants(fields, list(map(self.bound, fields, columns)), more)
        markers = ", ".join([self.marker] * len(names))
        statement = f"INSERT INTO {self.spelled(into, names)} VALUES ({markers})"
        self.db.exec_driver_sql(statement, list(rows))

    def bound(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        """In the form that the driver sends exactly."""
        return values

    def refused_row(self, error: BaseException) -> int | None:
        """The place among the rows of the last `insert`, if the driver's error tells it."""
        return None


def with_constants(
    fields: Sequence[Field], columns: Columns, more: Constants
) -> tuple[list[str], Iterable[tuple[Any, ...]]]:
    size = len(columns[0])
    added = [range(n, n + size) if name == PLACE else [n] * size for name, n in more.items()]
    return [*(field.name for field in fields), *more], zip(*columns, *added, strict=True)


def each(change: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    """NULL stays as it is."""
    return [None if value is None else change(value) for value in values]
