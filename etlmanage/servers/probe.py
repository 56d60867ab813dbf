"""The questions that are put to a source, with the answers of a server that cannot tell much."""

from __future__ import annotations

from dataclasses import field
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from sqlalchemy import (
    ColumnClause,
    ColumnElement,
    Connection,
    Select,
    String,
    TableClause,
    cast,
    func,
    inspect,
    select,
)
from sqlalchemy.sql.visitors import iterate

from etlmanage.model.frozen import frozen

_NOT_FINITE = ("infinity", "inf", "nan")


class CannotTell(Exception):
    """The source cannot show whether a row may still be committed. The text says why."""


class Shape(Enum):
    """What a tracked column holds. The values are for messages."""

    AWARE = "a time with a zone"
    NAIVE = "a time without a zone"
    DATE = "a date"
    INTEGER = "a whole number"
    FRACTIONAL = "a number with a fraction"
    EMPTY = "empty, and of no declared type"
    OTHER = "neither a time nor a whole number"


@frozen
class ColumnFacts:
    """What a probe has found out about a tracked column."""

    shape: Shape
    resolution: timedelta = timedelta(seconds=1)
    """The smallest step between two of its times."""
    shown_at: dict[datetime, timedelta] = field(default_factory=dict)
    """If the server keeps instants and shows them without a zone: its offset in each season."""
    stray: str | None = None
    """A value other than NULL that no window can hold, as SQL spells it."""
    reuses_ids: bool = False
    """Whether the server gives the id of a deleted row to a new one."""


@frozen
class OpenWork:
    """A transaction or statement that may yet commit a row."""

    token: str
    """Names it for as long as it is open, also to a later run."""
    description: str
    began: datetime | None = None
    stage: int = 0
    """Work whose token is gone may live on under a token of a higher stage.

    For example, a statement lives on in its transaction, and that in a prepared one.
    """


def resolution_of(digits: int) -> timedelta:
    """Return the step between times that have so many digits after the second's point."""
    return timedelta(microseconds=10 ** (6 - min(digits, 6)))


def table_columns(expression: ColumnElement[Any]) -> list[ColumnClause[Any]]:
    """List the columns of tables that occur in an expression."""
    return [
        element
        for element in iterate(expression)
        if isinstance(element, ColumnClause) and isinstance(element.table, TableClause)
    ]


class Probe:
    """Asks a source about its columns, its clock and its open transactions."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def clock(self) -> datetime | None:
        """Read the server's clock. None if it is not known how."""
        return None

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        """Find out what the column holds.

        `numbers` says what the script expects, for a server on which a column has no type.
        """
        highest = self.value(select(func.max(column)))
        may_be_infinite = isinstance(highest, (date, Decimal, float))
        stray = self.not_finite(column) if may_be_infinite else None
        return ColumnFacts(shape=_shape_of(highest), stray=stray)

    def stray_between(
        self, column: ColumnElement[Any], start: datetime, end: datetime
    ) -> str | None:
        """Find a value in the range that no window can hold, and spell it as SQL.

        This is for such values as `facts` misses, because only a test of each row finds them.
        """
        return None

    def invisible_columns(self, table: TableClause) -> list[str]:
        """List the columns that `SELECT *` leaves out, except computed ones."""
        return []

    def primary_key(self, table: TableClause) -> list[str]:
        constraint = inspect(self.connection).get_pk_constraint(table.name, table.schema)
        return constraint["constrained_columns"]

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        """Return what the column's sequence would give next, if this user can read one."""
        return None

    def is_standby(self) -> bool:
        return False

    def check_horizon_is_visible(self, column: ColumnElement[Any], *, ids: bool) -> None:
        """Raise CannotTell if rows can arrive in a way that `open_work` does not show."""
        raise CannotTell(
            f"etlmanage cannot see open transactions on {self.connection.dialect.name}"
        )

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        """List all that has been open since before `check_horizon_is_visible`.

        With `ids`, only work that may hold an id need be listed.
        """
        raise NotImplementedError

    # Helpers for the answers. Each reads from a snapshot of its own, which does not stay open.

    def value(self, query: Select[Any]) -> Any:
        """Run a query and return its first value."""
        try:
            return self.connection.scalar(query)
        finally:
            self.connection.rollback()

    def rows(self, sql: str, parameters: Any = None) -> list[Any]:
        """Run SQL as the driver takes it, and return all its rows."""
        try:
            return list(self.connection.exec_driver_sql(sql, parameters))
        finally:
            self.connection.rollback()

    def extremes(self, column: ColumnElement[Any]) -> list[Any]:
        """Return the lowest and the highest value as text, since Python cannot hold them all."""
        lowest = cast(func.min(column), String(60))
        highest = cast(func.max(column), String(60))
        try:
            return list(self.connection.execute(select(lowest, highest)).one())
        finally:
            self.connection.rollback()

    def not_finite(self, column: ColumnElement[Any]) -> str | None:
        """Find an infinity or a NaN in the column, and spell it as SQL."""
        for text in self.extremes(column):
            if text and text.lstrip("-").lower() in _NOT_FINITE:
                return f"'{text}'"
        return None

    def type_code(self, column: ColumnElement[Any]) -> Any:
        """Return the server's number for the column's type.

        Drivers differ in all else that they describe.
        """
        result = self.connection.execute(select(column).limit(0))
        code = result.cursor.description[0][1]
        result.close()
        self.connection.rollback()
        return code


def _shape_of(value: object) -> Shape:
    if value is None:
        return Shape.EMPTY
    if isinstance(value, datetime):
        return Shape.AWARE if value.tzinfo else Shape.NAIVE
    if isinstance(value, date):
        return Shape.DATE
    if isinstance(value, int):
        return Shape.INTEGER
    if isinstance(value, Decimal):
        return Shape.INTEGER if value == value.to_integral_value() else Shape.FRACTIONAL
    if isinstance(value, float):
        return Shape.FRACTIONAL
    return Shape.OTHER
