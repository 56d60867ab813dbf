"""Values that Python's own types would not hold exactly.

Each is a subclass of what a driver gives, so a script can use it as that. What is computed from
one is an ordinary value again.
"""

from __future__ import annotations

import struct
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from sqlalchemy import JSON

MICROSECOND = timedelta(microseconds=1)


class IntervalParts(NamedTuple):
    """The parts of an interval, none of which can be turned into another."""

    months: int
    days: int
    microseconds: int

    @classmethod
    def of(cls, value: timedelta) -> IntervalParts:
        if isinstance(value, Interval) and value.span:
            return value.span
        return cls(0, value.days, value.seconds * 10**6 + value.microseconds)


class Interval(timedelta):
    """A timedelta that also has its months, days and time apart, in `span`.

    As a timedelta, it has 365 days for a year and 30 for a month.
    """

    span: IntervalParts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return interval, tuple(IntervalParts.of(self))


def interval(months: int, days: int, microseconds: int) -> timedelta:
    """Make an Interval, or a plain timedelta if that has the same parts."""
    span = IntervalParts(months, days, microseconds)
    years = int(months / 12)  # towards zero
    all_days = 365 * years + 30 * (months - 12 * years) + days
    try:
        value = Interval(days=all_days, microseconds=microseconds)
    except OverflowError:
        value = Interval(days=timedelta.max.days if all_days > 0 else timedelta.min.days)
    if IntervalParts.of(value) == span:
        return timedelta(days=days, microseconds=microseconds)
    value.span = span
    return value


class ExactTime(datetime):
    """A datetime with nanoseconds, or with an offset that it does not show."""

    nanosecond = 0
    offset: timedelta | None = None
    """Set on an instant that its driver gives without a zone."""

    @classmethod
    def of(cls, value: datetime, nanosecond: int = 0, offset: timedelta | None = None) -> ExactTime:
        exact = cls.combine(value.date(), value.timetz())
        exact.nanosecond = nanosecond
        exact.offset = offset
        return exact

    @property
    def ordinary(self) -> datetime:
        return datetime.combine(self.date(), self.timetz())

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return ExactTime.of, (self.ordinary, self.nanosecond, self.offset)

    def __conform__(self, protocol: type) -> str | None:
        """Adapt it for sqlite3, which takes no subclass of a datetime by itself."""
        return self.isoformat(" ") if protocol.__module__ == "sqlite3" else None


def without_zone(instant: datetime) -> ExactTime:
    """The instant as its clock shows it, with no zone. To `write()` it is still that instant."""
    return ExactTime.of(instant.replace(tzinfo=None), offset=instant.utcoffset())


class BitText(str):
    """A string of bits, which is no decimal number."""

    __slots__ = ()


class Bits(bytes):
    """A string of bits, in as many bytes as it needs."""

    length = 0

    @classmethod
    def of(cls, number: int, length: int) -> Bits:
        bits = cls(number.to_bytes((length + 7) // 8, "big"))
        bits.length = length
        return bits

    @property
    def digits(self) -> BitText:
        return BitText(f"{int.from_bytes(self, 'big'):0{self.length}b}")


class BitNumber(int):
    """A string of bits that its driver gives as a number."""

    bits = Bits()

    @classmethod
    def of(cls, bits: Bits) -> BitNumber:
        number = cls.from_bytes(bits, "big")
        number.bits = bits
        return number


class JsonText(str):
    """A whole JSON document, as its text."""

    __slots__ = ()


class JsonString(str):
    """A JSON document that is one string, whatever that looks like."""

    __slots__ = ()


class JsonNumber(float):
    """A number in a JSON document that has more digits than a float."""

    text = ""

    @classmethod
    def of(cls, text: str) -> float:
        """Parse a number. It is a plain float if that loses no digit."""
        number = float(text)
        if repr(number) == text or Decimal(repr(number)) == Decimal(text):
            return number
        exact = cls(text)
        exact.text = text
        return exact


def as_single(number: float) -> float:
    """The nearest float of four bytes. Raises OverflowError."""
    nearest: float = struct.unpack("<f", struct.pack("<f", number))[0]
    return nearest


def shortest_single(number: float) -> float:
    """What a float of four bytes stands for: the shortest decimal that is read as it."""
    for digits in range(1, 10):
        with suppress(OverflowError):
            short = float(f"{number:.{digits}g}")
            if as_single(short) == number:
                return short
    return number


def as_python_value(value: Any) -> Any:
    """Turn a value of NumPy, pandas or a driver, or of a subclass, into Python's own form."""
    library = type(value).__module__.partition(".")[0]
    if library == "builtins":
        return bytes(value) if isinstance(value, (memoryview, bytearray)) else value
    if library == "numpy":
        return _of_numpy(value)
    if library == "pandas":
        return _of_pandas(value)
    if value is JSON.NULL:
        return JsonText("null")
    if library == "sqlalchemy" and type(value).__name__ == "BitString":
        return BitText(value)
    if isinstance(value, BitNumber):
        return value.bits
    if isinstance(value, ExactTime):
        return _of_exact_time(value)
    return value.value if isinstance(value, Enum) else value


def _of_exact_time(value: ExactTime) -> datetime:
    time = value.ordinary
    if value.offset is not None:
        time = time.replace(tzinfo=timezone(value.offset))
    return ExactTime.of(time, value.nanosecond) if value.nanosecond else time


def _of_numpy(value: Any) -> Any:
    if value.ndim:
        return list(map(as_python_value, value))
    if value.dtype.kind == "M":
        return _of_datetime64(value)
    if value.dtype.kind == "m":
        return value.astype("timedelta64[us]").item()
    if value.dtype.kind == "f":
        return float(str(value))  # a float of fewer bytes stands for its shortest text
    return value.item()


def _of_datetime64(value: Any) -> Any:
    in_microseconds = value.astype("datetime64[us]")
    time = in_microseconds.item()
    if time is None:
        return None
    if not isinstance(time, datetime):  # beyond Python's years
        return str(in_microseconds)
    if value.dtype.name.endswith("[ns]") and value != in_microseconds:
        return ExactTime.of(time, int(value.astype("int64")) % 1000)
    return time


def _of_pandas(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    stamp: Any = value  # keeps pandas' methods for mypy
    if isinstance(value, datetime):
        time = stamp.to_pydatetime(warn=False)
        return ExactTime.of(time, stamp.nanosecond) if stamp.nanosecond else time
    return stamp.to_pytimedelta() if isinstance(value, timedelta) else value


def as_mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any] | list[tuple[Any, Any]]:
    """A map's entries as a dict. They stay pairs if a dict would lose or refuse a key."""
    with suppress(TypeError):
        mapping = dict(pairs)
        if len(mapping) == len(pairs):
            return mapping
    return pairs
