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
"""Finds the digits of a second, which reflection leaves out."""
_SIGNIFICANT = 39
"""A NUMBER holds 39 or 40 digits, depending on where its point is."""
_NO_SCALE = -127
"""The driver's scale for a number that has none."""

# Formats of a time's text. With an S in front, the year has a sign.
_TO_SECOND = "YYYY-MM-DD HH24:MI:SS"
_WITH_FRACTION = f"{_TO_SECOND}.FF9"
_WITH_OFFSET = f"{_WITH_FRACTION} TZH:TZM"

# Places in the driver's description of a column.
_NAME = 0
_TYPE_CODE = 1
_PRECISION = 4
_SCALE = 5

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
        owner = self.table.schema
        if owner:
            owner = dialect.denormalize_name(owner)
        parameters = {"name": dialect.denormalize_name(self.table.name), "owner": owner}
        rows = self.connection.execute(_SCALES, parameters)
        scales = {dialect.normalize_name(name): scale for name, scale in rows}
        return [{**column, "scale": scales.get(column["name"])} for column in super().reflect()]

    def type_of(self, column: Any) -> ColumnType:
        kind = column["type"]
        name = kind.__visit_name__
        if name in ("BINARY_FLOAT", "BINARY_DOUBLE"):
            bits = SINGLE if name == "BINARY_FLOAT" else DOUBLE
            return type_of(kind, precision=bits, has_nan=True, has_infinity=True)
        if isinstance(kind, (sa.Integer, sa.Numeric, sa.Float)):
            return _number_type(kind)
        if name == "DATE":
            return type_of(kind, family=Family.TIMESTAMP, scale=0)
        if name in ("TIMESTAMP", "INTERVAL"):
            scale = None if column["scale"] is None else int(column["scale"])
            if getattr(kind, "local_timezone", False):
                return type_of(kind, scale=scale, family=Family.INSTANT)
            return type_of(kind, scale=scale)
        if name == "RAW":
            return type_of(kind, length=kind.length, takes_empty=False)
        return type_of(kind, takes_empty=False)

    def transfer(self, kind: ColumnType, native: TypeEngine[Any]) -> Transfer:
        if kind.family is Family.FLOAT:  # without its type, the driver would send a NUMBER
            return Transfer(typed_as=native)
        if kind.family is Family.INTEGER:
            return Transfer(typed_as=sa.Integer())
        return _text_transfer(kind) or super().transfer(kind, native)


class OracleReader(PortableReader):
    def describe(self) -> None:
        with self.execute_wrapped("SELECT * FROM ({}) WHERE 1 = 0") as (empty, _, _):
            self.describe_result(empty)
        self._transfers = [_text_transfer(kind) or Transfer() for kind in self.types]
        # Under new names, by which SQLAlchemy no longer knows what to fetch as a float.
        selected = ", ".join(map(self._selected, range(len(self.names))))
        wrap = "SELECT " + selected.replace("{", "{{").replace("}", "}}") + " FROM ({})"
        self._result, _, _ = self.until_closed.enter_context(self.execute_wrapped(wrap))

    def type_in_result(self, column: Description) -> ColumnType:
        return _BY_CODE.get(getattr(column[_TYPE_CODE], "name", ""), UNKNOWN)

    def from_driver(self, place: int) -> Change | None:
        from_text = self._transfers[place].from_driver
        if from_text is _as_number and (self.descriptions[place][_SCALE] or 0) > 0:
            return Decimal
        return super().from_driver(place) if from_text is unchanged else from_text

    def as_driver_gives(self, place: int) -> Change | None:
        family = self.types[place].family
        if family is Family.INSTANT:
            return _without_zone
        declared = getattr(self.query.selected_columns.get(self.names[place]), "type", None)
        column = self.descriptions[place]
        is_float = isinstance(declared, sa.Float) or _is_oracle_float(column)
        return float if family is Family.DECIMAL and is_float else None

    def _selected(self, place: int) -> str:
        column: Any = sa.column(sa.quoted_name(self.descriptions[place][_NAME], quote=True))
        fetched = self._transfers[place].to_result(column)
        return f"{fetched.compile(dialect=self.connection.dialect)} AS etl_{place}"


def _is_oracle_float(column: Description) -> bool:
    """Whether it is a FLOAT, which has a precision and no scale."""
    return bool(column[_PRECISION]) and column[_SCALE] == _NO_SCALE


def _number_type(kind: Any) -> ColumnType:
    """Describe a NUMBER. Oracle's INTEGER and FLOAT are kinds of that, and so are decimal."""
    if isinstance(kind, sa.Float):
        bits = getattr(kind, "binary_precision", None) or 126
        if isinstance(kind, sa.REAL):
            bits = 63
        digits = math.ceil(bits * math.log10(2))
        return type_of(kind, family=Family.DECIMAL, precision=None, significant=digits)
    scale = getattr(kind, "scale", 0)
    precision = getattr(kind, "precision", None) or 38
    if scale is None:
        return type_of(kind, significant=_SIGNIFICANT)
    if scale == 0:
        return type_of(kind, low=1 - 10**precision, high=10**precision - 1)
    return type_of(kind, precision=precision)


def _text_transfer(kind: ColumnType) -> Transfer | None:
    """How a number or time passes the driver as text. None for any other column.

    The driver drops an offset both ways, and SQLAlchemy would make a NUMBER a float.
    """
    if kind.family is Family.DECIMAL:
        point = "NLS_NUMERIC_CHARACTERS=''.,''"
        return Transfer(to_result=partial(_call, "TO_CHAR", ["TM9", point]), from_driver=_as_number)
    if kind.family is Family.INSTANT:
        return _time_transfer(partial(_call, "TO_TIMESTAMP_TZ", [_WITH_OFFSET]), _WITH_OFFSET)
    if kind.family is not Family.TIMESTAMP:
        return None
    if kind.sql == "DATE":
        return _time_transfer(_date_of_text, _TO_SECOND)
    return _time_transfer(partial(_call, "TO_TIMESTAMP", [_WITH_FRACTION]), _WITH_FRACTION)


def _time_transfer(from_parameter: Change, result_format: str) -> Transfer:
    return Transfer(
        to_driver=partial(time_text.of_moment, digits=9),
        from_parameter=from_parameter,
        to_result=partial(_call, "TO_CHAR", [f"S{result_format}"]),
        from_driver=time_text.as_moment,
    )


def _call(function: str, texts: list[str], value: Any) -> Any:
    """SQL that calls a function with the value, and then with these texts as literals."""
    return getattr(sa.func, function)(value, *(sa.literal_column(f"'{text}'") for text in texts))


def _date_of_text(parameter: Any) -> Any:
    """SQL for a DATE. No index on one would serve a comparison with a TIMESTAMP."""
    return sa.cast(_call("TO_TIMESTAMP", [_WITH_FRACTION], parameter), sa.DATE)


def _as_number(text: str) -> int | Decimal:
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else number


def _without_zone(instant: datetime | str) -> datetime | str:
    """The instant as its clock shows it, with no zone. To `write()` it is still that instant."""
    if isinstance(instant, str):
        return instant
    nanosecond = getattr(instant, "nanosecond", 0)
    return ExactTime.of(instant.replace(tzinfo=None), nanosecond, instant.utcoffset())
