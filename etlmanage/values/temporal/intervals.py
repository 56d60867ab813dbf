"""Intervals as text, in the form that PostgreSQL and DuckDB write by default."""

from __future__ import annotations

import re
from datetime import timedelta

from etlmanage.values.exact import IntervalParts, interval
from etlmanage.values.temporal.moments import clock_text

_INTERVAL = re.compile(
    r"(?:([+-]?\d+) years? ?)?(?:([+-]?\d+) mon(?:th)?s? ?)?(?:([+-]?\d+) days?,? ?)?"
    r"(?:([+-]?)(\d+):([0-5]\d)(?::([0-5]\d)(?:\.(\d{1,6})0*)?)?)?",
    re.ASCII,
)


def parse(text: str) -> IntervalParts | None:
    """The parts of an interval. None for text in another form."""
    match = _INTERVAL.fullmatch(text)
    if not text or not match:
        return None
    years, months, days, sign, hours, minutes, seconds, fraction = match.groups("0")
    whole_seconds = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    microseconds = whole_seconds * 10**6 + int(fraction.ljust(6, "0"))
    all_months = 12 * int(years) + int(months)
    return IntervalParts(all_months, int(days), -microseconds if sign == "-" else microseconds)


def load(text: str) -> timedelta | str:
    """Parse an interval. Other text, such as `infinity`, stays as it is."""
    span = parse(text)
    return interval(*span) if span else text


def as_text(span: IntervalParts) -> str:
    """Spell it as PostgreSQL does, where a positive part after a negative one has a plus."""
    years = int(span.months / 12)  # towards zero
    parts = []
    plus = ""
    for number, unit in ((years, "year"), (span.months - 12 * years, "mon"), (span.days, "day")):
        if number:
            sign = plus if number > 0 else ""
            plural = "" if number == 1 else "s"
            parts.append(f"{sign}{number} {unit}{plural}")
            plus = "+" if number < 0 else ""
    if span.microseconds < 0:
        parts.append(f"-{clock_text(-span.microseconds)}")
    elif span.microseconds or not parts:
        parts.append(plus + clock_text(span.microseconds))
    return " ".join(parts)
