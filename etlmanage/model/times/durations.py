"""Lengths of time, as people write them."""

from __future__ import annotations

import re
from datetime import timedelta
from numbers import Real

from etlmanage.errors import UsageError
from etlmanage.model.frozen import frozen

Duration = timedelta | float | str

_LONGEST = timedelta(days=366 * 200)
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
        if self.months or self.days:
            return f"{self.months}mo" if self.months else f"{self.days}d"
        return f"{self.length.total_seconds():f}".rstrip("0").rstrip(".") + "s"


def parse_duration(value: Duration, what: str) -> timedelta:
    """As a timedelta, with a month at its longest."""
    span = _parse(value, what)
    return span.length + timedelta(days=31 * span.months)


def parse_size(value: Duration) -> Span:
    span = _parse(value, "size")
    if not span.months and not span.length:
        raise UsageError("size must be more than zero. Leave it out to get a single window.")
    return span


def _parse(value: Duration, what: str) -> Span:
    try:
        if isinstance(value, str):
            span = _parse_text(value.strip(), what)
        elif isinstance(value, Real) and not isinstance(value, bool):
            span = Span(length=timedelta(seconds=float(value)))
        else:
            span = Span(length=value) if isinstance(value, timedelta) else None
    except UsageError:
        raise
    except (OverflowError, ValueError):
        span = None
    if span is None or not timedelta(0) <= span.length <= _LONGEST or span.months > 2400:
        raise UsageError(
            f"{what} is {value!r}, which is not a duration from zero to 200 years. Give a "
            'timedelta, seconds, or text such as "30s", "15m", "1h", "1d", "1w" or "1mo".'
        )
    return span


def _parse_text(text: str, what: str) -> Span | None:
    parts = re.findall(_PART, text) if len(text) < 100 else []
    if not parts or re.sub(_PART, "", text) or (len(parts) > 1 and not all(u for _, u in parts)):
        return None
    seconds = months = 0.0
    for number, unit in parts:
        if unit in _AMBIGUOUS and len(parts) == 1:
            raise UsageError(
                f"{what} is {text!r}: {_AMBIGUOUS[unit]} or months? Write "
                f'"{number}{unit.lower()}" or "{number}mo".'
            )
        unit = unit.lower() if len(unit) < 3 else unit.lower().removesuffix("s")
        if unit not in _SECONDS and unit not in _MONTHS:
            return None
        seconds += float(number) * _SECONDS.get(unit, 0)
        months += float(number) * _MONTHS.get(unit, 0)
    if months % 1 or (months and seconds):
        return None
    return Span(months=int(months), length=timedelta(seconds=seconds))
