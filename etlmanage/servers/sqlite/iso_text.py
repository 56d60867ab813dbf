"""Times that SQLite keeps as text: which spellings `where()` can read, and where others sort."""

from __future__ import annotations

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, and_, func, or_

from etlmanage.servers.base import range_template
from etlmanage.servers.probe import resolution_of

_ISO = re.compile(
    r"(?P<year>(?!0000)\d{4})-(?P<month>0[1-9]|1[0-2])-(?P<day>\d\d)"
    r"(?P<hour>[ T](?:[01]\d|2[0-3]|24(?!:(?!00)))"
    r"(?P<minute>:[0-5]\d(?P<second>:(?:[0-5]\d|60)(?P<fraction>[.,]\d+)?)?)?"
    r" ?(?P<zone>Z|UTC|[+-](?:0\d|1[0-5])(:?[0-5]\d)?)?)?",
    re.IGNORECASE | re.ASCII,
)

# Patterns for GLOB.
ANY_DATE = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]*"
PLAIN_SPELLINGS = ("?????????? ??:??:??.[0-9][0-9][0-9][0-9][0-9][0-9]", "?????????? ??:??:??")
"""How SQLAlchemy and SQLite write a time. Such rows compare as they are, which is much faster."""


def parse(value: object) -> re.Match[str] | None:
    """Split a value into the parts of `_ISO`. None unless it is a time or a date that exists."""
    parts = _ISO.fullmatch(value) if isinstance(value, str) else None
    if parts is None:
        return None
    days = _days_in_month(int(parts["year"]), int(parts["month"]))
    return parts if 1 <= int(parts["day"]) <= days else None


def resolution(parts: re.Match[str]) -> timedelta:
    """Return the step between times that are spelled like this one."""
    if not parts["minute"]:
        return timedelta(hours=1)
    if not parts["second"]:
        return timedelta(minutes=1)
    digits = len(parts["fraction"]) - len(".") if parts["fraction"] else 0
    return resolution_of(min(digits, 3))  # SQLite's clock counts milliseconds


def is_unusual(column: ColumnElement[Any]) -> ColumnElement[bool]:
    """Return a condition that is false for the common spellings of a proper time or date.

    Only the few other rows then need to be parsed.
    """
    up_to_second = func.replace(func.substr(column, 1, 19), "T", " ")
    after_second = func.substr(column, 20)
    after_fraction = func.ltrim(func.substr(column, 21), "0123456789")
    # Adding no days turns a day that does not exist into another.
    is_real_second = func.datetime(up_to_second, "+0 days").is_(up_to_second)
    has_fraction = after_second.op("GLOB")(".[0-9]*")
    ends_as_usual = or_(
        _is_usual_zone(after_second), and_(has_fraction, _is_usual_zone(after_fraction))
    )
    is_real_date = func.date(column, "+0 days").is_(column)
    return ~or_(and_(is_real_second, ends_as_usual), is_real_date)


def _is_usual_zone(text: ColumnElement[Any]) -> ColumnElement[bool]:
    return or_(text == "", text == "Z", text.op("GLOB")("[+-]0[0-9]:[0-5][0-9]"))


def gaps(year: int) -> Iterator[tuple[str, str]]:
    """Yield the ranges of text that sort between two days, where 2024-1-5 and 2024-02-30 are."""
    for month in range(1, 13):
        prefix = f"{year:04}-{month:02}-"
        last_tens, last_ones = divmod(_days_in_month(year, month), 10)
        for tens in range(last_tens):  # such as between the 9th and the 10th
            yield f"{prefix}{tens}{_character_after(9)}", f"{prefix}{tens + 1}0"
        next_month = f"{year:04}-{month + 1:02}" if month < 12 else f"{year + 1:04}-01"
        yield f"{prefix}{last_tens}{_character_after(last_ones)}", f"{next_month}-01"


def _character_after(digit: int) -> str:
    """Return the character that sorts right after a digit. After 9 that is ":"."""
    return chr(ord(str(digit)) + 1)


def _days_in_month(year: int, month: int) -> int:
    return monthrange(year, month)[1]


@cache
def template_for_any_spelling() -> str:
    """Return the template for a range of times, which reads each row by its own spelling.

    SQLite's functions would not do: they know only some spellings, and round.
    """
    # The parts of a value such as "2024-05-06T07:08:09,5 +02:00".
    day = "substr({column}, 1, 10) || ' '"
    zone = "ltrim(substr({column}, 12), '0123456789:., ')"
    written_clock = f"substr({{column}}, 12, length({{column}}) - 11 - length({zone}))"
    clock = f"replace(rtrim({written_clock}), ',', '.')"

    # Only the minute is moved to UTC, so that the seconds keep all their digits.
    offset_minutes = f"substr({zone}, 2, 2) * 60 + substr(replace({zone}, ':', ''), 4, 2)"
    to_utc = f"(({offset_minutes}) * CASE WHEN {zone} GLOB '-*' THEN 1 ELSE -1 END) || ' minutes'"
    utc_minute = f"strftime('%Y-%m-%d %H:%M', {day} || substr({clock} || ':00', 1, 5), {to_utc})"

    is_plain = " OR ".join(f"{{column}} GLOB '{pattern}'" for pattern in PLAIN_SPELLINGS)
    # "+" takes the column's affinity away, which would try each bound as a number.
    plain_in_range = range_template("+{column}", form="wall")
    date_in_range = range_template("{column}", form="day")
    naive_in_range = range_template(f"{day} || {clock}", form="wall")
    aware_in_range = range_template(f"{utc_minute} || substr({clock}, 6)", form="utc")
    return (
        "{column} >= {earliest_start} AND {column} < {latest_end} AND CASE"
        f" WHEN {is_plain} THEN {plain_in_range}"
        f" WHEN length({{column}}) <= 10 THEN {date_in_range}"
        f" WHEN {zone} = '' THEN {naive_in_range}"
        f" ELSE {aware_in_range} END"
    )
