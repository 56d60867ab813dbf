"""The narrowest type that holds the values of two others."""

from __future__ import annotations

from dataclasses import replace

from etlmanage.values.types import DOUBLE, ColumnType, Family, integer

_INT64 = integer("", 64)
_NUMBERS = (Family.INTEGER, Family.DECIMAL)
_WITH_SECONDS = (Family.TIME, Family.TIMESTAMP, Family.INSTANT, Family.INTERVAL)


def common_type(old: ColumnType, new: ColumnType) -> ColumnType | None:
    """Widen `new` so that it holds the values of `old` too. None if they mean other things."""
    if has_range(old) and has_range(new):
        lows, highs = zip(integer_range(old), integer_range(new), strict=True)
        return ColumnType(family=Family.INTEGER, low=min(lows), high=max(highs))
    if old.family in _NUMBERS and new.family in _NUMBERS:
        wholes, scales = zip(digits(old), digits(new), strict=True)
        whole = _highest(*wholes)
        scale = _highest(*scales)
        precision = None if whole is None or scale is None else whole + scale
        return ColumnType(family=Family.DECIMAL, precision=precision, scale=scale)
    if old.family is not new.family:
        return None
    if new.family is Family.FLOAT:
        return replace(new, precision=max(old.precision or DOUBLE, new.precision or DOUBLE))
    if new.family in _WITH_SECONDS:
        return replace(new, scale=_highest(old.scale, new.scale))
    if new.family in (Family.TEXT, Family.BYTES):
        return ColumnType(family=new.family, length=_highest(old.length, longest(new)))
    if new.family is Family.ARRAY and old.element and new.element:
        element = common_type(old.element, new.element)
        return ColumnType(family=Family.ARRAY, element=element) if element else None
    return None


def has_range(kind: ColumnType) -> bool:
    """Whether it is an integer with a lowest and a highest value."""
    return kind.family is Family.INTEGER and not kind.is_unbounded


def integer_range(kind: ColumnType) -> tuple[int, int]:
    """The lowest and highest value of an integer. One that names no range is taken for 64 bits."""
    known = _INT64 if kind.low is None or kind.high is None else kind
    assert known.low is not None and known.high is not None
    return known.low, known.high


def digits(kind: ColumnType) -> tuple[int | None, int | None]:
    """The digits of a number before and after its point. None where they have no limit."""
    if kind.family is Family.INTEGER:
        return len(str(integer_range(kind)[1])) if has_range(kind) else None, 0
    if kind.precision is None:
        return None, kind.scale
    scale = kind.scale or 0  # PostgreSQL allows one below zero, or above the precision
    return max(kind.precision - scale, 0), max(scale, 0)


def longest(kind: ColumnType) -> int | None:
    """The most characters or bytes of a value, if that has a limit."""
    if kind.labels and not kind.is_set:
        return max(map(len, kind.labels))
    return kind.length


def _highest(first: int | None, second: int | None) -> int | None:
    """The higher of two upper limits, where None is no limit."""
    return None if first is None or second is None else max(first, second)
