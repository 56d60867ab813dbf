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
    """Read a zone's name, in any case, or an offset such as "+01:00". None means UTC."""
    if zone is None:
        return UTC
    name = zone.strip() if isinstance(zone, str) else zone_name(zone)
    if name.upper() in ("UTC", "Z", "ETC/UTC"):
        return UTC
    if name.lower() == "localtime":  # a file among the zones, which is the host's own
        raise UsageError('The host\'s zone may change. Use a name such as "Europe/Berlin".')
    try:
        if re.fullmatch(r"[+-]\d\d:?\d\d", name):
            return datetime.strptime(name, "%z").tzinfo or UTC
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        for known_name in available_timezones():
            if known_name.lower() == name.lower():
                return ZoneInfo(known_name)
    raise UsageError(
        f'No time zone is called {name!r}. Use a name such as "Europe/Berlin" or "UTC".'
    )


def zone_name(zone: tzinfo) -> str:
    """Text that `parse_zone` turns back into the same zone."""
    if isinstance(zone, timezone):
        if zone == UTC:
            return "UTC"
        return time(tzinfo=zone).isoformat().removeprefix("00:00:00")
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's, or pytz's
    if name:
        return str(name)
    raise UsageError(f'timezone is {zone!r}. Give its name instead, such as "Europe/Berlin".')


def parse_moment(value: Moment, zone: tzinfo, what: str) -> datetime:
    """Read an instant, and give it in UTC. A value without a zone is read in `zone`."""
    parsed: object = _parse_text(value.strip(), what) if isinstance(value, str) else value
    if not isinstance(parsed, date) or parsed != parsed:  # pandas' NaT is a datetime
        raise UsageError(
            f"{what} is {value!r}. Give a datetime, a date, or text such as 2024-01-31."
        )
    if not 1 < parsed.year < 9999:
        raise UsageError(f"{what} is {value}. Give a time between the years 2 and 9998.")
    if not isinstance(parsed, datetime):
        return datetime.combine(parsed, time(), zone).astimezone(UTC)  # when that day begins
    moment = datetime.combine(parsed.date(), parsed.timetz())
    if moment.tzinfo:
        return moment.astimezone(UTC)
    return _local_to_utc(moment, zone, what)


def _local_to_utc(moment: datetime, zone: tzinfo, what: str) -> datetime:
    """Read a naive time in `zone`, and refuse one that a clock change repeats or leaves out."""
    first = moment.replace(tzinfo=zone, fold=0)
    second = moment.replace(tzinfo=zone, fold=1)
    if first.utcoffset() != second.utcoffset():
        how = "comes twice" if first.timestamp() < second.timestamp() else "does not exist"
        raise UsageError(
            f"{what} is ambiguous: {moment} {how} in {zone}, because the clocks change. "
            f"Add the offset: {first.isoformat()} or {second.isoformat()}."
        )
    return first.astimezone(UTC)


def parse_offset(value: object, what: str) -> int:
    """Read a bound of an offset window: a whole number, or text such as "1_000"."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d+(_\d+)*\s*", value) and len(value) < 40:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or abs(int(value)) > MAX_INTEGER:
        raise UsageError(f"{what} is {value!r}. Give a whole number that fits into 64 bits.")
    return int(value)


def _parse_text(text: str, what: str) -> date | None:
    """Read text as a datetime, or as a date if it has no time. None if it is neither."""
    from dateutil import parser

    has_full_year = re.search(r"\d{4}", text)
    if not has_full_year or len(text) > 100:
        if re.fullmatch(r"\d\d?[./-]\d\d?[./-]\d\d", text):  # 01/02/03
            raise UsageError(f"{what} is {text!r}, which is ambiguous. Write it as year-month-day.")
        return None
    # In 2024-13-01 dateutil would swap day and month, and in 2024-01-31+01:00 it would take the
    # offset for a time.
    if re.match(r"\d{4}\D?(1[3-9]|[2-9]\d)|[\d-]{10}[+-]", text):
        return None

    def fixed_zone(name: str | None, seconds: int | None) -> tzinfo | None:
        # Abbreviations name several zones each, and "UTC+3" is read with either sign.
        is_abbreviation = name and name.upper() not in ("UTC", "GMT", "Z")
        if is_abbreviation or re.search(r"(?i)(UTC|GMT)[+-]", text):
            raise UsageError(
                f"{what} is {text!r}, whose zone is ambiguous. Write an offset: +01:00."
            )
        return None if seconds is None else timezone(timedelta(seconds=seconds))

    def read(default: datetime, *, day_first: bool) -> datetime:
        return parser.parse(text.upper(), default=default, dayfirst=day_first, tzinfos=fixed_zone)

    # It is read twice. What the text leaves open, or lets be read two ways, comes out differently.
    begins_with_year = re.match(r"\d{4}", text)
    try:
        first = read(datetime(2000, 1, 1), day_first=False)
        second = read(datetime(2004, 3, 3, 1), day_first=not begins_with_year)
    except UsageError:
        raise
    except (ValueError, OverflowError):
        return None
    if first.date() != second.date():
        raise UsageError(
            f"{what} is {text!r}, which is ambiguous: it could be {first:%d %B %Y} or "
            f"{second:%d %B %Y}. Write it in full as year-month-day, such as {first:%Y-%m-%d}."
        )
    has_time = first == second or first.tzinfo
    return first if has_time else first.date()
