"""A type's modifier: the one number in which PostgreSQL keeps a declared length or precision."""

from __future__ import annotations

NO_MODIFIER = -1

_HEADER = 4
"""What is added to the modifier of a text or a numeric."""
_SCALE_BITS = 0x7FF
_SCALE_SIGN = 0x400
_INTERVAL_FIELD_BITS = 0x7FFF
_INTERVAL_UNIT_BY_BIT = {12: "second", 11: "minute", 10: "hour", 3: "day", 1: "month", 2: "year"}
"""The finest unit comes first."""


def text_length(modifier: int) -> int | None:
    return modifier - _HEADER if modifier >= 0 else None


# That of a numeric has the precision in its upper half, and the scale in its lower.


def numeric_precision(modifier: int) -> int:
    return (modifier - _HEADER) >> 16


def numeric_scale(modifier: int) -> int:
    """Return the digits after the point, whose number may be negative."""
    bits = (modifier - _HEADER) & _SCALE_BITS
    return (bits ^ _SCALE_SIGN) - _SCALE_SIGN  # two's complement


def of_numeric(precision: int, scale: int) -> int:
    return (precision << 16 | scale) + _HEADER


# That of an interval has a bit for each field that it keeps in its upper half, and the digits of
# the seconds in its lower.


def interval_scale(modifier: int) -> int:
    return min(modifier & 0xFFFF, 6)


def interval_least_unit(modifier: int) -> str:
    fields = (modifier >> 16) & _INTERVAL_FIELD_BITS
    return next(unit for bit, unit in _INTERVAL_UNIT_BY_BIT.items() if fields & (1 << bit))
