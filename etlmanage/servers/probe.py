"""The questions that are put to a source, with the answers of a server that cannot tell much."""

from __future__ import annotations

from dataclasses import dataclass, field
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
    AWARE = "a time with a zone"
    NAIVE = "a time without a zone"
    DATE = "a date"
    INTEGER = "a whole number"
    FRACTIONAL = "a number with a fraction"
    EMPTY = "empty, and of no declared type"
    OTHER = "neither a time nor a whole number"


@dataclass(frozen=True)
class ColumnFacts:
    shape: Shape
    resolution: timedelta = timedelta(seconds=1)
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
    """Work that ends under its token may live on under one of a higher stage."""


def fraction(digits: int) -> timedelta:
    return timedelta(microseconds=10 ** (6 - min(digits, 6)))


def table_columns(expression: ColumnElement[Any]) -> list[ColumnClause[Any]]:
    found = (one for one in iterate(expression) if isinstance(one, ColumnClause))
    return [one for one in found if isinstance(one.table, TableClause)]


class Probe:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def clock(self) -> datetime | None:
        return None

    def facts(self, column: ColumnElement[Any], *, numbers: bool) -> ColumnFacts:
        """`numbers` says what the script expects, for a server on which a column has no type."""
        sample = self.value(select(func.max(column)))
        if isinstance(sample, int):
            return ColumnFacts(Shape.INTEGER)
        if isinstance(sample, datetime):
            shape = Shape.AWARE if sample.tzinfo else Shape.NAIVE
        elif isinstance(sample, date):
            shape = Shape.DATE
        elif isinstance(sample, (Decimal, float)):
            whole = isinstance(sample, Decimal) and sample == sample.to_integral_value()
            shape = Shape.INTEGER if whole else Shape.FRACTIONAL
        else:
            return ColumnFacts(Shape.EMPTY if sample is None else Shape.OTHER)
        return ColumnFacts(shape, stray=self.not_finite(column))

    def stray_between(
        self, column: ColumnElement[Any], start: datetime, end: datetime
    ) -> str | None:
        """As `ColumnFacts.stray`, of a kind that only a look at each row of a range finds."""
        return None

    def invisible_columns(self, table: TableClause) -> list[str]:
        """Those that `SELECT *` leaves out, unless they are computed."""
        return []

    def primary_key(self, table: TableClause) -> list[str]:
        found = inspect(self.connection).get_pk_constraint(table.name, table.schema)
        return found["constrained_columns"]

    def next_id(self, column: ColumnClause[Any]) -> int | None:
        """What the column's sequence would give next, if this user can read one."""
        return None

    def is_standby(self) -> bool:
        return False

    def check(self, column: ColumnElement[Any], *, ids: bool) -> None:
        """Raise CannotTell if rows can arrive in a way that `open_work` does not show."""
        raise CannotTell(
            f"etlmanage cannot see open transactions on {self.connection.dialect.name}"
        )

    def open_work(self, *, ids: bool) -> list[OpenWork]:
        """All that has been open since before `check`. With `ids`, what may hold an id."""
        raise NotImplementedError

    def value(self, query: Select[Any]) -> Any:
        """From a snapshot of its own, which does not stay open."""
        try:
            return self.connection.scalar(query)
        finally:
            self.connection.rollback()

    def rows(self, sql: str, parameters: Any = None) -> list[Any]:
        try:
            return list(self.connection.exec_driver_sql(sql, parameters))
        finally:
            self.connection.rollback()

    def extremes(self, column: ColumnElement[Any]) -> list[Any]:
        """The lowest and the highest value as text, since Python's types cannot hold them all."""
        ends = (cast(end(column), String(60)) for end in (func.min, func.max))
        try:
            return list(self.connection.execute(select(*ends)).one())
        finally:
            self.connection.rollback()

    def not_finite(self, column: ColumnElement[Any]) -> str | None:
        ends = filter(None, self.extremes(column))
        return next((f"'{one}'" for one in ends if one.lstrip("-").lower() in _NOT_FINITE), None)

    def type_code(self, column: ColumnElement[Any]) -> Any:
        """The server's number for the type. Drivers differ in all else that they describe."""
        result = self.connection.execute(select(column).limit(0))
        found = result.cursor.description[0][1]
        result.close()
        self.connection.rollback()
        return found
