"""Conditions for a script's own query, on a server and a column type that may not be known yet.

Each server has a template for a range of times (`Server.time_range_template`). A placeholder such
as `{wall_start}` in it stands for one side of the range, in one of the `_FORMS`.
"""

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
"""No time is written with an offset from UTC that is as large as this."""


class TimeBound(NamedTuple):
    """The start or end of a range of times. It is a tuple so that bounds sort by their instant."""

    instant: datetime
    wall: datetime
    """The same time without a zone, as a column that has none holds it."""
    value: date
    """What the column compares with: an aware time, a naive one or a date."""


class _Untyped(UserDefinedType[str]):
    """Text that is sent without a cast, so that the server reads it as the column's type."""

    cache_ok = True

    def literal_processor(self, dialect: Dialect) -> Callable[[Any], str]:
        return lambda text: f"'{text}'"


class _Between(FunctionElement[bool]):
    """A range of times. It has an argument for each of `_PLACEHOLDERS`, in that order."""

    inherit_cache = True


def time_between(
    column: ColumnElement[Any], start: TimeBound, end: TimeBound
) -> ColumnElement[bool]:
    """Return `start <= column < end`, in a way that an index on the column serves."""
    bounds = []
    for in_form in _FORMS.values():
        bounds.append(_parameter(in_form(start)))
        bounds.append(_parameter(in_form(end)))
    return _Between(column, *bounds)


def number_between(column: ColumnElement[Any], start: int, end: int) -> ColumnElement[bool]:
    return and_(column >= literal(start, BigInteger), column < literal(end, BigInteger))


def range_text(dialect: Dialect, template: str, column: str, start: Any, end: Any) -> str:
    """Spell `start <= column < end` as SQL without parameters.

    The bounds are two numbers, or two of `TimeBound`. Only times need the server's template.
    """
    if isinstance(start, int):
        return f"({column}) >= {start:d} AND ({column}) < {end:d}"
    literals = {}
    for form, in_form in _FORMS.items():
        for side, bound in (("start", start), ("end", end)):
            placeholder = f"{form}_{side}"
            if _has_placeholder(template, placeholder):
                literals[placeholder] = _literal_text(dialect, in_form(bound))
    return template.format(column=f"({column})", **literals)


def days_around(start: datetime, end: datetime) -> tuple[str, str]:
    """Return the range of ISO text that holds these instants, whatever their offsets."""
    first_day = _earliest_day(start.astimezone(timezone.utc))
    day_after_last = _day_after_latest(end.astimezone(timezone.utc))
    return first_day, day_after_last


def _earliest_day(utc: datetime) -> str:
    return (utc - _WIDEST_OFFSET).date().isoformat()


def _day_after_latest(utc: datetime) -> str:
    return (utc + _WIDEST_OFFSET + timedelta(days=1)).date().isoformat()


def _has_placeholder(template: str, name: str) -> bool:
    return "{" + name + "}" in template


def _parameter(value: date | str) -> ColumnElement[Any]:
    if isinstance(value, datetime):
        return literal(value, DateTime(timezone=value.tzinfo is not None))
    if isinstance(value, date):
        return literal(value, Date())
    return literal(value, _Untyped())


def _literal_text(dialect: Dialect, value: date | str) -> str:
    if isinstance(value, str):
        return f"'{value}'"
    return str(_parameter(value).compile(dialect=dialect, compile_kwargs={"literal_binds": True}))


def _for_any_type(bound: TimeBound) -> str:
    """Return text that means `instant` to a column with a zone, and `wall` to one without."""
    utc = _naive_utc(bound)
    if bound.wall.microsecond != utc.microsecond:  # in a repeated hour; offsets have no fraction
        utc = utc.replace(microsecond=0)
    offset = bound.wall - utc
    return bound.wall.replace(tzinfo=timezone(offset)).isoformat(" ")


def _zoneless(bound: TimeBound) -> date:
    """Return the time without its zone, or the date if the column holds dates."""
    return bound.wall if isinstance(bound.value, datetime) else bound.value


def _naive_utc(bound: TimeBound) -> datetime:
    return bound.instant.astimezone(timezone.utc).replace(tzinfo=None)


def _shortest_text(moment: datetime) -> str:
    """Spell a time without trailing zeros, so that no other spelling of it sorts before this."""
    text = moment.isoformat(" ")
    if moment.microsecond:
        return text.rstrip("0")
    return text.removesuffix(":00").removesuffix(":00")  # the seconds, and then the minutes


_FORMS: dict[str, Callable[[TimeBound], date | str]] = {
    "value": lambda bound: bound.value,
    "any": _for_any_type,
    "zoneless": _zoneless,
    # The rest are for times that are kept as text.
    "day": lambda bound: bound.wall.date().isoformat(),
    "wall": lambda bound: _shortest_text(bound.wall),
    "utc": lambda bound: _shortest_text(_naive_utc(bound)),
    "earliest": lambda bound: _earliest_day(_naive_utc(bound)),
    "latest": lambda bound: _day_after_latest(_naive_utc(bound)),
}
"""The forms in which a template can ask for a bound."""

_PLACEHOLDERS = ["column"] + [f"{form}_{side}" for form in _FORMS for side in ("start", "end")]


@compiles(_Between)
def _compile_between(element: _Between, compiler: SQLCompiler, **options: Any) -> str:
    server = server_named(compiler.dialect.name)
    template = server.time_range_template().replace("{column}", "({column})")
    arguments = {
        placeholder: compiler.process(clause, **options)
        for placeholder, clause in zip(_PLACEHOLDERS, element.clauses, strict=True)
        if _has_placeholder(template, placeholder)
    }
    return f"({template.format(**arguments)})"
