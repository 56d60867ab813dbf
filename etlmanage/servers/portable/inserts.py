"""Rows into a table by SQLAlchemy's own INSERT, which knows each driver's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import sqlalchemy as sa
from dateutil.parser import isoparse

from etlmanage.feeds import Columns
from etlmanage.servers.base import Server
from etlmanage.servers.inserts import (
    BadValue,
    Constants,
    Field,
    Holds,
    Inserter,
    time_of_day,
    with_constants,
)

Row = Sequence[Any]
_UNTYPED = (sa.JSON, sa.Enum, sa.Uuid)
"""Their values are text by now, which SQLAlchemy would convert again."""
_DIGITS = Context(prec=100, rounding=ROUND_HALF_UP)


class Receiver(sa.TableClause):
    """Stands in for a scratch table: `take` gets the names and the rows that are sent to it."""

    inherit_cache = True

    def __init__(self, name: str, take: Callable[[list[str], list[Row]], None]) -> None:
        super().__init__(name)
        self.take = take


class PortableInserter(Inserter):
    def __init__(
        self,
        connection: sa.Connection,
        table: sa.TableClause,
        server: Server,
        *,
        is_typed: bool = True,
    ) -> None:
        self.server = server
        self._described = sa.inspect(connection).get_columns(table.name, table.schema)
        super().__init__(connection, table)
        columns = (_column(one, is_typed) for one in self._described)
        self.rows = sa.Table(
            table.name, sa.MetaData(), *columns, schema=table.schema, implicit_returning=False
        )

    def describe(self) -> Iterable[Field]:
        for one in self._described:
            kind, holds = one["type"], Holds.OTHER
            # Oracle's NUMBER is both an Integer and a Numeric.
            if isinstance(kind, sa.Integer) and getattr(kind, "scale", 0) == 0:
                holds = Holds.INTEGERS
            elif isinstance(kind, (sa.JSON, sa.ARRAY)):
                holds = Holds.JSON if isinstance(kind, sa.JSON) else Holds.COLLECTIONS
            yield Field(name=one["name"], holds=holds, type=kind, is_computed="computed" in one)

    def name(self, column: str) -> str:
        """As reflected: where a server folds names to upper case, quotes would make it another."""
        return self.fields[column].name if column in self.fields else column

    def convert(self, field: Field, values: Sequence[Any]) -> Sequence[Any]:
        values, kind = super().convert(field, values), field.type
        _check(field, values)
        if isinstance(kind, sa.DateTime):  # SQLite keeps times as text
            values = [_moment(one) if isinstance(one, str) else one for one in values]
        if isinstance(kind, sa.Time):
            values = [time_of_day(one) if isinstance(one, timedelta) else one for one in values]
        if isinstance(kind, (sa.DateTime, sa.Time)) and not _has_zone(kind):
            return [
                v.replace(tzinfo=None) if isinstance(v, (datetime, time)) else v for v in values
            ]
        if isinstance(kind, sa.Numeric) and not isinstance(kind, sa.Float):
            return [_decimal(one, kind.scale) for one in values]
        return values

    def adapt(self, field: Field, value: Any) -> Any:
        value = super().adapt(field, value)
        if isinstance(field.type, sa.String) and not isinstance(value, (str, bytes, date, int)):
            raise TypeError(f"it cannot hold a {type(value).__name__}")  # a driver may take str()
        return value

    def insert(
        self, into: sa.TableClause, fields: Sequence[Field], columns: Columns, more: Constants
    ) -> None:
        names, rows = with_constants(fields, columns, more)
        (into.take if isinstance(into, Receiver) else self.add)(names, list(rows))

    def add(self, names: Sequence[str], rows: Sequence[Row]) -> None:
        given = [dict(zip(names, row, strict=True)) for row in rows]
        if given:
            self.db.execute(sa.insert(self.rows), given)


def _column(described: Any, is_typed: bool) -> sa.Column[Any]:
    kind = described["type"]
    if described.get("identity"):  # so that SQLAlchemy lets SQL Server take a value for it
        return sa.Column(described["name"], kind, sa.Identity(), primary_key=True)
    return sa.Column(
        described["name"], kind if is_typed and not isinstance(kind, _UNTYPED) else None
    )


def _check(field: Field, values: Sequence[Any]) -> None:
    """A server may not name the column, or may cut the text short."""
    # A TEXT's length is no limit: SQL Server's catalog gives that of the pointer to it.
    is_limited = isinstance(field.type, sa.String) and not isinstance(field.type, sa.Text)
    length = getattr(field.type, "length", None) if is_limited else None
    for value in values:
        if not isinstance(value, str):
            continue
        if field.holds is Holds.INTEGERS and not value.strip().lstrip("+-").isdigit():
            raise BadValue(field, "it holds whole numbers, and was given other text")
        if length and len(value.rstrip(" ")) > length:
            raise BadValue(field, f"it holds {length} characters, and was given {len(value)}")


def _moment(text: str) -> datetime | str:
    """Other text than ISO's is left to the server."""
    try:
        return isoparse(text)
    except ValueError:
        return text


def _has_zone(kind: sa.DateTime | sa.Time) -> bool:
    return kind.timezone or getattr(kind, "local_timezone", False)


def _decimal(value: Any, scale: int | None) -> Any:
    """Rounded as SQL does. Firebird's driver would cut the float 0.29 to 0.28."""
    if isinstance(value, float):
        value = Decimal(repr(value))
    if isinstance(value, Decimal) and value.is_finite() and scale is not None:
        return value.quantize(Decimal(1).scaleb(-scale), context=_DIGITS)
    return value
