"""Times that SQLite keeps as text: which spellings `where()` can read, and where others sort."""

from __future__ import annotations

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, and_, func, or_

from etlmanage.servers.base import within
from etlmanage.servers.probe import fraction

_ISO = re.compile(
    r"(?P<year>(?!0000)\d{4})-(?P<month>0[1-9]|1[0-2])-(?P<day>\d\d)"
    r"(?P<hour>[ T](?:[01]\d|2[0-3]|24(?!:(?!00)))"
    r"(?P<minute>:[0-5]\d(?P<second>:(?:[0-5]\d|60)(?P<fraction>[.,]\d+)?)?)?"
    r" ?(?P<zone>Z|UTC|[+-](?:0\d|1[0-5])(:?[0-5]\d)?)?)?",
    re.IGNORECASE | re.ASCII,
)
ANY_DATE = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]*"
PLAIN = (f"?????????? ??:??:??.{'[0-9]' * 6}", "?????????? ??:??:??")
"""As SQLAlchemy and SQLite write a time. Such rows compare as they are, which is much faster."""


def spelling(value: object) -> re.Match[str] | None:
    """None unless the value is a time or a date that exists."""
    found = _ISO.fullmatch(value) if isinstance(value, str) else None
    exists = found and 0 < int(found["day"]) <= _days(int(found["year"]), int(found["month"]))
    return found if exists else None


def resolution(spelled: re.Match[str]) -> timedelta:
    if not spelled["second"]:
        return timedelta(minutes=1 if spelled["minute"] else 60)
    return fraction(min(len(spelled["fraction"] or ".") - 1, 3))  # its clock counts milliseconds


def is_unusual(column: ColumnElement[Any]) -> ColumnElement[bool]:
    """False for the common spellings of a proper time, so that few rows need a closer look."""
    second = func.replace(func.substr(column, 1, 19), "T", " ")
    rest = func.substr(column, 20)
    zone = func.ltrim(func.substr(column, 21), "0123456789")
    usual = or_(
        and_(
            func.datetime(second, "+0 days").is_(second),
            or_(_is_zone(rest), and_(rest.op("GLOB")(".[0-9]*"), _is_zone(zone))),
        ),
        func.date(column, "+0 days").is_(column),
    )
    return ~usual


def _is_zone(text: ColumnElement[Any]) -> ColumnElement[bool]:
    return or_(text == "", text == "Z", text.op("GLOB")("[+-]0[0-9]:[0-5][0-9]"))


def gaps(year: int) -> Iterator[tuple[str, str]]:
    """The ranges of text that sort between two days, such as 2024-1-5 or 2024-02-30."""
    for month in range(1, 13):
        prefix, days = f"{year:04}-{month:02}-", _days(year, month)
        yield from ((f"{prefix}{tens}:", f"{prefix}{tens + 1}0") for tens in range(days // 10))
        after = f"{days // 10}{chr(ord(str(days)[1]) + 1)}"  # ":" follows "9"
        yield prefix + after, f"{year + month // 12:04}-{month % 12 + 1:02}-01"


def _days(year: int, month: int) -> int:
    return monthrange(year, month)[1]


@cache
def between() -> str:
    """Each row is read by its own spelling. SQLite's functions know only some, and round."""
    zone = "ltrim(substr({column}, 12), '0123456789:., ')"
    clock = f"substr({{column}}, 12, length({{column}}) - 11 - length({zone}))"
    clock = f"replace(rtrim({clock}), ',', '.')"
    day = "substr({column}, 1, 10) || ' '"
    minutes = f"substr({zone}, 2, 2) * 60 + substr(replace({zone}, ':', ''), 4, 2)"
    to_utc = f"(({minutes}) * CASE WHEN {zone} GLOB '-*' THEN 1 ELSE -1 END) || ' minutes'"
    minute = f"strftime('%Y-%m-%d %H:%M', {day} || substr({clock} || ':00', 1, 5), {to_utc})"
    usual = " OR ".join(f"{{column}} GLOB '{pattern}'" for pattern in PLAIN)
    return (
        "{column} >= {earliest_start} AND {column} < {latest_end} AND CASE"
        # "+" takes the column's affinity away, which would try each bound as a number.
        f" WHEN {usual} THEN {within('+{column}', 'wall')}"
        f" WHEN length({{column}}) <= 10 THEN {within('{column}', 'day')}"
        f" WHEN {zone} = '' THEN {within(f'{day} || {clock}', 'wall')}"
        f" ELSE {within(f'{minute} || substr({clock}, 6)', 'utc')} END"
    )
