"""Oracle's columns, from its manual. Times pass the driver as text, and numbers come back so."""

from __future__ import annotations

import math
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import TypeEngine

from etlmanage.servers.portable import time_text
from etlmanage.servers.portable.columns import Change, TableColumns, Transfer, unchanged
from etlmanage.servers.portable.reads import SINGLE_FLOAT, Description, PortableReader
from etlmanage.servers.reflected import type_of
from etlmanage.values.exact import ExactTime
from etlmanage.values.types import DOUBLE, SINGLE, UNKNOWN, ColumnType, Family

_SCALES = sa.text(
    "SELECT column_name, data_scale FROM all_tab_columns WHERE table_name = :name"
    " AND owner = COALESCE(:owner, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA'))"
)
"""Reflection leaves out the digits of a second."""
_SIGNIFICANT = 39
"""A NUMBER holds 39 or 40, depending on where its point is."""
_FLOATING = -127
"""The driver's scale for a number that has none."""
_CLOCK = "YYYY-MM-DD HH24:MI:SS"
_FRACTION = f"{_CLOCK}.FF9"
_OFFSET = f"{_FRACTION} TZH:TZM"

_INSTANT = ColumnType(family=Family.INSTANT, scale=9)
_BY_CODE = {
    "DB_TYPE_NUMBER": ColumnType(family=Family.DECIMAL),
    "DB_TYPE_BINARY_FLOAT": SINGLE_FLOAT,
    "DB_TYPE_TIMESTAMP": ColumnType(family=Family.TIMESTAMP, scale=9),
    "DB_TYPE_TIMESTAMP_TZ": _INSTANT,
    "DB_TYPE_TIMESTAMP_LTZ": _INSTANT,
}


class OracleColumns(TableColumns):
    def reflect(self) -> list[Any]:
        dialect: Any = self.connection.dialect
        names = {"name": self.table.name, "owner": self.table.schema}
        given = {key: name and dialect.denormalize_name(name) for key, name in names.items()}
        found = self.connection.execute(_SCALES, given)
        scales = {dialect.normalize_name(name): scale for name, scale in found}
        return [{**column, "scale": scales.get(column["name"])} for column in super().reflect()]

    def type_of(self, column: Any) -> ColumnType:
        kind = column["type"]
        name, scale = kind.__visit_name__, column["scale"]
        if name in ("BINARY_FLOAT", "BINARY_DOUBLE"):
            bits = SINGLE if name == "BINARY_FLOAT" else DOUBLE
            return type_of(kind, precision=bits, has_nan=True, has_infinity=True)
        if isinstance(kind, (sa.Integer, sa.Numeric, sa.Float)):
            return _number(kind)
        if name == "DATE":
            return type_of(kind, family=Family.TIMESTAMP, scale=0)
        if name in ("TIMESTAMP", "INTERVAL"):
            zoned = {"family": Family.INSTANT} if getattr(kind, "local_timezone", False) else {}
            return type_of(kind, scale=None if scale is None else int(scale), **zoned)
        if name == "RAW":
            return type_of(kind, length=kind.length, takes_empty=False)
        return type_of(kind, takes_empty=False)

    def transfer(self, kind: ColumnType, native: TypeEngine[Any]) -> Transfer:
        if kind.family is Family.FLOAT:  # without its type, the driver would send a NUMBER
            return Transfer(typed_as=native)
        if kind.family is Family.INTEGER:
            return Transfer(typed_as=sa.Integer())
        return _by_text(kind) or super().transfer(kind, native)


class OracleReader(PortableReader):
    def describe(self) -> None:
        with self.tried("SELECT * FROM ({}) WHERE 1 = 0") as (empty, _, _):
            self.learn(empty)
        self._transfers = [_by_text(kind) or Transfer() for kind in self.types]
        # Under new names, by which SQLAlchemy no longer knows what to fetch as a float.
        selected = ", ".join(map(self._selected, range(len(self.names))))
        wrap = "SELECT " + selected.replace("{", "{{").replace("}", "}}") + " FROM ({})"
        self._result, _, _ = self.until_closed.enter_context(self.tried(wrap))

    def type_in_result(self, column: Description) -> ColumnType:
        return _BY_CODE.get(getattr(column[1], "name", ""), UNKNOWN)

    def from_driver(self, place: int) -> Change | None:
        from_text = self._transfers[place].from_driver
        if from_text is _as_number and (self.descriptions[place][5] or 0) > 0:
            return Decimal
        return super().from_driver(place) if from_text is unchanged else from_text

    def as_driver_gives(self, place: int) -> Change | None:
        family, column = self.types[place].family, self.descriptions[place]
        if family is Family.INSTANT:
            return _without_zone
        declared = getattr(self.query.selected_columns.get(self.names[place]), "type", None)
        is_float = isinstance(declared, sa.Float) or (column[4] and column[5] == _FLOATING)
        return float if family is Family.DECIMAL and is_float else None

    def _selected(self, place: int) -> str:
        column: Any = sa.column(sa.quoted_name(self.descriptions[place][0], True))
        fetched = self._transfers[place].to_result(column)
        return f"{fetched.compile(dialect=self.connection.dialect)} AS etl_{place}"


def _number(kind: Any) -> ColumnType:
    """Oracle's INTEGER and FLOAT are kinds of NUMBER, which is decimal."""
    if isinstance(kind, sa.Float):
        bits = 63 if isinstance(kind, sa.REAL) else getattr(kind, "binary_precision", None) or 126
        digits = math.ceil(bits * math.log10(2))
        return type_of(kind, family=Family.DECIMAL, precision=None, significant=digits)
    scale, precision = getattr(kind, "scale", 0), getattr(kind, "precision", None) or 38
    if scale is None:
        return type_of(kind, significant=_SIGNIFICANT)
    if scale == 0:
        return type_of(kind, low=1 - 10**precision, high=10**precision - 1)
    return type_of(kind, precision=precision)


def _by_text(kind: ColumnType) -> Transfer | None:
    """The driver drops an offset both ways, and SQLAlchemy would make a NUMBER a float."""
    if kind.family is Family.DECIMAL:
        point = "NLS_NUMERIC_CHARACTERS=''.,''"
        return Transfer(to_result=partial(_call, "TO_CHAR", ["TM9", point]), from_driver=_as_number)
    if kind.family is Family.INSTANT:
        from_parameter: Change = partial(_call, "TO_TIMESTAMP_TZ", [_OFFSET])
        to_result: Change = partial(_call, "TO_CHAR", [f"S{_OFFSET}"])
    elif kind.family is not Family.TIMESTAMP:
        return None
    elif kind.sql == "DATE":
        from_parameter, to_result = _date_of_text, partial(_call, "TO_CHAR", [f"S{_CLOCK}"])
    else:
        from_parameter = partial(_call, "TO_TIMESTAMP", [_FRACTION])
        to_result = partial(_call, "TO_CHAR", [f"S{_FRACTION}"])
    return Transfer(
        to_driver=partial(time_text.of_moment, digits=9),
        from_parameter=from_parameter,
        to_result=to_result,
        from_driver=time_text.as_moment,
    )


def _call(function: str, texts: list[str], value: Any) -> Any:
    return getattr(sa.func, function)(value, *(sa.literal_column(f"'{text}'") for text in texts))


def _date_of_text(parameter: Any) -> Any:
    """No index on a DATE would serve a comparison with a TIMESTAMP."""
    return sa.cast(_call("TO_TIMESTAMP", [_FRACTION], parameter), sa.DATE)


def _as_number(text: str) -> int | Decimal:
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else number


def _without_zone(instant: datetime | str) -> datetime | str:
    """As its clock shows it. To `write()` it is still that instant."""
    if isinstance(instant, str):
        return instant
    nanosecond = getattr(instant, "nanosecond", 0)
    return ExactTime.of(instant.replace(tzinfo=None), nanosecond, instant.utcoffset())
