"""Values for columns of numbers, truth values and bits. Each function may raise Unfit."""

from __future__ import annotations

import decimal
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from etlmanage.model.wording import counted
from etlmanage.values.exact import Bits, BitText, JsonNumber, as_single, shortest_single
from etlmanage.values.rules import ColumnRules, Unfit
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType

NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,6})?\s*", re.ASCII | re.IGNORECASE)
_NOT_FINITE = re.compile(r"\s*[+-]?(nan|inf|infinity)\s*", re.IGNORECASE)
_CODE = re.compile(r"\s*(\+|-?0\d)", re.ASCII)
_TRUE = ("true", "t", "yes", "y", "on")
_FALSE = ("false", "f", "no", "n", "off")
_ALL_DIGITS = decimal.Context(prec=decimal.MAX_PREC, rounding=decimal.ROUND_HALF_UP)


def as_boolean(value: Any, column: ColumnType, rules: ColumnRules) -> bool:
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _TRUE:
            return True
        if word in _FALSE:
            return False
    with suppress(Unfit):
        number = exact_decimal(value)
        if number.is_finite() and number in (0, 1):
            return number == 1
    raise Unfit("is neither true nor false")


def as_integer(value: Any, column: ColumnType, rules: ColumnRules) -> int:
    number: int | Decimal = value
    if type(value) is not int:
        number = exact_decimal(value)
        if not is_whole(number):
            raise Unfit("is not a whole number")
    is_too_low = column.low is not None and number < column.low
    is_too_high = column.high is not None and number > column.high
    if is_too_low or is_too_high:
        raise Unfit(f"is outside the column's range of {column.low} to {column.high}")
    if column.gap and int(number) in column.gap:
        raise Unfit(f"is among {column.gap[0]} to {column.gap[-1]}, which the column does not hold")
    return int(number)


def as_decimal(value: Any, column: ColumnType, rules: ColumnRules) -> Decimal:
    number = exact_decimal(value)
    if not number.is_finite():
        return _not_finite(number, column)
    if column.scale is not None:
        number = _to_scale(number, column.scale, rules, is_float=type(value) is float)
    if column.significant and len(number.as_tuple().digits) > column.significant:
        places = column.significant - number.adjusted() - 1
        number = _to_scale(number, places, rules, is_float=type(value) is float)
    if column.precision and number and number.adjusted() >= column.precision - (column.scale or 0):
        raise Unfit("has more digits before the point than the column")
    if column.low is not None and column.high is not None:
        low = Decimal(column.low).scaleb(-(column.scale or 0), _ALL_DIGITS)
        high = Decimal(column.high).scaleb(-(column.scale or 0), _ALL_DIGITS)
        if not low <= number <= high:
            raise Unfit(f"is outside the column's range of {low} to {high}")
    return number


def as_float(value: Any, column: ColumnType, rules: ColumnRules) -> float:
    number = exact_decimal(value)
    if not number.is_finite():
        return float(_not_finite(number, column))
    if column.scale is not None:
        number = _to_scale(number, column.scale, rules, is_float=type(value) is float)
    try:
        stored = as_single(float(number)) if column.precision == SINGLE else float(number)
    except OverflowError:
        stored = math.inf
    if math.isinf(stored) or (number and not stored):  # too large, or too close to zero
        raise Unfit("is outside the column's range")
    read_back = shortest_single(stored) if column.precision == SINGLE else stored
    is_same_float = type(value) is float and stored == value
    if not is_same_float and number != Decimal(repr(read_back)):
        if number.copy_abs() >= 2 ** (column.precision or DOUBLE):
            raise Unfit("has more digits before the point than the column's floats")
        rules.check_rounding(
            "the digits of the column's floats", remedy="Make it a decimal column (TEXT on SQLite)"
        )
    return stored


def as_bits(value: Any, column: ColumnType, rules: ColumnRules) -> BitText:
    """Make a string of bits. A number is filled up with zeros in front; text keeps its length."""
    if isinstance(value, str) and not value.strip("01"):
        digits = value
    elif isinstance(value, Bits):
        digits = value.digits
    elif isinstance(value, bytes):
        number = int.from_bytes(value, "big")
        digits = f"{number:0{column.length or 8 * len(value)}b}"
    elif isinstance(value, int) and value >= 0:
        digits = f"{value:0{column.length or 1}b}"
    else:
        raise Unfit("is no string of bits")
    if column.length:
        is_too_short = column.is_padded and len(digits) < column.length
        if is_too_short or len(digits) > column.length:
            raise Unfit(f"has {counted(len(digits), 'bit')}, and the column has {column.length}")
    if column.low and len(digits) < column.low:
        bits = counted(len(digits), "bit")
        raise Unfit(f"has {bits}, and the column needs at least {column.low}")
    return BitText(digits)


def exact_decimal(value: Any) -> Decimal:
    """The value as a Decimal with every digit. A float stands for its shortest text."""
    if isinstance(value, (Bits, BitText)):
        digits = value.digits if isinstance(value, Bits) else value
        return Decimal(int(digits or "0", 2))
    if isinstance(value, float):
        return Decimal(value.text if isinstance(value, JsonNumber) else float.__repr__(value))
    if isinstance(value, (int, Decimal)):
        return Decimal(value)
    if isinstance(value, str) and (NUMBER.fullmatch(value) or _NOT_FINITE.fullmatch(value)):
        return Decimal(value.strip())
    raise Unfit("is no number")


def refuse_code(text: str) -> None:
    """Refuse text that says more than its number, as a postal code or a phone number does."""
    if _CODE.match(text):
        raise Unfit("would lose the zero or plus sign in front, and a plain copy changes no value")


def is_whole(number: Decimal) -> bool:
    return number.is_finite() and number == number.to_integral_value()


def _to_scale(number: Decimal, scale: int, rules: ColumnRules, *, is_float: bool) -> Decimal:
    """Give the number at most `scale` places, by rounding only where the rules allow it."""
    rounded = number.quantize(Decimal(1).scaleb(-scale), context=_ALL_DIGITS)
    if rounded == number:
        return number if -int(number.as_tuple().exponent) <= scale else rounded
    if scale <= 0:
        raise Unfit("would be rounded to a whole number")
    rules.check_rounding(counted(scale, "place"), is_float=is_float)
    return rounded


def _not_finite(number: Decimal, column: ColumnType) -> Decimal:
    """NaN or an infinity, if the column holds that."""
    is_held = column.has_nan if number.is_nan() else column.has_infinity
    if not is_held:
        raise Unfit("is no finite number, and the column holds no other")
    return Decimal("NaN") if number.is_nan() else number
