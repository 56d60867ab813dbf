"""A column's type, in terms that are the same for every server."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from etlmanage.model.frozen import frozen


class Family(Enum):
    BOOLEAN = auto()
    INTEGER = auto()
    DECIMAL = auto()
    FLOAT = auto()
    TEXT = auto()
    BYTES = auto()
    BITS = auto()
    UUID = auto()
    JSON = auto()
    DATE = auto()
    TIME = auto()  # of day
    TIME_WITH_ZONE = auto()
    TIMESTAMP = auto()  # without a zone
    INSTANT = auto()
    INTERVAL = auto()
    ARRAY = auto()
    STRUCT = auto()
    MAP = auto()
    OTHER = auto()  # only its server knows it, and reads it from its text


SINGLE, DOUBLE = 24, 53
"""The precision of a float, in bits."""


@frozen
class ColumnType:
    """A limit that is None does not apply."""

    family: Family
    sql: str = ""
    """As its server spells it, for messages."""
    low: int | None = None
    high: int | None = None
    """Of an integer, its value. Of a decimal, units of its last place. Of a date or timestamp,
    microseconds since 1970, where None means the years 1 to 9999. Of a time or interval,
    microseconds. Of bits, `low` is the fewest."""
    gap: range | None = None
    """Of an integer: values between those limits that its server would turn into others."""
    precision: int | None = None
    """Of a decimal, its digits. Of a float, SINGLE or DOUBLE."""
    scale: int | None = None
    """The digits after the point, also those of a time's seconds."""
    significant: int | None = None
    """The digits of a decimal whose point floats."""
    ticks: int | None = None
    """The steps of a timestamp's second, where they are coarser than its scale shows."""
    length: int | None = None
    """In characters, bytes or bits. Of an array, the one number of elements that it takes."""
    counts_bytes: bool = False
    """Whether the length of a text is that of its UTF-8."""
    encoding: str | None = None
    """Python's name of a character set, where the server would replace what that lacks."""
    is_padded: bool = False
    """Whether a shorter value is filled up to the length."""
    takes_nul: bool = True
    takes_empty: bool = True
    """False where empty text or bytes would be stored as NULL."""
    labels: frozenset[str] | None = None
    is_set: bool = False
    """Whether a value is any number of the labels, with commas between them."""
    replaces_null: bool = False
    """Whether its server would store a value of its own in place of NULL."""
    has_nan: bool = False
    has_infinity: bool = False
    has_months: bool = False
    """Whether an interval keeps months, days and time apart."""
    least_unit: str = "second"
    """Of an interval: "year", "month", "day", "hour", "minute" or "second". Of a
    timestamp, one of the last two."""
    element: ColumnType | None = None
    """Of an array, or the values of a map."""
    has_dimensions: bool = False
    """Whether an array may hold arrays in place of its elements."""
    key: ColumnType | None = None
    fields: tuple[tuple[str, ColumnType], ...] = ()
    affinity: Family | None = None
    """Set where a column takes any value, as on SQLite: what it turns a number into.

    That is INTEGER (if it is whole, and otherwise a float), FLOAT, TEXT, or OTHER for no change.
    """
    reads_text: bool = True
    """Whether its server reads a time or an array from text that is in no form known here."""
    spell: Callable[[Any], str] | None = None
    """How its server writes other values as text, if not as `spelling.scalar_text` does."""

    def covers(self, other: ColumnType) -> bool:
        """Whether it holds each value of that type as it is. False where that is not certain."""
        if self.family is not other.family or self.affinity or other.affinity:
            return False
        if [name for name, _ in self.fields] != [name for name, _ in other.fields]:
            return False
        if (self.is_padded or other.is_padded) and self.length != other.length:
            return False
        return (
            _reaches(self.high, other.high)
            and _reaches(_negated(self.low), _negated(other.low))
            and _reaches(self._whole_digits, other._whole_digits)
            and _reaches(self.scale, other.scale)
            and _reaches(self.significant, other.significant)
            and self.encoding in (None, other.encoding)
            and self.ticks in (None, other.ticks)
            and _reaches(self.length, other.length)
            and self.least_unit in ("second", other.least_unit)
            and self.labels in (None, other.labels)
            and self.gap in (None, other.gap)
            and self._specials >= other._specials
            and all(own.covers(theirs) for own, theirs in zip(self.parts, other.parts, strict=True))
        )

    @property
    def parts(self) -> list[ColumnType]:
        nested = [self.key, self.element, *(kind for _, kind in self.fields)]
        return [kind for kind in nested if kind]

    def contains(self, family: Family) -> bool:
        return self.family is family or any(part.contains(family) for part in self.parts)

    @property
    def _whole_digits(self) -> int | None:
        return self.precision and self.precision - (self.scale or 0)

    @property
    def _specials(self) -> set[str]:
        names = ("takes_nul", "takes_empty", "has_nan", "has_infinity", "has_months")
        return {name for name in names if getattr(self, name)}


UNKNOWN = ColumnType(family=Family.OTHER)


@frozen
class Origin:
    """What is known of the rows of one `read()`."""

    types: Mapping[str, ColumnType]
    key: tuple[str, ...] = ()


NO_ORIGIN = Origin(types={})


def integer(sql: str, bits: int, *, is_signed: bool = True) -> ColumnType:
    low = -(2 ** (bits - 1)) if is_signed else 0
    return ColumnType(family=Family.INTEGER, sql=sql, low=low, high=low + 2**bits - 1)


def _reaches(limit: int | None, needed: int | None) -> bool:
    return limit is None or (needed is not None and limit >= needed)


def _negated(limit: int | None) -> int | None:
    return None if limit is None else -limit
