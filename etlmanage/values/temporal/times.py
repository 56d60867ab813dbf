"""Values for columns of dates, times and intervals. Each function may raise Unfit.

What Python has no value for is given as text, in PostgreSQL's form. A script's text that is not
ISO's is left to the server, as in a plain insert.
"""

from __future__ import annotations

import re
from datetime import date, time, timedelta
from typing import Any

from etlmanage.values.exact import MICROSECOND, Span, interval
from etlmanage.values.rules import Leeway, Unfit
from etlmanage.values.temporal import intervals, moments, zones
from etlmanage.values.temporal.moments import DAY, Moment
from etlmanage.values.types import ColumnType, Family

_INFINITY = re.compile(r"\s*[+-]?infinity\s*", re.IGNORECASE)
_ZERO_DATE = re.compile(r"0000-00-00([ T][0:.]+)?")
_CLOCK = re.compile(moments.CLOCK, re.ASCII | re.IGNORECASE)
_ZONE = re.compile(r"\d:\d\d[:.\d]*\s*([ap]m\s*)?([+-]\d|(?![ap]m\b)[a-z])", re.IGNORECASE)
_CUT_OFF = {Family.DATE: re.compile(r"\d:\d\d"), Family.TIMESTAMP: _ZONE, Family.TIME: _ZONE}
"""What a server would drop from other text than ISO's, without a word."""


def as_moment(value: Any, to: ColumnType, leeway: Leeway) -> date | str | None:
    """For a date, a timestamp or an instant."""
    if isinstance(value, str):
        if _ZERO_DATE.fullmatch(value):
            return None
        if _INFINITY.fullmatch(value):
            return _infinity(value, to)
        try:
            moment = Moment.parse(value)
        except ValueError as error:
            raise Unfit(f"is no date ({error})") from None
        if moment is None:
            return _left_to_server(value, to, leeway)
    elif isinstance(value, date):
        moment = Moment.of(value)
    else:
        raise Unfit("is no date")
    if to.family is Family.INSTANT and moment.offset is None:
        moment = moment.placed_in(leeway.zone())
    elif to.family is not Family.INSTANT and moment.offset is not None:
        moment = moment.shown_in(leeway.zone())
    low = moments.FIRST if to.low is None else to.low
    high = moments.LAST if to.high is None else to.high
    if not low <= moment.in_utc <= high:
        first, last = (Moment(limit).text(with_time=False) for limit in (low, high))
        raise Unfit(f"is outside the column's range of {first} to {last}")
    if to.least_unit == "minute" and moment.microseconds // 10**6 % 60:
        raise Unfit("has seconds, which the column would lose")
    if moment.offset and not moments.FIRST <= moment.microseconds <= moments.LAST:
        moment = moment.at_offset_zero()  # Python may have that year
    if to.family is not Family.DATE:
        return _to_scale(moment, to, leeway).as_datetime()
    if moment.microseconds % DAY or moment.nanosecond:
        raise Unfit("has a time of day, which a date would lose")
    return moment.as_date()


def as_time(value: Any, to: ColumnType, leeway: Leeway) -> time | str:
    """For a time of day, with or without a zone."""
    if (clock := _clock(value)) is None:
        return _left_to_server(value, to, leeway)
    if not 0 <= clock.microseconds <= (DAY - 1 if to.high is None else to.high):
        raise Unfit("is no time of day")
    if to.family is Family.TIME_WITH_ZONE and clock.offset is None:
        clock = clock._replace(offset=zones.fixed_offset(leeway.zone()))
    elif to.family is Family.TIME and clock.offset is not None:
        shown = clock.in_utc + zones.fixed_offset(leeway.zone()) // MICROSECOND
        if not 0 <= shown < DAY:
            raise Unfit(f"is on another day in {leeway.zone()}")
        clock = Moment(shown, clock.nanosecond)
    clock = _to_scale(clock, to, leeway)
    if clock.nanosecond:
        return moments.clock_text(clock.microseconds, clock.nanosecond)
    return moments.time_of_day(clock.microseconds, clock.offset)


def as_interval(value: Any, to: ColumnType, leeway: Leeway) -> timedelta | str:
    span: Span | None = None
    if isinstance(value, timedelta):
        span = Span.of(value)
    elif isinstance(value, time) and value.tzinfo is None:
        span = Span(0, 0, moments.since_midnight(value))
    elif isinstance(value, str):
        if _INFINITY.fullmatch(value):
            return _infinity(value, to)
        span = intervals.parse(value.strip())
    if span is None:
        return _left_to_server(value, to, leeway)
    if not to.has_months:
        span = Span(0, 0, _length(span))
    low, high, length = to.low, to.high, span.microseconds
    if (low is not None and length < low) or (high is not None and length > high):
        raise Unfit("is outside the column's range")
    if _is_finer(span, to.least_unit):
        raise Unfit(f"has parts of a {to.least_unit}, which the column would cut off")
    _to_scale(Moment(length), to, leeway)
    return interval(*span)


def _clock(value: Any) -> Moment | None:
    if isinstance(value, time):
        return Moment(moments.since_midnight(value), 0, value.utcoffset())
    if isinstance(value, timedelta):
        return Moment(_length(Span.of(value)))
    if not isinstance(value, str):
        raise Unfit("is no time of day")
    if span := intervals.parse(value.strip()):
        return Moment(_length(span))
    try:
        if found := _CLOCK.fullmatch(value.strip()):
            return moments.parse_clock(*found.groups())
        if Moment.parse(value):  # a server would keep only its time
            raise Unfit("has a date, which a time of day would lose")
    except ValueError as error:
        raise Unfit(f"is no time of day ({error})") from None
    return None


def _is_finer(span: Span, unit: str) -> bool:
    below = {
        "year": (span.months % 12, span.days, span.microseconds),
        "month": (span.days, span.microseconds),
        "day": (span.microseconds,),
        "hour": (span.microseconds % (3600 * 10**6),),
        "minute": (span.microseconds % (60 * 10**6),),
    }
    return any(below.get(unit, ()))


def _length(span: Span) -> int:
    if span.months:
        raise Unfit("has months, which have no fixed length")
    return span.days * DAY + span.microseconds


def _to_scale(moment: Moment, to: ColumnType, leeway: Leeway) -> Moment:
    """Where microseconds are rounded, the server does that as in a plain insert."""
    scale = 6 if to.scale is None else to.scale
    if to.ticks and not _is_tick(moment, to.ticks, scale):
        leeway.require_rounding(f"1/{to.ticks} of a second")
    if (moment.microseconds * 1000 + moment.nanosecond) % 10 ** (9 - scale) == 0:
        return moment
    leeway.require_rounding(f"{scale} places of a second" if scale else "the second")
    if scale > 6:
        return moment
    rounds_up = scale == 6 and moment.nanosecond >= 500
    return Moment(moment.microseconds + (1 if rounds_up else 0), 0, moment.offset)


def _is_tick(moment: Moment, ticks: int, scale: int) -> bool:
    """Whether the nearest step is shown as this time."""
    fraction = moment.microseconds % 10**6 / 10**6
    return round(round(fraction * ticks) / ticks, scale) == fraction


def _infinity(text: str, to: ColumnType) -> str:
    if not to.has_infinity:
        raise Unfit("is no finite time, and the column holds no other")
    return text.strip().lower().removeprefix("+")


def _left_to_server(value: Any, to: ColumnType, leeway: Leeway) -> str:
    """A server reads such text by its session's settings, which a copy must not depend on."""
    if not isinstance(value, str):
        raise Unfit("is no time or duration")
    is_cut = to.family in _CUT_OFF and _CUT_OFF[to.family].search(value)
    if leeway.is_copy or not to.reads_text or is_cut:
        raise Unfit("is no date or time in ISO's form")
    return value
