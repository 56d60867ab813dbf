"""Times as Arrow, Polars and pandas count them: whole numbers of a unit, such as "ms"."""

from __future__ import annotations

from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from etlmanage.values.exact import ExactTime, interval
from etlmanage.values.temporal import moments
from etlmanage.values.temporal.moments import DAY, Moment

_NANOSECONDS_IN = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH_IN_UTC = moments.EPOCH.replace(tzinfo=timezone.utc)


def as_date(days: int) -> date | str:
    return Moment(days * DAY).as_date()


def as_datetime(ticks: int, unit: str, zone: tzinfo | None) -> datetime | str:
    """The time so many ticks after 1970. With a zone it is an instant."""
    microseconds, nanosecond = divmod(ticks * _NANOSECONDS_IN[unit], 1000)
    if nanosecond or not moments.FIRST <= microseconds <= moments.LAST:
        offset = timedelta(0) if zone else None
        value = Moment(microseconds, nanosecond, offset).as_datetime()
    else:
        epoch = _EPOCH_IN_UTC if zone else moments.EPOCH
        value = epoch + timedelta(0, 0, microseconds)  # keywords would be slower
    return in_zone(value, zone) if zone else value


def in_zone(instant: datetime | str, zone: tzinfo) -> datetime | str:
    """Give an instant the fixed offset that it has in that zone.

    With the zone itself, the two instants of a repeated hour would be equal.
    """
    if isinstance(instant, datetime):
        with suppress(OverflowError):
            shown = instant.astimezone(zone)
            fixed = timezone(shown.utcoffset() or timedelta(0))
            shown = datetime.combine(shown.date(), shown.time(), fixed)
            nanosecond = getattr(instant, "nanosecond", 0)
            return ExactTime.of(shown, nanosecond) if nanosecond else shown
    return instant


def as_time(ticks: int, unit: str) -> time | str:
    """The time so many ticks after midnight. With nanoseconds it is text."""
    microseconds, nanosecond = divmod(ticks * _NANOSECONDS_IN[unit], 1000)
    if nanosecond:
        return moments.clock_text(microseconds, nanosecond)
    return moments.time_of_day(microseconds)


def as_duration(ticks: int, unit: str) -> timedelta | str:
    nanoseconds = ticks * _NANOSECONDS_IN[unit]
    if nanoseconds % 1000:
        return _exact_clock(nanoseconds)
    days, microseconds = divmod(nanoseconds // 1000, DAY)
    return interval(0, days, microseconds)


def as_interval(months: int, days: int, nanoseconds: int) -> timedelta | str:
    if nanoseconds % 1000:
        return f"{months} months {days} days {_exact_clock(nanoseconds)}"
    return interval(months, days, nanoseconds // 1000)


def _exact_clock(nanoseconds: int) -> str:
    sign = "-" if nanoseconds < 0 else ""
    return sign + moments.clock_text(*divmod(abs(nanoseconds), 1000))
