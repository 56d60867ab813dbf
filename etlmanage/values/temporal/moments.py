"""Dates and times of any year, to the nanosecond, and their ISO text."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import NamedTuple

from etlmanage.values.exact import MICROSECOND, ExactTime

EPOCH = datetime(1970, 1, 1)
DAY = 86_400 * 10**6
"""In microseconds."""
_CYCLE = 146_097 * DAY
"""The calendar repeats itself after these 400 years."""

CLOCK = r"(\d\d):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?(Z|UTC|[+-]\d\d(?::?\d\d){0,2})?"
_MOMENT = re.compile(rf"(\d{{4,7}})-(\d\d)-(\d\d)(?:[ T]{CLOCK})?( BC)?", re.ASCII | re.IGNORECASE)


def since_epoch(year: int, month: int = 1, day: int = 1) -> int:
    """The microseconds from 1970 to that day. The year 0 is 1 BC.

    Raises ValueError for a day that does not exist.
    """
    cycles, rest = divmod(year - 2000, 400)
    return (datetime(2000 + rest, month, day) - EPOCH) // MICROSECOND + cycles * _CYCLE


FIRST = since_epoch(1)
LAST = since_epoch(10_000) - 1
"""The range of Python's own dates and times, in microseconds since 1970."""


class Moment(NamedTuple):
    """A date and time of any year. It is a tuple, since one is made for each value."""

    microseconds: int
    """Since 1970, as its own clock shows it."""
    nanosecond: int = 0
    offset: timedelta | None = None

    @classmethod
    def of(cls, value: date) -> Moment:
        if not isinstance(value, datetime):
            return cls((value - EPOCH.date()).days * DAY)
        wall = datetime.combine(value.date(), value.time()) - EPOCH
        return cls(wall // MICROSECOND, getattr(value, "nanosecond", 0), value.utcoffset())

    @classmethod
    def parse(cls, text: str) -> Moment | None:
        """Parse ISO text. None for other text. Raises ValueError for a time that does not exist."""
        match = _MOMENT.fullmatch(text.strip())
        if not match:
            return None
        year, month, day, *clock, era = match.groups()
        midnight = since_epoch(1 - int(year) if era else int(year), int(month), int(day))
        of_day = parse_clock(*clock)
        return of_day._replace(microseconds=midnight + of_day.microseconds)

    @property
    def in_utc(self) -> int:
        return self.microseconds - (self.offset or timedelta(0)) // MICROSECOND

    def at_offset_zero(self) -> Moment:
        """The same instant in UTC, so that it has one text whatever offset it was given with."""
        return self if self.offset is None else Moment(self.in_utc, self.nanosecond, timedelta(0))

    def placed_in(self, zone: tzinfo) -> Moment:
        """Give it the offset that its clock time has in that zone.

        A repeated or skipped hour has the smaller of its two offsets, as in PostgreSQL.
        """
        wall, _ = _within_python_years(self.microseconds)
        offsets = (wall.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1))
        return self._replace(offset=min(offset or timedelta(0) for offset in offsets))

    def shown_in(self, zone: tzinfo) -> Moment:
        """This instant as the clocks in that zone show it, without an offset."""
        instant, _ = _within_python_years(self.in_utc)
        offset = instant.replace(tzinfo=timezone.utc).astimezone(zone).utcoffset()
        return Moment(self.in_utc + (offset or timedelta(0)) // MICROSECOND, self.nanosecond)

    def as_date(self) -> date | str:
        """Its date or, beyond Python's years, the text of that."""
        if FIRST <= self.microseconds <= LAST:
            return (EPOCH + self.microseconds * MICROSECOND).date()
        return self.text(with_time=False)

    def as_datetime(self) -> datetime | str:
        """Its datetime or, beyond Python's years, its text."""
        if not (FIRST <= self.microseconds <= LAST and FIRST <= self.in_utc <= LAST):
            return self.text()
        value = EPOCH + self.microseconds * MICROSECOND
        if self.offset is not None:
            value = value.replace(tzinfo=timezone(self.offset))
        return ExactTime.of(value, self.nanosecond) if self.nanosecond else value

    def text(self, *, with_time: bool = True) -> str:
        """Spell it as PostgreSQL does."""
        wall, years_left_out = _within_python_years(self.microseconds)
        year = wall.year + years_left_out
        year_of_era = year if year > 0 else 1 - year
        text = f"{year_of_era:04}-{wall:%m-%d}"
        if with_time:
            text += f" {clock_text(self.microseconds % DAY, self.nanosecond)}"
            text += offset_text(self.offset)
        return text if year > 0 else f"{text} BC"


def parse_clock(*parts: str | None) -> Moment:
    """Read the groups of CLOCK as a moment of 1 January 1970. Raises ValueError."""
    *clock, fraction, zone = parts
    hours, minutes, seconds = (int(part or 0) for part in clock)
    digits = (fraction or "").rstrip("0").ljust(9, "0")
    microseconds = ((hours * 60 + minutes) * 60 + seconds) * 10**6 + int(digits[:6])
    if minutes > 59 or seconds > 59 or microseconds > DAY:
        raise ValueError("there is no such time")
    if len(digits) > 9:
        raise ValueError("it is finer than a nanosecond")
    return Moment(microseconds, int(digits[6:]), _parse_offset(zone) if zone else None)


def time_of_day(microseconds: int, offset: timedelta | None = None) -> time | str:
    """The time so long after midnight. The end of the day, which Python lacks, is text."""
    if microseconds == DAY:
        return f"24:00:00{offset_text(offset)}"
    zone = None if offset is None else timezone(offset)
    return (EPOCH + microseconds * MICROSECOND).time().replace(tzinfo=zone)


def since_midnight(value: time) -> int:
    return (datetime.combine(EPOCH, value, tzinfo=None) - EPOCH) // MICROSECOND


def clock_text(microseconds: int, nanosecond: int = 0) -> str:
    """Spell a length of time as hh:mm:ss, with as many hours as it takes and no needless digits."""
    seconds, fraction = divmod(microseconds, 10**6)
    digits = f".{fraction:06}{nanosecond:03}".rstrip("0").rstrip(".")
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{digits}"


def offset_text(offset: timedelta | None) -> str:
    """Spell an offset as +hh, with minutes and seconds only where it has them."""
    if offset is None:
        return ""
    sign = "-" if offset < timedelta(0) else "+"
    return sign + clock_text(abs(offset) // MICROSECOND).removesuffix(":00").removesuffix(":00")


def _parse_offset(text: str) -> timedelta:
    digits = re.sub(r"\D", "", text).ljust(6, "0")
    size = timedelta(hours=int(digits[:2]), minutes=int(digits[2:4]), seconds=int(digits[4:]))
    if size.days:
        raise ValueError("there is no such offset")
    return -size if text.startswith("-") else size


def _within_python_years(microseconds: int) -> tuple[datetime, int]:
    """The same day and time in a year well within Python's, and how many years that leaves out."""
    cycles = 0
    if microseconds < FIRST + DAY:
        cycles = (microseconds - FIRST - DAY) // _CYCLE
    elif microseconds > LAST - DAY:
        cycles = (microseconds - LAST + DAY) // _CYCLE + 1
    return EPOCH + (microseconds - cycles * _CYCLE) * MICROSECOND, 400 * cycles
