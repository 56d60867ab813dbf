"""Conditions for a script's own query, on a server and a column type that may not be known yet."""

from __future__ import annotations

from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Date, DateTime, Dialect, and_, literal
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import UserDefinedType

from etlmanage.servers import server_named

_WIDEST_OFFSET = timedelta(hours=16)


class TimeBound(NamedTuple):
    instant: datetime
    wall: datetime
    """Naive, in the zone that a column without one is written in."""
    value: date
    """What the column compares with: aware, naive or a date."""


class _Untyped(UserDefinedType[str]):
    """Text that is sent without a cast, so that the server reads it as the column's type."""

    cache_ok = True

    def literal_processor(self, dialect: Dialect) -> Callable[[Any], str]:
        return "'{}'".format


class _Between(FunctionElement[bool]):
    """The column, then each of `_FORMS` of the start and of the end."""

    inherit_cache = True


def time_between(
    column: ColumnElement[Any], start: TimeBound, end: TimeBound
) -> ColumnElement[bool]:
    """`start <= column < end`, in a way that an index on the column serves."""
    bounds = (_bind(form(bound)) for form in _FORMS.values() for bound in (start, end))
    return _Between(column, *bounds)


def number_between(column: ColumnElement[Any], start: int, end: int) -> ColumnElement[bool]:
    return and_(column >= literal(start, BigInteger), column < literal(end, BigInteger))


def range_text(dialect: Dialect, template: str, column: str, start: Any, end: Any) -> str:
    """As `time_between` by that template, or `number_between`, with the bounds written out."""
    if isinstance(start, int):
        return f"({column}) >= {start:d} AND ({column}) < {end:d}"

    def spelled(value: date | str) -> str:
        if isinstance(value, str):
            return f"'{value}'"
        return str(_bind(value).compile(dialect=dialect, compile_kwargs={"literal_binds": True}))

    parts = {
        f"{form}_{side}": spelled(_FORMS[form](bound))
        for form in _FORMS
        for side, bound in (("start", start), ("end", end))
        if f"{{{form}_{side}}}" in template
    }
    return template.format(column=f"({column})", **parts)


def days_around(start: datetime, end: datetime) -> tuple[str, str]:
    """The range of ISO text that holds these instants, whatever their offsets."""
    first, last = (one.astimezone(timezone.utc) for one in (start, end))
    return _earliest_day(first), _day_after_latest(last)


def _earliest_day(utc: datetime) -> str:
    return (utc - _WIDEST_OFFSET).date().isoformat()


def _day_after_latest(utc: datetime) -> str:
    return (utc + _WIDEST_OFFSET + timedelta(1)).date().isoformat()


def _bind(value: date | str) -> ColumnElement[Any]:
    if isinstance(value, datetime):
        return literal(value, DateTime(timezone=value.tzinfo is not None))
    return literal(value, Date() if isinstance(value, date) else _Untyped())


def _for_any_type(bound: TimeBound) -> str:
    """Text that means `instant` to a column with a zone and `wall` to one that ignores it."""
    utc = _utc(bound)
    if bound.wall.microsecond != utc.microsecond:  # in a repeated hour; offsets have no fraction
        utc = utc.replace(microsecond=0)
    return bound.wall.replace(tzinfo=timezone(bound.wall - utc)).isoformat(" ")


def _utc(bound: TimeBound) -> datetime:
    return bound.instant.astimezone(timezone.utc).replace(tzinfo=None)


def _shortest(moment: datetime) -> str:
    """Without trailing zeros, so that no spelling of the same time sorts before it."""
    text = moment.isoformat(" ")
    return text.rstrip("0") if moment.microsecond else text.removesuffix(":00").removesuffix(":00")


_FORMS: dict[str, Callable[[TimeBound], date | str]] = {
    "value": lambda bound: bound.value,
    "any": _for_any_type,
    "zoneless": lambda bound: bound.wall if isinstance(bound.value, datetime) else bound.value,
    "day": lambda bound: bound.wall.date().isoformat(),
    "wall": lambda bound: _shortest(bound.wall),
    "utc": lambda bound: _shortest(_utc(bound)),
    "earliest": lambda bound: _earliest_day(_utc(bound)),
    "latest": lambda bound: _day_after_latest(_utc(bound)),
}


_PARTS = ["column", *(f"{form}_{side}" for form in _FORMS for side in ("start", "end"))]


@compiles(_Between)
def _spell_between(element: _Between, compiler: SQLCompiler, **options: Any) -> str:
    template = server_named(compiler.dialect.name).time_between().replace("{column}", "({column})")
    parts = {
        name: compiler.process(clause, **options)
        for name, clause in zip(_PARTS, element.clauses, strict=True)
        if f"{{{name}}}" in template
    }
    return f"({template.format(**parts)})"
