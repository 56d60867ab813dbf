"""The units in which a column of numbers counts Unix time."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone
from enum import Enum

from etlmanage.errors import UsageError
from etlmanage.model.limits import MAX_INTEGER

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Unit(Enum):
    """A unit of Unix time, given by its symbol, how many make a second, and other spellings."""

    SECONDS = ("s", 1, "sec")
    MILLISECONDS = ("ms", 10**3, "msec", "milli")
    MICROSECONDS = ("us", 10**6, "usec", "micro", "\N{GREEK SMALL LETTER MU}s")
    NANOSECONDS = ("ns", 10**9, "nsec", "nano")

    def __init__(self, symbol: str, per_second: int, *spellings: str) -> None:
        self.symbol = symbol
        self.per_second = per_second
        self.spellings = (symbol, str(self).removesuffix("s"), *spellings)

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def resolution(self) -> timedelta:
        return max(timedelta(seconds=1) / self.per_second, timedelta.resolution)

    def number(self, instant: datetime) -> int:
        """The lowest whole number that does not lie before `instant`, within 64 bits."""
        microseconds = (instant - _EPOCH) // timedelta.resolution
        units, remainder = divmod(microseconds * self.per_second, 10**6)
        if remainder:
            units += 1
        return max(-MAX_INTEGER, min(units, MAX_INTEGER))


def parse_unit(value: object) -> Unit:
    text = value.strip().casefold() if isinstance(value, str) else ""
    singular = text.removesuffix("s") if len(text) > 2 else text  # "s" and "ms" are no plurals
    for unit in Unit:
        if text in unit.spellings or singular in unit.spellings:
            return unit
    raise UsageError(f'unit is {value!r}. Give "s", "ms", "us" or "ns".')
