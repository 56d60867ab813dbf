"""Getting rows into one table fast. Their values have been made to fit its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from etlmanage.model.frozen import frozen
from etlmanage.servers.reflected import type_of
from etlmanage.values.rows.feeds import Columns, Pipe
from etlmanage.values.types import ColumnType


@frozen
class Field:
    """A column of the table that rows are inserted into."""

    name: str
    type: ColumnType
    native: Any = None
    """Its type as the server's own types.py describes it."""
    is_key: bool = False
    """Whether it is part of the primary key."""
    is_required: bool = False
    """Whether it is NOT NULL."""
    is_computed: bool = False
    is_fixed: bool = False
    """Whether an INSERT may give it a value, but an UPDATE may not."""


class RowTooLarge(Exception):
    """A row is too large to be sent to the server.

    `row` is its place in the batch, `field` has its largest value, and `move` says what to do.
    """

    def __init__(self, field: Field, *, row: int, why: str, move: str) -> None:
        super().__init__(why)
        self.field = field
        self.row = row
        self.move = move


Constants = Mapping[str, int]
"""Further columns to fill, each with its value in the first row. Only PLACE rises from there."""
PLACE = "etl_place"
"""The column of a scratch table that numbers the rows in the order in which they came."""


class Inserter:
    """Inserts rows into one table. Making one reads that table's columns from the catalog.

    In its methods, `into` is that table or a scratch table like it.
    """

    marker: ClassVar[str] = "?"
    """The driver's placeholder for a value."""
    overriding: ClassVar[str] = ""
    """The clause that lets an INSERT fill an identity column."""
    make_scratch: ClassVar[tuple[str, ...]] = ("CREATE TEMPORARY TABLE {name} AS {rows}",)
    """The statements that make a scratch table with the columns of the query `{rows}`."""
    index_scratch: ClassVar[tuple[str, ...]] = ()
    """The statements that do so for a scratch table with an index on `{key}`."""
    end_scratch: ClassVar[str] = "DROP TABLE {name}"
    """The statement that drops or empties a scratch table after its use."""

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        self.connection = connection
        self.table = table
        self.fields = {field.name: field for field in self.describe()}
        self.refuses_known_keys = False
        """Whether rows that are piped in fail at once, and as a whole, for a key that is there."""
        self.takes_rows = True
        """False if rows can reach the table only by way of a scratch table."""

    def describe(self) -> Iterable[Field]:
        """Read the table's columns from the catalog."""
        catalog = sa.inspect(self.connection)
        key = catalog.get_pk_constraint(self.table.name, self.table.schema)["constrained_columns"]
        for column in catalog.get_columns(self.table.name, self.table.schema):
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
        """Return a column's name in the form that SQLAlchemy needs to spell it rightly."""
        return sa.quoted_name(column, quote=True)

    def table_with_columns(self, into: sa.TableClause, names: Iterable[str]) -> str:
        """Spell a table and some of its columns as an INSERT does: `table (a, b)`."""
        preparer = self.connection.dialect.identifier_preparer
        columns = ", ".join(preparer.quote(self.name(name)) for name in names)
        return f"{preparer.format_table(into)} ({columns})"

    def insert_from(self, names: Iterable[str], rows: sa.Select[Any]) -> sa.CursorResult[Any]:
        """Insert the result of a query, which must have no parameters, into these columns."""
        into = self.table_with_columns(self.table, names)
        return self.connection.exec_driver_sql(
            f"INSERT INTO {into} {self.overriding} {rows.compile(self.connection)}"
        )

    def by_keys(
        self, rows: sa.Select[Any], keys: sa.TableClause, table: sa.TableClause
    ) -> sa.Select[Any]:
        """Make a join of the table with the scratch table `keys` lock only the rows it finds."""
        return rows

    def delete_by_keys(
        self, keys: sa.TableClause, table: sa.TableClause, same: sa.ColumnElement[bool]
    ) -> None:
        """Delete the rows that match one of the scratch table `keys`, and lock no other."""
        self.connection.execute(sa.delete(table).where(sa.exists().select_from(keys).where(same)))

    def as_key(self, name: str, column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        """Make a scratch table's column compare as the table's key column of that name does."""
        return column

    def as_exact_bytes(
        self, name: str, column: sa.ColumnElement[Any]
    ) -> sa.ColumnElement[Any] | None:
        """Return a form of the column that compares byte for byte. None if it does so anyway."""
        return None

    def pipe(self, source: sa.Connection, query: sa.Select[Any]) -> Pipe | None:
        """Prepare to pass a query's rows on without reading them, if the two servers allow it."""
        return None

    def takes_arrow(self, field: Field, array: Any) -> bool:
        """Whether `insert` may be given this Arrow array in place of the column's values."""
        return False

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, constants: Constants
    ) -> None:
        """Insert a batch, whose values have been made to fit the fields."""
        names, rows = with_constants(fields, list(map(self.for_driver, fields, columns)), constants)
        markers = ", ".join([self.marker] * len(names))
        statement = f"INSERT INTO {self.table_with_columns(into, names)} VALUES ({markers})"
        self.connection.exec_driver_sql(statement, list(rows))

    def for_driver(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        """Return a column's values in the form that the driver sends without loss."""
        return values

    def refused_row(self, error: BaseException) -> int | None:
        """Return the place of the row that the last `insert` failed on, if the error tells it."""
        return None


def with_constants(
    fields: Sequence[Field], columns: Columns, constants: Constants
) -> tuple[list[str], Iterable[tuple[Any, ...]]]:
    """Turn a batch into rows that end in the constants. Returns the column names and the rows."""
    row_count = len(columns[0])
    added_columns: list[Sequence[int]] = []
    for name, value in constants.items():
        if name == PLACE:
            added_columns.append(range(value, value + row_count))
        else:
            added_columns.append([value] * row_count)
    names = [field.name for field in fields] + list(constants)
    return names, zip(*columns, *added_columns, strict=True)


def map_non_null(change: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    """Apply `change` to every value but NULL, which stays as it is."""
    return [None if value is None else change(value) for value in values]
