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


SINGLE = 24
DOUBLE = 53
"""The precision of a float, in bits."""


@frozen
class ColumnType:
    """What a column can hold. A limit that is None does not apply."""

    family: Family
    sql: str = ""
    """The type as its server spells it, for messages."""
    low: int | None = None
    high: int | None = None
    """The lowest and highest value. A decimal's are in units of its last place. A date's or
    timestamp's are in microseconds since 1970, and None means the years 1 to 9999. A time's or
    interval's are in microseconds. For bits, `low` is the fewest that a value may have."""
    is_unbounded: bool = False
    """Whether an integer has any number of digits, where others without limits have 64 bits."""
    gap: range | None = None
    """The integers between those limits that its server would turn into others."""
    precision: int | None = None
    """The digits of a decimal. For a float, SINGLE or DOUBLE."""
    scale: int | None = None
    """The digits after the point, also those of a time's seconds."""
    significant: int | None = None
    """The digits of a decimal whose point floats."""
    ticks: int | None = None
    """The steps of a timestamp's second, where they are coarser than its scale shows."""
    length: int | None = None
    """The most characters, bytes or bits. For an array, the exact number of its elements."""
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
    """The finest unit of an interval: "year", "month", "day", "hour", "minute" or "second".
    That of a timestamp is one of the last two."""
    element: ColumnType | None = None
    """The type of an array's elements, or of a map's values."""
    has_dimensions: bool = False
    """Whether an array may hold arrays in place of its elements."""
    key: ColumnType | None = None
    """The type of a map's keys."""
    fields: tuple[tuple[str, ColumnType], ...] = ()
    """The names and types of a struct's fields."""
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
            _is_at_least(self.high, other.high)
            and _is_at_most(self.low, other.low)
            and _is_at_least(self._whole_digits, other._whole_digits)
            and _is_at_least(self.scale, other.scale)
            and _is_at_least(self.significant, other.significant)
            and _is_at_least(self.length, other.length)
            and self.encoding in (None, other.encoding)
            and self.ticks in (None, other.ticks)
            and self.least_unit in ("second", other.least_unit)
            and self.labels in (None, other.labels)
            and self.gap in (None, other.gap)
            and self._special_values >= other._special_values
            and all(own.covers(theirs) for own, theirs in zip(self.parts, other.parts, strict=True))
        )

    @property
    def parts(self) -> list[ColumnType]:
        """The types directly inside an array, map or struct."""
        nested = [self.key, self.element, *(kind for _, kind in self.fields)]
        return [kind for kind in nested if kind]

    def contains(self, family: Family) -> bool:
        """Whether this type, or one at any depth inside it, is of that family."""
        return self.family is family or any(part.contains(family) for part in self.parts)

    @property
    def _whole_digits(self) -> int | None:
        """The digits before the point."""
        if not self.precision:
            return self.precision
        return self.precision - (self.scale or 0)

    @property
    def _special_values(self) -> set[str]:
        """The names of the flags that are set, among those that admit an unusual value."""
        flags = ("takes_nul", "takes_empty", "has_nan", "has_infinity", "has_months")
        return {flag for flag in flags if getattr(self, flag)}


UNKNOWN = ColumnType(family=Family.OTHER)


@frozen
class SourceColumns:
    """What is known of the rows of one `read()`."""

    types: Mapping[str, ColumnType]
    key: tuple[str, ...] = ()
    """The columns of the source table's primary key."""


NO_SOURCE_COLUMNS = SourceColumns(types={})


def integer(sql: str, bits: int, *, is_signed: bool = True) -> ColumnType:
    low = -(2 ** (bits - 1)) if is_signed else 0
    return ColumnType(family=Family.INTEGER, sql=sql, low=low, high=low + 2**bits - 1)


def _is_at_least(upper_limit: int | None, needed: int | None) -> bool:
    """Compare two upper limits, where None is no limit."""
    return upper_limit is None or (needed is not None and upper_limit >= needed)


def _is_at_most(lower_limit: int | None, needed: int | None) -> bool:
    """Compare two lower limits, where None is no limit."""
    return lower_limit is None or (needed is not None and lower_limit <= needed)
