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


class Span(NamedTuple):
    """The parts of an interval, none of which can be turned into another."""

    months: int
    days: int
    microseconds: int

    @classmethod
    def of(cls, value: timedelta) -> Span:
        if isinstance(value, Interval) and value.span:
            return value.span
        return cls(0, value.days, value.seconds * 10**6 + value.microseconds)


class Interval(timedelta):
    """As a timedelta, it has 365 days for a year and 30 for a month."""

    span: Span | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return interval, tuple(Span.of(self))


def interval(months: int, days: int, microseconds: int) -> timedelta:
    """A plain timedelta, if that has the same parts."""
    span = Span(months, days, microseconds)
    years = int(months / 12)
    all_days = 365 * years + 30 * (months - 12 * years) + days
    try:
        value = Interval(days=all_days, microseconds=microseconds)
    except OverflowError:
        value = Interval(days=timedelta.max.days if all_days > 0 else timedelta.min.days)
    if Span.of(value) == span:
        return timedelta(days=days, microseconds=microseconds)
    value.span = span
    return value


class ExactTime(datetime):
    nanosecond = 0
    offset: timedelta | None = None
    """Set on an instant that its driver gives without a zone."""

    @classmethod
    def of(cls, value: datetime, nanosecond: int = 0, offset: timedelta | None = None) -> ExactTime:
        made = cls.combine(value.date(), value.timetz())
        made.nanosecond, made.offset = nanosecond, offset
        return made

    @property
    def ordinary(self) -> datetime:
        return datetime.combine(self.date(), self.timetz())

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return ExactTime.of, (self.ordinary, self.nanosecond, self.offset)

    def __conform__(self, protocol: type) -> str | None:
        """For sqlite3, which takes no subclass of a datetime by itself."""
        return self.isoformat(" ") if protocol.__module__ == "sqlite3" else None


def without_zone(instant: datetime) -> ExactTime:
    """As its clock shows it. To `write()` it is still that instant."""
    return ExactTime.of(instant.replace(tzinfo=None), offset=instant.utcoffset())


class BitText(str):
    """A string of bits, which is no decimal number."""

    __slots__ = ()


class Bits(bytes):
    """A string of bits, in as many bytes as it needs."""

    length = 0

    @classmethod
    def of(cls, number: int, length: int) -> Bits:
        made = cls(number.to_bytes((length + 7) // 8, "big"))
        made.length = length
        return made

    @property
    def digits(self) -> BitText:
        return BitText(f"{int.from_bytes(self, 'big'):0{self.length}b}")


class BitNumber(int):
    """A string of bits that its driver gives as a number."""

    bits = Bits()

    @classmethod
    def of(cls, bits: Bits) -> BitNumber:
        made = cls.from_bytes(bits, "big")
        made.bits = bits
        return made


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
        number = float(text)
        if repr(number) == text or Decimal(repr(number)) == Decimal(text):
            return number
        made = cls(text)
        made.text = text
        return made


def as_single(number: float) -> float:
    """The nearest float of four bytes. Raises OverflowError."""
    nearest: float = struct.unpack("<f", struct.pack("<f", number))[0]
    return nearest


def shortest_single(number: float) -> float:
    """What a float of four bytes stands for: the shortest decimal that is read as it."""
    for digits in range(1, 10):
        with suppress(OverflowError):
            if as_single(short := float(f"{number:.{digits}g}")) == number:
                return short
    return number


def plain(value: Any) -> Any:
    """Python's own form of a value of NumPy's, pandas' or a driver's, or of a subclass."""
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
        return list(map(plain, value))
    if value.dtype.kind == "M":
        coarse = value.astype("datetime64[us]")
        if not isinstance(time := coarse.item(), datetime):  # None, or beyond Python's years
            return time and str(coarse)
        is_finer = value.dtype.name.endswith("[ns]") and value != coarse
        return ExactTime.of(time, int(value.astype("int64")) % 1000) if is_finer else time
    if value.dtype.kind == "m":
        return value.astype("timedelta64[us]").item()
    return float(str(value)) if value.dtype.kind == "f" else value.item()


def _of_pandas(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    stamp: Any = value
    if isinstance(value, datetime):
        time = stamp.to_pydatetime(warn=False)
        return ExactTime.of(time, stamp.nanosecond) if stamp.nanosecond else time
    return stamp.to_pytimedelta() if isinstance(value, timedelta) else value


def as_mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any] | list[tuple[Any, Any]]:
    """A map's entries as a dict, if that can hold them all."""
    with suppress(TypeError):
        if len(mapping := dict(pairs)) == len(pairs):
            return mapping
    return pairs
