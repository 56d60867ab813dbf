"""A single value as text that leaves nothing out."""

from __future__ import annotations

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from etlmanage.values.exact import MICROSECOND, Bits, ExactTime, IntervalParts, JsonNumber
from etlmanage.values.rules import Unfit
from etlmanage.values.temporal import intervals
from etlmanage.values.temporal.moments import DAY, Moment, time_of_day


def scalar_text(value: Any) -> str:
    """Spell a value as text. Raises Unfit if no text is known that keeps all of it."""
    if isinstance(value, str):
        return value
    if isinstance(value, JsonNumber):
        return value.text
    if isinstance(value, int):
        return f"{Decimal(value):f}"  # str() has a limit of digits, and spells a bool as a word
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, (float, UUID)) or type(value).__module__ == "ipaddress":
        return str(value)
    if isinstance(value, (date, time, timedelta)):
        return _time_text(value)
    if isinstance(value, bytes):
        return _bytes_text(value)
    if hasattr(value, "lower_inc"):
        return _range_text(value)
    if is_multirange(value):
        return "{" + ",".join(map(_range_text, value)) + "}"
    raise Unfit(f"is a {type(value).__name__}, for which etlmanage knows no text")


def is_multirange(value: Any) -> bool:
    """Whether it is a multirange. That is told by its name, since SQLAlchemy's is a list."""
    return type(value).__name__.lower().endswith("multirange")


def _time_text(value: date | time | timedelta) -> str:
    if isinstance(value, timedelta):
        span = IntervalParts.of(value)
        if not span.months and not span.days and 0 <= span.microseconds < DAY:
            return str(time_of_day(value // MICROSECOND))  # as MariaDB's drivers give a time
        return intervals.as_text(span)
    if isinstance(value, ExactTime) and value.nanosecond:
        return Moment.of(value).text()
    return value.isoformat(" ") if isinstance(value, datetime) else value.isoformat()


def _bytes_text(value: bytes) -> str:
    if isinstance(value, Bits):
        return value.digits
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise Unfit("is bytes that are no text in UTF-8") from None


def _range_text(value: Any) -> str:
    """Spell a range of psycopg, psycopg2 or SQLAlchemy."""
    if value.isempty:
        return "empty"
    opening = "[" if value.lower_inc else "("
    closing = "]" if value.upper_inc else ")"
    return f"{opening}{_bound_text(value.lower)},{_bound_text(value.upper)}{closing}"


def _bound_text(bound: Any) -> str:
    if bound is None:
        return ""
    text = scalar_text(bound)
    return f'"{text}"' if " " in text else text
