"""Values for columns of dates, times and intervals. Each function may raise Unfit.

What Python has no value for is given as text, in PostgreSQL's form. A script's text that is not
ISO's is left to the server, as in a plain insert.
"""

from __future__ import annotations

import re
from datetime import date, time, timedelta
from typing import Any

from etlmanage.model.wording import counted
from etlmanage.values.exact import MICROSECOND, IntervalParts, interval
from etlmanage.values.rules import ColumnRules, Unfit
from etlmanage.values.temporal import intervals, moments, zones
from etlmanage.values.temporal.moments import DAY, Moment
from etlmanage.values.types import ColumnType, Family

_INFINITY = re.compile(r"\s*[+-]?infinity\s*", re.IGNORECASE)
_ZERO_DATE = re.compile(r"0000-00-00([ T][0:.]+)?")
_CLOCK = re.compile(moments.CLOCK, re.ASCII | re.IGNORECASE)
_ZONE = re.compile(r"\d:\d\d[:.\d]*\s*([ap]m\s*)?([+-]\d|(?![ap]m\b)[a-z])", re.IGNORECASE)
_CUT_OFF = {Family.DATE: re.compile(r"\d:\d\d"), Family.TIMESTAMP: _ZONE, Family.TIME: _ZONE}
"""What a server would drop from other text than ISO's, without a word."""


def as_moment(value: Any, column: ColumnType, rules: ColumnRules) -> date | str | None:
    """Convert for a date, a timestamp or an instant. MariaDB's zero date becomes NULL."""
    if isinstance(value, str):
        if _ZERO_DATE.fullmatch(value):
            return None
        if _INFINITY.fullmatch(value):
            return _infinity(value, column)
        try:
            moment = Moment.parse(value)
        except ValueError as error:
            raise Unfit(f"is no date ({error})") from None
        if moment is None:
            return _left_to_server(value, column, rules)
    elif isinstance(value, date):
        moment = Moment.of(value)
    else:
        raise Unfit("is no date")
    return _fit_moment(moment, column, rules)


def _fit_moment(moment: Moment, column: ColumnType, rules: ColumnRules) -> date | str:
    """Give the moment the column's zone and precision, if it lies in the column's range."""
    if column.family is Family.INSTANT and moment.offset is None:
        moment = moment.placed_in(rules.zone())
    elif column.family is not Family.INSTANT and moment.offset is not None:
        moment = moment.shown_in(rules.zone())
    low = moments.FIRST if column.low is None else column.low
    high = moments.LAST if column.high is None else column.high
    if not low <= moment.in_utc <= high:
        first = Moment(low).text(with_time=False)
        last = Moment(high).text(with_time=False)
        raise Unfit(f"is outside the column's range of {first} to {last}")
    if column.least_unit == "minute" and moment.microseconds // 10**6 % 60:
        raise Unfit("has seconds, which the column would lose")
    if moment.offset and not moments.FIRST <= moment.microseconds <= moments.LAST:
        moment = moment.at_offset_zero()  # Python may have that year
    if column.family is not Family.DATE:
        return _to_scale(moment, column, rules).as_datetime()
    if moment.microseconds % DAY or moment.nanosecond:
        raise Unfit("has a time of day, which a date would lose")
    return moment.as_date()


def as_time(value: Any, column: ColumnType, rules: ColumnRules) -> time | str:
    """Convert for a time of day, with or without a zone."""
    clock = _as_clock(value)
    if clock is None:
        return _left_to_server(value, column, rules)
    latest = DAY - 1 if column.high is None else column.high
    if not 0 <= clock.microseconds <= latest:
        raise Unfit("is no time of day")
    if column.family is Family.TIME_WITH_ZONE and clock.offset is None:
        clock = clock._replace(offset=zones.fixed_offset(rules.zone()))
    elif column.family is Family.TIME and clock.offset is not None:
        shown = clock.in_utc + zones.fixed_offset(rules.zone()) // MICROSECOND
        if not 0 <= shown < DAY:
            raise Unfit(f"is on another day in {rules.zone()}")
        clock = Moment(shown, clock.nanosecond)
    clock = _to_scale(clock, column, rules)
    if clock.nanosecond:
        return moments.clock_text(clock.microseconds, clock.nanosecond)
    return moments.time_of_day(clock.microseconds, clock.offset)


def as_interval(value: Any, column: ColumnType, rules: ColumnRules) -> timedelta | str:
    span: IntervalParts | None = None
    if isinstance(value, timedelta):
        span = IntervalParts.of(value)
    elif isinstance(value, time) and value.tzinfo is None:
        span = IntervalParts(months=0, days=0, microseconds=moments.since_midnight(value))
    elif isinstance(value, str):
        if _INFINITY.fullmatch(value):
            return _infinity(value, column)
        span = intervals.parse(value.strip())
    if span is None:
        return _left_to_server(value, column, rules)
    if not column.has_months:
        span = IntervalParts(months=0, days=0, microseconds=_microseconds_of(span))
    is_too_low = column.low is not None and span.microseconds < column.low
    is_too_high = column.high is not None and span.microseconds > column.high
    if is_too_low or is_too_high:
        raise Unfit("is outside the column's range")
    if _is_finer(span, column.least_unit):
        raise Unfit(f"has parts of a {column.least_unit}, which the column would cut off")
    _to_scale(Moment(span.microseconds), column, rules)  # only to refuse: the server rounds
    return interval(*span)


def _as_clock(value: Any) -> Moment | None:
    """Read a value as a time since midnight. None for text in a form that is not known."""
    if isinstance(value, time):
        return Moment(moments.since_midnight(value), 0, value.utcoffset())
    if isinstance(value, timedelta):
        return Moment(_microseconds_of(IntervalParts.of(value)))
    if not isinstance(value, str):
        raise Unfit("is no time of day")
    if span := intervals.parse(value.strip()):
        return Moment(_microseconds_of(span))
    try:
        if match := _CLOCK.fullmatch(value.strip()):
            return moments.parse_clock(*match.groups())
        if Moment.parse(value):  # a server would keep only its time
            raise Unfit("has a date, which a time of day would lose")
    except ValueError as error:
        raise Unfit(f"is no time of day ({error})") from None
    return None


def _is_finer(span: IntervalParts, unit: str) -> bool:
    """Whether the span has a part that is smaller than the unit."""
    smaller_parts = {
        "year": (span.months % 12, span.days, span.microseconds),
        "month": (span.days, span.microseconds),
        "day": (span.microseconds,),
        "hour": (span.microseconds % (3600 * 10**6),),
        "minute": (span.microseconds % (60 * 10**6),),
    }
    return any(smaller_parts.get(unit, ()))


def _microseconds_of(span: IntervalParts) -> int:
    if span.months:
        raise Unfit("has months, which have no fixed length")
    return span.days * DAY + span.microseconds


def _to_scale(moment: Moment, column: ColumnType, rules: ColumnRules) -> Moment:
    """Check that the moment may be rounded to the column's scale, and round nanoseconds off.

    Where microseconds are rounded, the server does that as in a plain insert.
    """
    scale = 6 if column.scale is None else column.scale
    if column.ticks and not _is_tick(moment, column.ticks, scale):
        rules.check_rounding(f"1/{column.ticks} of a second")
    if (moment.microseconds * 1000 + moment.nanosecond) % 10 ** (9 - scale) == 0:
        return moment
    rules.check_rounding(f"{counted(scale, 'place')} of a second" if scale else "the second")
    if scale > 6:
        return moment
    microseconds = moment.microseconds
    if scale == 6 and moment.nanosecond >= 500:
        microseconds += 1
    return Moment(microseconds, 0, moment.offset)


def _is_tick(moment: Moment, ticks: int, scale: int) -> bool:
    """Whether a column with that many steps in a second gives this time back as it is."""
    fraction = moment.microseconds % 10**6 / 10**6
    return round(round(fraction * ticks) / ticks, scale) == fraction


def _infinity(text: str, column: ColumnType) -> str:
    if not column.has_infinity:
        raise Unfit("is no finite time, and the column holds no other")
    return text.strip().lower().removeprefix("+")


def _left_to_server(value: Any, column: ColumnType, rules: ColumnRules) -> str:
    """Pass on text in an unknown form, where it is safe to let the server read it.

    A server reads such text by its session's settings, which a copy must not depend on.
    """
    if not isinstance(value, str):
        raise Unfit("is no time or duration")
    would_be_cut = column.family in _CUT_OFF and _CUT_OFF[column.family].search(value)
    if rules.is_copy or not column.reads_text or would_be_cut:
        raise Unfit("is no date or time in ISO's form")
    return value
