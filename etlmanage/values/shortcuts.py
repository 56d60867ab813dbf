"""Recognizing columns of ordinary values, which need not be converted one by one.

What passes here is either stored as it is, or refused by the server or its driver.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from operator import attrgetter
from typing import Any
from uuid import UUID

from etlmanage.values import numbers
from etlmanage.values.exact import JsonText
from etlmanage.values.temporal import moments
from etlmanage.values.types import DOUBLE, ColumnType, Family

_OWN_KIND = {
    Family.BOOLEAN: bool,
    Family.INTEGER: int,
    Family.UUID: UUID,
    Family.JSON: JsonText,
    Family.OTHER: str,
}
"""The class whose every value a family stores or refuses, and never changes."""
_TIME_KIND = {
    Family.DATE: date,
    Family.TIME: time,
    Family.TIMESTAMP: datetime,
    Family.INSTANT: datetime,
}
_PLAIN_TIME = re.compile(
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{3}|\.\d{6})?([+-]\d\d:\d\d)?", re.ASCII
)
"""What `fromisoformat` reads in every version of Python."""
_MOST_BYTES_OF_CHARACTER = 4


def as_they_are(values: Sequence[Any], column: ColumnType) -> Sequence[Any] | None:
    """The values, ready for that column. None if each must be converted."""
    if column.replaces_null and type(None) in map(type, values):
        return None
    kinds = kinds_in(values)
    if not kinds:
        return values
    if len(kinds) > 1:
        return None
    kind = kinds.pop()
    if kind is str and _TIME_KIND.get(column.family) is datetime and not column.affinity:
        times = _as_times(values)
        if times is None:
            return None
        return as_they_are(times, column)
    return values if _all_fit(values, kind, column) else None


def kinds_in(values: Sequence[Any]) -> set[type]:
    """The classes of the values that are not None."""
    return set(map(type, values)) - {type(None)}


def _all_fit(values: Sequence[Any], kind: type, column: ColumnType) -> bool:
    """Whether the column takes these values, which are all of one class, as they are."""
    if _TIME_KIND.get(column.family) is kind:
        return _times_fit([value for value in values if value is not None], kind, column)
    if column.affinity:
        return column.family is not Family.JSON and _keep_their_kind(values, kind, column.affinity)
    if kind is _OWN_KIND.get(column.family):
        return column.gap is None
    if (kind, column.family) in ((str, Family.TEXT), (bytes, Family.BYTES)):
        return _strings_fit(values, column)
    if kind is float and column.family is Family.FLOAT:
        return column.precision == DOUBLE and column.scale is None and _are_finite(values)
    if kind is int and column.family is Family.FLOAT:
        return column.scale is None and _are_exact_as_floats(values, column.precision or DOUBLE)
    return kind is Decimal and column.family is Family.DECIMAL and _decimals_fit(values, column)


def _keep_their_kind(values: Sequence[Any], kind: type, affinity: Family) -> bool:
    """Whether a column with that affinity stores these values without converting any."""
    if kind is float:
        return affinity is not Family.TEXT and _are_finite(values)
    if kind is int:
        return _are_exact_as_floats(values, DOUBLE)
    if kind is str and affinity in (Family.INTEGER, Family.FLOAT):
        return not any(map(numbers.NUMBER.fullmatch, filter(None, values)))
    return kind in (str, bytes, bool)


def _strings_fit(values: Sequence[Any], column: ColumnType) -> bool:
    if not column.takes_empty and ("" in values or b"" in values):
        return False
    if column.encoding and not all(map(str.isascii, filter(None, values))):
        return False
    if column.labels is not None:
        return set(values) - {None} <= column.labels
    if column.length is None:
        return True
    longest = max(map(len, filter(None, values)), default=0)
    if column.family is Family.BYTES:
        return longest <= column.length and not column.is_padded
    if column.counts_bytes:
        return longest * _MOST_BYTES_OF_CHARACTER <= column.length
    return longest <= column.length


def _decimals_fit(values: Sequence[Any], column: ColumnType) -> bool:
    """Whether the decimals all have the same places, and no more digits than the column."""
    nonzero = list(filter(None, values))
    if not all(map(Decimal.is_finite, nonzero)):
        return False
    if column.scale is None:
        return column.precision is None and column.significant is None
    places = -int(nonzero[0].as_tuple().exponent) if nonzero else 0
    places = min(max(places, 0), column.scale)
    if not all(map(Decimal(1).scaleb(-places).same_quantum, nonzero)):
        return False
    if column.precision is None:
        return True
    highest_power = max(map(Decimal.adjusted, nonzero), default=-column.scale - 1)
    return highest_power < column.precision - column.scale


def _times_fit(times: list[Any], kind: type, column: ColumnType) -> bool:
    if column.ticks or column.least_unit != "second":
        return False
    if kind is not date and not (_zones_fit(times, column) and _fractions_fit(times, column)):
        return False
    return kind is time or _years_fit(times, column)


def _zones_fit(times: list[Any], column: ColumnType) -> bool:
    """Whether all have a zone for a column of instants, and none has one for any other."""
    zones = set(map(attrgetter("tzinfo"), times))
    if column.family is Family.INSTANT:
        return None not in zones
    return zones == {None}


def _fractions_fit(times: list[Any], column: ColumnType) -> bool:
    if column.scale is None or column.scale >= 6:
        return True
    step = 10 ** (6 - column.scale)
    return not any(fraction % step for fraction in set(map(attrgetter("microsecond"), times)))


def _years_fit(times: list[Any], column: ColumnType) -> bool:
    """Whether the column holds all of their years, and a day more at each end for an offset."""
    years = set(map(attrgetter("year"), times))
    first = moments.since_epoch(min(years)) - moments.DAY
    last = moments.since_epoch(max(years) + 1) + moments.DAY
    low = moments.FIRST if column.low is None else column.low
    high = column.high or moments.LAST
    return low <= first and last <= high


def _as_times(texts: Sequence[Any]) -> list[datetime | None] | None:
    """Parse the texts. None unless each is a time in the plainest ISO form."""
    if not all(_PLAIN_TIME.fullmatch(text) for text in texts if text is not None):
        return None
    try:
        return [None if text is None else datetime.fromisoformat(text) for text in texts]
    except ValueError:
        return None


def _are_finite(values: Sequence[Any]) -> bool:
    return math.isfinite(sum(filter(None, values)))  # one NaN or infinity shows in the sum


def _are_exact_as_floats(integers: Sequence[Any], precision: int) -> bool:
    return bool(max(map(abs, filter(None, integers)), default=0) <= 2**precision)
