"""Times as ISO text, for drivers that would drop an offset or some digits."""

from __future__ import annotations

from datetime import datetime, time, timedelta, timezone
from typing import Any

from etlmanage.values.temporal import moments
from etlmanage.values.temporal.moments import Moment

# The range that both Oracle and SQL Server take.
_LOWEST_OFFSET = timedelta(hours=-12)
_HIGHEST_OFFSET = timedelta(hours=14)


def of_moment(value: datetime | str, digits: int) -> str:
    """Spell a time with that many digits of a second. Other text than ISO's stays as it is."""
    moment = Moment.parse(value) if isinstance(value, str) else Moment.of(value)
    if moment is None:
        return str(value)
    if moment.offset and not _is_usual(moment.offset):
        moment = moment.at_offset_zero()
    wall = moments.EPOCH + timedelta(microseconds=moment.microseconds)
    fraction = f"{wall.microsecond:06}{moment.nanosecond:03}"[:digits]
    text = f"{wall.isoformat(' ', 'seconds')}.{fraction}"
    if moment.offset is None:
        return text
    offset = time(tzinfo=timezone(moment.offset)).isoformat()[-len("+00:00") :]
    return f"{text} {offset}"


def as_moment(text: str) -> datetime | str:
    """Parse a time. Its year may have a sign, as Oracle's: -0001 is 1 BC."""
    text = text.strip()
    if text.startswith("-"):
        text = f"{text[1:]} BC"
    moment = Moment.parse(text)
    return moment.as_datetime() if moment else text


def as_time(text: str) -> Any:
    """Parse a time of day. One that is finer than a microsecond stays text."""
    clock, _, fraction = text.partition(".")
    digits = fraction.rstrip("0")
    if len(digits) > 6:
        return f"{clock}.{digits}"
    return time.fromisoformat(f"{clock}.{digits:0<6}")


def _is_usual(offset: timedelta) -> bool:
    return _LOWEST_OFFSET <= offset <= _HIGHEST_OFFSET and not offset % timedelta(minutes=1)
