"""Intervals as text, in the form that PostgreSQL and DuckDB write by default."""

from __future__ import annotations

import re
from datetime import timedelta

from etlmanage.values.exact import Span, interval
from etlmanage.values.temporal.moments import clock_text

_INTERVAL = re.compile(
    r"(?:([+-]?\d+) years? ?)?(?:([+-]?\d+) mon(?:th)?s? ?)?(?:([+-]?\d+) days?,? ?)?"
    r"(?:([+-]?)(\d+):([0-5]\d)(?::([0-5]\d)(?:\.(\d{1,6})0*)?)?)?",
    re.ASCII,
)


def parse(text: str) -> Span | None:
    if not text or not (found := _INTERVAL.fullmatch(text)):
        return None
    years, months, days, sign, hours, minutes, seconds, fraction = found.groups("0")
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    microseconds = whole * 10**6 + int(fraction.ljust(6, "0"))
    all_months = 12 * int(years) + int(months)
    return Span(all_months, int(days), -microseconds if sign == "-" else microseconds)


def load(text: str) -> timedelta | str:
    """Other text, such as `infinity`, stays as it is."""
    span = parse(text)
    return interval(*span) if span else text


def as_text(span: Span) -> str:
    years = int(span.months / 12)
    parts, is_after_minus = [], False
    for number, unit in ((years, "year"), (span.months - 12 * years, "mon"), (span.days, "day")):
        if number:
            sign = "+" if is_after_minus and number > 0 else ""
            parts.append(f"{sign}{number} {unit}" + ("" if number == 1 else "s"))
            is_after_minus = number < 0
    if span.microseconds < 0:
        parts.append(f"-{clock_text(-span.microseconds)}")
    elif span.microseconds or not parts:
        parts.append(("+" if is_after_minus else "") + clock_text(span.microseconds))
    return " ".join(parts)
