"""The condition `start <= column < end` for times, which SQLite needs spelled in its own way."""

from __future__ import annotations

from datetime import date, datetime, timedelta, timezone
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Date, DateTime, String, and_, case, func, literal, type_coerce
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class TimeBound(NamedTuple):
    instant: datetime
    wall: datetime
    """Naive, in the zone that a column without one is written in."""
    value: date
    """What the column compares with: aware, naive or a date."""


class _Either(FunctionElement[bool]):
    """Its first argument or, on SQLite, its second."""

    inherit_cache = True


def _spell(place: int) -> Any:
    def spell(element: _Either, compiler: SQLCompiler, **options: Any) -> str:
        return f"({compiler.process(list(element.clauses)[place], **options)})"

    return spell


compiles(_Either)(_spell(0))
compiles(_Either, "sqlite")(_spell(1))


def time_between(
    column: ColumnElement[Any], start: TimeBound, end: TimeBound
) -> ColumnElement[bool]:
    plain = and_(column >= _typed(start.value), column < _typed(end.value))
    return _Either(plain, _as_text(type_coerce(column, String), start, end))


def _typed(value: date) -> ColumnElement[Any]:
    # Not the column's type: as declared in the script, that may cast the zone away.
    aware = isinstance(value, datetime) and value.tzinfo is not None
    return literal(value, DateTime(timezone=aware) if isinstance(value, datetime) else Date())


def _as_text(text: ColumnElement[str], start: TimeBound, end: TimeBound) -> ColumnElement[bool]:
    """Right for each ISO spelling: with T or a space, a fraction or none, an offset or none."""
    wall = func.replace(text, "T", " ")
    utc = func.strftime("%Y-%m-%d %H:%M:%f", text)
    low, high = (bound.instant.astimezone(timezone.utc) for bound in (start, end))
    has_zone = func.substr(text, 12).op("GLOB", is_comparison=True)("*[Z+-]*")
    exact = case(
        (has_zone, and_(utc >= _shortest(low), utc < _shortest(high))),
        else_=and_(wall >= _wall_text(start), wall < _wall_text(end)),
    )
    # Whole days around it, for an index to narrow by.
    first, last = low - timedelta(days=2), high + timedelta(days=2)
    return and_(text >= first.date().isoformat(), text < last.date().isoformat(), exact)


def _wall_text(bound: TimeBound) -> str:
    return _shortest(bound.wall) if isinstance(bound.value, datetime) else bound.value.isoformat()


def _shortest(moment: datetime) -> str:
    """Without trailing zeros, so that no spelling of the same time sorts before it."""
    text = moment.replace(tzinfo=None).isoformat(" ")
    return (
        text.rstrip("0")
        if moment.microsecond
        else text.removesuffix(" 00:00:00").removesuffix(":00")
    )
