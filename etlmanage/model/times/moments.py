"""Times, zones and offsets, as people write them. Nothing here looks at the host's zone."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from numbers import Integral
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from etlmanage.errors import UsageError
from etlmanage.model.limits import MAX_INTEGER

Moment = datetime | date | str
UTC = timezone.utc


def parse_zone(zone: str | tzinfo | None) -> tzinfo:
    name = zone.strip() if isinstance(zone, str) else "UTC" if zone is None else zone_name(zone)
    if name.upper() in ("UTC", "Z", "ETC/UTC"):
        return UTC
    if name.lower() == "localtime":  # a file among the zones, which is the host's own
        raise UsageError('The host\'s zone may change. Use a name such as "Europe/Berlin".')
    try:
        if re.fullmatch(r"[+-]\d\d:?\d\d", name):
            return datetime.strptime(name, "%z").tzinfo or UTC
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        if spelled := next((n for n in available_timezones() if n.lower() == name.lower()), None):
            return ZoneInfo(spelled)
    raise UsageError(
        f'No time zone is called {name!r}. Use a name such as "Europe/Berlin" or "UTC".'
    )


def zone_name(zone: tzinfo) -> str:
    """Text that `parse_zone` turns back into the same zone."""
    if isinstance(zone, timezone):
        return "UTC" if zone == UTC else time(tzinfo=zone).isoformat()[8:]
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    raise UsageError(f'timezone is {zone!r}. Give its name instead, such as "Europe/Berlin".')


def parse_moment(value: Moment, zone: tzinfo, what: str) -> datetime:
    """An instant in UTC. A value without a zone is read in `zone`, and refused if ambiguous."""
    found: object = _parse_text(value.strip(), what) if isinstance(value, str) else value
    if not isinstance(found, date) or found != found:  # pandas' NaT is a datetime
        raise UsageError(
            f"{what} is {value!r}. Give a datetime, a date, or text such as 2024-01-31."
        )
    if not 1 < found.year < 9999:
        raise UsageError(f"{what} is {value}. Give a time between the years 2 and 9998.")
    if not isinstance(found, datetime):
        return datetime.combine(found, time(), zone).astimezone(UTC)  # when that day begins
    moment = datetime.combine(found.date(), found.timetz())
    if moment.tzinfo:
        return moment.astimezone(UTC)
    first, second = (moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if first.utcoffset() != second.utcoffset():
        how = "comes twice" if first.timestamp() < second.timestamp() else "does not exist"
        raise UsageError(
            f"{what} is ambiguous: {moment} {how} in {zone}, because the clocks change. "
            f"Add the offset: {first.isoformat()} or {second.isoformat()}."
        )
    return first.astimezone(UTC)


def parse_offset(value: object, what: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d+(_\d+)*\s*", value) and len(value) < 40:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or abs(int(value)) > MAX_INTEGER:
        raise UsageError(f"{what} is {value!r}. Give a whole number that fits into 64 bits.")
    return int(value)


def _parse_text(text: str, what: str) -> date | None:
    from dateutil import parser

    def zone(name: str | None, seconds: int | None) -> tzinfo | None:
        # Abbreviations name several zones each, and "UTC+3" is read with either sign.
        if (name and name.upper() not in ("UTC", "GMT", "Z")) or re.search(
            r"(?i)(UTC|GMT)[+-]", text
        ):
            raise UsageError(
                f"{what} is {text!r}, whose zone is ambiguous. Write an offset: +01:00."
            )
        return None if seconds is None else timezone(timedelta(seconds=seconds))

    if not re.search(r"\d{4}", text) or len(text) > 100:
        if re.fullmatch(r"\d\d?[./-]\d\d?[./-]\d\d", text):
            raise UsageError(f"{what} is {text!r}, which is ambiguous. Write it as year-month-day.")
        return None
    if re.match(r"\d{4}\D?(1[3-9]|[2-9]\d)|[\d-]{10}[+-]", text):
        return None  # dateutil would swap day and month, or take a date's offset for its time
    # What the text leaves open, or lets be read two ways, comes out differently.
    readings = [
        (datetime(2000, 1, 1), False),
        (datetime(2004, 3, 3, 1), not re.match(r"\d{4}", text)),
    ]
    try:
        one, other = (
            parser.parse(text.upper(), default=d, dayfirst=first, tzinfos=zone)
            for d, first in readings
        )
    except UsageError:
        raise
    except (ValueError, OverflowError):
        return None
    if one.date() != other.date():
        raise UsageError(
            f"{what} is {text!r}, which is ambiguous: it could be {one:%d %B %Y} or "
            f"{other:%d %B %Y}. Write it in full as year-month-day, such as {one:%Y-%m-%d}."
        )
    return one if one == other or one.tzinfo else one.date()
