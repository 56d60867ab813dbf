"""The questions that are put to a source, with the answers of a server that cannot tell much."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from sqlalchemy import ColumnClause, ColumnElement, Connection, Select, TableClause, func, select
from sqlalchemy.sql.visitors import iterate


class CannotTell(Exception):
    """The source cannot show whether a row may still be committed. The text says why."""


class Shape(Enum):
    AWARE = "a time with a zone"
    NAIVE = "a time without a zone"
    DATE = "a date"
    INTEGER = "a whole number"
    EMPTY = "empty, and of no declared type"
    OTHER = "neither a time nor a whole number"


@dataclass(frozen=True)
class ColumnFacts:
    shape: Shape
    resolution: timedelta = timedelta(seconds=1)
    shown_at: dict[datetime, timedelta] = field(default_factory=dict)
    """If the server keeps instants and shows them without a zone: its offset in each season."""


@dataclass(frozen=True, kw_only=True)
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

    def facts(self, column: ColumnElement[Any]) -> ColumnFacts:
        sample = self.value(select(func.max(column)))
        if isinstance(sample, datetime):
            return ColumnFacts(Shape.AWARE if sample.tzinfo else Shape.NAIVE)
        if isinstance(sample, date):
            return ColumnFacts(Shape.DATE)
        whole = isinstance(sample, (int, Decimal)) and sample % 1 == 0
        return ColumnFacts(
            Shape.EMPTY if sample is None else Shape.INTEGER if whole else Shape.OTHER
        )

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

    def description(self, column: ColumnElement[Any]) -> Any:
        """The driver's description of the column as a query returns it."""
        result = self.connection.execute(select(column).limit(0))
        found = result.cursor.description[0]
        result.close()
        self.connection.rollback()
        return found
