"""Getting rows into one table fast, with the values that a plain insert would store."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from typing import Any, ClassVar
from uuid import UUID

import sqlalchemy as sa

from etlmanage.feeds import Batch, Columns
from etlmanage.frozen import frozen


class Holds(Enum):
    INTEGERS = auto()
    JSON = auto()
    COLLECTIONS = auto()  # an array, a struct or a map
    OTHER = auto()


@frozen
class Field:
    """A column of the table."""

    name: str
    holds: Holds = Holds.OTHER
    type: Any = None
    """As the server's module describes it."""
    is_computed: bool = False
    is_fixed: bool = False
    """Whether an INSERT may give it a value, and no UPDATE."""


class BadValue(Exception):
    def __init__(self, field: Field, why: object) -> None:
        super().__init__(f"column {field.name}: {why}")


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

    native: ClassVar[frozenset[type]] = frozenset(
        {int, float, str, bytes, bool, Decimal, datetime, date, time, timedelta}
    )
    """What the driver takes as it is."""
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
        for one in sa.inspect(self.db).get_columns(self.table.name, self.table.schema):
            kinds = {sa.Integer: Holds.INTEGERS, sa.JSON: Holds.JSON}
            holds = next((kinds[k] for k in kinds if isinstance(one["type"], k)), Holds.OTHER)
            computed = "computed" in one
            yield Field(name=one["name"], holds=holds, type=one["type"], is_computed=computed)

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

    def insert_batch(
        self, into: sa.TableClause, fields: Mapping[int, Field], batch: Batch, more: Constants
    ) -> None:
        """`fields` are by their place among the batch's columns."""
        columns = []
        for place, field in fields.items():
            values = batch.columns[place]
            is_text = batch.is_as_stored and field.holds is Holds.JSON and kinds_in(values) <= {str}
            columns.append(values if is_text else self.convert(field, values))
        self.insert(into, list(fields.values()), columns, more)

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        names, rows = with_constants(fields, columns, more)
        markers = ", ".join([self.marker] * len(names))
        statement = f"INSERT INTO {self.spelled(into, names)} VALUES ({markers})"
        self.db.exec_driver_sql(statement, list(rows))

    def convert(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        if field.holds is not Holds.JSON and not self.foreign(field, kinds_in(values)):
            return values
        try:
            return [self._converted(field, value) for value in map(plain, values)]
        except (TypeError, ValueError, ArithmeticError) as error:
            raise BadValue(field, error) from None

    def foreign(self, field: Field, kinds: set[type]) -> set[type]:
        return kinds - ({int, str} if field.holds is Holds.INTEGERS else self.native)

    def adapt(self, field: Field, value: Any) -> Any:
        """For a value that is not native."""
        is_text = isinstance(value, UUID) or type(value).__module__ == "ipaddress"
        return str(value) if is_text else value

    def _listed(self, field: Field, value: Any) -> Any:
        if isinstance(value := plain(value), (list, tuple)):
            return [self._listed(field, one) for one in value]
        return value if value is None or type(value) in self.native else self.adapt(field, value)

    def _converted(self, field: Field, value: Any) -> Any:
        if value is None:
            return None
        if field.holds is Holds.JSON:
            return value if _is_json_text(value) else _json(value)
        if field.holds is Holds.INTEGERS and isinstance(value, (bool, float, Decimal)):
            if not math.isfinite(value) or value != int(value):
                raise ValueError(f"{value} is not a whole number")
            return int(value)
        if isinstance(value, (dict, list, tuple)):
            return self._listed(field, value) if field.holds is Holds.COLLECTIONS else _json(value)
        return value if type(value) in self.native else self.adapt(field, value)


def with_constants(
    fields: Sequence[Field], columns: Columns, more: Constants
) -> tuple[list[str], Iterable[tuple[Any, ...]]]:
    size = len(columns[0])
    added = [range(n, n + size) if name == PLACE else [n] * size for name, n in more.items()]
    return [*(one.name for one in fields), *more], zip(*columns, *added, strict=True)


def kinds_in(values: Iterable[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def suspect(fields: Iterable[Field], columns: Columns) -> Field | None:
    """The first with a value that a driver may have refused without saying where."""

    def is_odd(value: Any) -> bool:
        if isinstance(value, str):
            return "\0" in value or value.encode(errors="ignore").decode() != value
        if isinstance(value, (float, Decimal)):
            return not math.isfinite(value)
        if isinstance(value, (list, tuple)):
            return any(map(is_odd, value))
        if isinstance(value, int):
            return not -(2**63) <= value < 2**63
        return not isinstance(value, (bytes, date, time, UUID, type(None)))

    pairs = zip(fields, columns, strict=True)
    return next((field for field, values in pairs if any(map(is_odd, values))), None)


def time_of_day(span: timedelta) -> time | timedelta:
    """MariaDB's drivers give a TIME as a duration."""
    return (datetime.min + span).time() if timedelta(0) <= span < timedelta(1) else span


def plain(value: Any) -> Any:
    """Python's own form of a value of NumPy's or pandas', or of a subclass."""
    library = type(value).__module__.partition(".")[0]
    if library == "numpy":
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(value.dtype.kind)
        return (value.astype(unit) if unit else value).tolist()
    if library == "pandas":
        if type(value).__name__ in ("NAType", "NaTType"):
            return None
        if isinstance(value, (datetime, timedelta)):
            stamp: Any = value
            return stamp.to_pydatetime() if isinstance(value, date) else stamp.to_pytimedelta()
    if isinstance(value, Enum):
        return value.value
    return bytes(value) if isinstance(value, (memoryview, bytearray)) else value


def _json(value: Any) -> str:
    def simple(part: Any) -> Any:
        if isinstance(part, (UUID, Decimal, date, time)):  # in an array of the source's
            return str(part)
        if (found := plain(part)) is part:
            raise TypeError(f"JSON cannot hold a {type(part).__name__}")
        return found

    return json.dumps(value, default=simple)


def _is_json_text(value: Any) -> bool:
    """SQLite, MariaDB and CSV files hand a document over as text."""
    try:
        return isinstance(value, str) and isinstance(json.loads(value), (dict, list))
    except ValueError:
        return False
