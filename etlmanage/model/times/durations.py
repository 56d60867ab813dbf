"""Lengths of time, as people write them."""

from __future__ import annotations

import re
from datetime import timedelta
from numbers import Real

from etlmanage.errors import UsageError
from etlmanage.model.frozen import frozen

Duration = timedelta | float | str

_LONGEST = timedelta(days=366 * 200)
_MOST_MONTHS = 12 * 200
# A number and its unit, which may be left out: "1.5h", "30 min", "45".
_PART = r"(\d*\.\d+|\d+)\s*([A-Za-z]*)\s*"
_SECONDS = {
    **dict.fromkeys(("ms", "millisecond"), 0.001),
    **dict.fromkeys(("", "s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86_400),
    **dict.fromkeys(("w", "wk", "week"), 604_800),
}
_MONTHS = {**dict.fromkeys(("mo", "mon", "month"), 1), **dict.fromkeys(("y", "yr", "year"), 12)}
_AMBIGUOUS = {"M": "minutes", "MS": "milliseconds"}  # months to pandas


@frozen
class Span:
    """Either a number of months or a fixed length."""

    months: int = 0
    length: timedelta = timedelta(0)

    @property
    def days(self) -> int:
        """The length in days if it is a whole number of them, else 0."""
        return 0 if self.length % timedelta(days=1) else self.length.days

    def __str__(self) -> str:
        """Text that parses to an equal span."""
        if self.months:
            return f"{self.months}mo"
        if self.days:
            return f"{self.days}d"
        seconds = f"{self.length.total_seconds():f}".rstrip("0").rstrip(".")
        return f"{seconds}s"


def parse_duration(value: Duration, what: str) -> timedelta:
    """Read a duration as a timedelta. A month counts as 31 days, its longest."""
    span = _parse(value, what)
    return span.length + timedelta(days=31 * span.months)


def parse_size(value: Duration) -> Span:
    """Read the size of a window."""
    span = _parse(value, "size")
    if not span.months and not span.length:
        raise UsageError("size must be more than zero. Leave it out to get a single window.")
    return span


def _parse(value: Duration, what: str) -> Span:
    try:
        span = _to_span(value, what)
    except UsageError:
        raise
    except (OverflowError, ValueError):
        span = None
    if span is None or not timedelta(0) <= span.length <= _LONGEST or span.months > _MOST_MONTHS:
        raise UsageError(
            f"{what} is {value!r}, which is not a duration from zero to 200 years. Give a "
            'timedelta, seconds, or text such as "30s", "15m", "1h", "1d", "1w" or "1mo".'
        )
    return span


def _to_span(value: Duration, what: str) -> Span | None:
    """The span that the value means, or None if it is no duration."""
    if isinstance(value, str):
        return _parse_text(value.strip(), what)
    if isinstance(value, Real) and not isinstance(value, bool):
        return Span(length=timedelta(seconds=float(value)))
    if isinstance(value, timedelta):
        return Span(length=value)
    return None


def _parse_text(text: str, what: str) -> Span | None:
    """Read text such as "1h 30m". None if it is no duration."""
    if len(text) >= 100:
        return None
    parts = re.findall(_PART, text)
    other_text = re.sub(_PART, "", text)
    if not parts or other_text:
        return None
    if len(parts) > 1 and not all(unit for _, unit in parts):
        return None
    seconds = 0.0
    months = 0.0
    for number, unit in parts:
        if unit in _AMBIGUOUS and len(parts) == 1:
            raise UsageError(
                f"{what} is {text!r}: {_AMBIGUOUS[unit]} or months? Write "
                f'"{number}{unit.lower()}" or "{number}mo".'
            )
        unit = unit.lower()
        if len(unit) > 2:  # "s" and "ms" are no plurals
            unit = unit.removesuffix("s")
        if unit not in _SECONDS and unit not in _MONTHS:
            return None
        seconds += float(number) * _SECONDS.get(unit, 0)
        months += float(number) * _MONTHS.get(unit, 0)
    has_part_of_month = months % 1 != 0
    if has_part_of_month or (months and seconds):
        return None
    return Span(months=int(months), length=timedelta(seconds=seconds))
