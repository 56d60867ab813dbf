"""Values for columns of numbers, truth values and bits. Each function may raise Unfit."""

from __future__ import annotations

import decimal
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from etlmanage.values.exact import Bits, BitText, JsonNumber, as_single, shortest_single
from etlmanage.values.rules import Leeway, Unfit
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType

NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,6})?\s*", re.ASCII | re.IGNORECASE)
_NOT_FINITE = re.compile(r"\s*[+-]?(nan|inf|infinity)\s*", re.IGNORECASE)
_TRUE, _FALSE = ("true", "t", "yes", "y", "on"), ("false", "f", "no", "n", "off")
_ALL_DIGITS = decimal.Context(prec=decimal.MAX_PREC, rounding=decimal.ROUND_HALF_UP)


def as_boolean(value: Any, to: ColumnType, leeway: Leeway) -> bool:
    if isinstance(value, str) and (word := value.strip().lower()) in _TRUE + _FALSE:
        return word in _TRUE
    with suppress(Unfit):
        if (number := exactly(value)).is_finite() and number in (0, 1):
            return number == 1
    raise Unfit("is neither true nor false")


def as_integer(value: Any, to: ColumnType, leeway: Leeway) -> int:
    number: int | Decimal = value
    if type(value) is not int:
        number = exactly(value)
        if not is_whole(number):
            raise Unfit("is not a whole number")
    if (to.low is not None and number < to.low) or (to.high is not None and number > to.high):
        raise Unfit(f"is outside the column's range of {to.low} to {to.high}")
    if to.gap and int(number) in to.gap:
        raise Unfit(f"is among {to.gap[0]} to {to.gap[-1]}, which the column does not hold")
    return int(number)


def as_decimal(value: Any, to: ColumnType, leeway: Leeway) -> Decimal:
    number = exactly(value)
    if not number.is_finite():
        return _if_it_has(number, to)
    if to.scale is not None:
        number = _to_scale(number, to.scale, leeway, is_float=type(value) is float)
    if to.significant and len(number.as_tuple().digits) > to.significant:
        places = to.significant - number.adjusted() - 1
        number = _to_scale(number, places, leeway, is_float=type(value) is float)
    if to.precision and number and number.adjusted() >= to.precision - (to.scale or 0):
        raise Unfit("has more digits before the point than the column")
    if to.low is not None and to.high is not None:
        low, high = (
            Decimal(end).scaleb(-(to.scale or 0), _ALL_DIGITS) for end in (to.low, to.high)
        )
        if not low <= number <= high:
            raise Unfit(f"is outside the column's range of {low} to {high}")
    return number


def as_float(value: Any, to: ColumnType, leeway: Leeway) -> float:
    number = exactly(value)
    if not number.is_finite():
        return float(_if_it_has(number, to))
    if to.scale is not None:
        number = _to_scale(number, to.scale, leeway, is_float=type(value) is float)
    try:
        stored = as_single(float(number)) if to.precision == SINGLE else float(number)
    except OverflowError:
        stored = math.inf
    if math.isinf(stored) or (number and not stored):
        raise Unfit("is outside the column's range")
    shown = shortest_single(stored) if to.precision == SINGLE else stored
    is_same_float = type(value) is float and stored == value
    if not is_same_float and number != Decimal(repr(shown)):
        if number.copy_abs() >= 2 ** (to.precision or DOUBLE):
            raise Unfit("has more digits before the point than the column's floats")
        leeway.require_rounding("the digits of the column's floats")
    return stored


def as_bits(value: Any, to: ColumnType, leeway: Leeway) -> BitText:
    """A number is filled up with zeros in front. Text keeps its length."""
    if isinstance(value, str) and not value.strip("01"):
        digits = value
    elif isinstance(value, Bits):
        digits = value.digits
    elif isinstance(value, bytes):
        digits = Bits.of(int.from_bytes(value, "big"), to.length or 8 * len(value)).digits
    elif isinstance(value, int) and value >= 0:
        digits = f"{value:0{to.length or 1}b}"
    else:
        raise Unfit("is no string of bits")
    if to.length and (len(digits) > to.length or (to.is_padded and len(digits) < to.length)):
        raise Unfit(f"has {len(digits)} bits, and the column has {to.length}")
    if to.low and len(digits) < to.low:
        raise Unfit(f"has {len(digits)} bits, and the column needs at least {to.low}")
    return BitText(digits)


def exactly(value: Any) -> Decimal:
    """A float stands for its shortest text."""
    if isinstance(value, (Bits, BitText)):
        return Decimal(int((value.digits if isinstance(value, Bits) else value) or "0", 2))
    if isinstance(value, float):
        return Decimal(value.text if isinstance(value, JsonNumber) else float.__repr__(value))
    if isinstance(value, (int, Decimal)):
        return Decimal(value)
    if isinstance(value, str) and (NUMBER.fullmatch(value) or _NOT_FINITE.fullmatch(value)):
        return Decimal(value.strip())
    raise Unfit("is no number")


def is_whole(number: Decimal) -> bool:
    return number.is_finite() and number == number.to_integral_value()


def _to_scale(number: Decimal, scale: int, leeway: Leeway, *, is_float: bool) -> Decimal:
    rounded = number.quantize(Decimal(1).scaleb(-scale), context=_ALL_DIGITS)
    if rounded == number:
        return number if -int(number.as_tuple().exponent) <= scale else rounded
    if scale <= 0:
        raise Unfit("would be rounded to a whole number")
    leeway.require_rounding(f"{scale} places", is_float=is_float)
    return rounded


def _if_it_has(number: Decimal, to: ColumnType) -> Decimal:
    if not (to.has_nan if number.is_nan() else to.has_infinity):
        raise Unfit("is no finite number, and the column holds no other")
    return Decimal("NaN") if number.is_nan() else number
