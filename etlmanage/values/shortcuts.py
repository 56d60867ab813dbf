"""Columns of ordinary values, which need no look at each value in Python.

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


def as_they_are(values: Sequence[Any], to: ColumnType) -> Sequence[Any] | None:
    """The values for that column, or None if each must be converted."""
    if to.replaces_null and type(None) in map(type, values):
        return None
    kinds = kinds_in(values)
    if not kinds:
        return values
    if len(kinds) > 1:
        return None
    kind = kinds.pop()
    if kind is str and _TIME_KIND.get(to.family) is datetime and not to.affinity:
        times = _as_times(values)
        return times and as_they_are(times, to)
    return values if _all_fit(values, kind, to) else None


def kinds_in(values: Sequence[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _all_fit(values: Sequence[Any], kind: type, to: ColumnType) -> bool:
    if _TIME_KIND.get(to.family) is kind:
        return _times_fit([value for value in values if value is not None], kind, to)
    if to.affinity:
        return to.family is not Family.JSON and _keep_their_kind(values, kind, to.affinity)
    if kind is _OWN_KIND.get(to.family):
        return to.gap is None
    if (kind, to.family) in ((str, Family.TEXT), (bytes, Family.BYTES)):
        return _lengths_fit(values, to)
    if kind is float and to.family is Family.FLOAT:
        return to.precision == DOUBLE and to.scale is None and _are_finite(values)
    if kind is int and to.family is Family.FLOAT:
        return to.scale is None and _largest(values) <= 1 << (to.precision or DOUBLE)
    return kind is Decimal and to.family is Family.DECIMAL and _decimals_fit(values, to)


def _keep_their_kind(values: Sequence[Any], kind: type, affinity: Family) -> bool:
    if kind is float:
        return affinity is not Family.TEXT and _are_finite(values)
    if kind is int:
        return _largest(values) <= 1 << DOUBLE
    if kind is str and affinity in (Family.INTEGER, Family.FLOAT):
        return not any(map(numbers.NUMBER.fullmatch, filter(None, values)))
    return kind in (str, bytes, bool)


def _lengths_fit(values: Sequence[Any], to: ColumnType) -> bool:
    if not to.takes_empty and ("" in values or b"" in values):
        return False
    if to.encoding and not all(map(str.isascii, filter(None, values))):
        return False
    if to.labels is not None:
        return set(values) - {None} <= to.labels
    if to.length is None:
        return True
    longest = max(map(len, filter(None, values)), default=0)
    if to.family is Family.BYTES:
        return longest <= to.length and not to.is_padded
    return longest * (4 if to.counts_bytes else 1) <= to.length


def _decimals_fit(values: Sequence[Any], to: ColumnType) -> bool:
    given = list(filter(None, values))
    if not all(map(Decimal.is_finite, given)):
        return False
    if to.scale is None:
        return to.precision is None and to.significant is None
    places = -int(given[0].as_tuple().exponent) if given else 0
    places = min(max(places, 0), to.scale)
    has_scale = all(map(Decimal(1).scaleb(-places).same_quantum, given))
    highest = max(map(Decimal.adjusted, given), default=-to.scale - 1)
    return has_scale and (to.precision is None or highest < to.precision - to.scale)


def _times_fit(given: list[Any], kind: type, to: ColumnType) -> bool:
    if to.ticks or to.least_unit != "second":
        return False
    if kind is not date:
        zones = set(map(attrgetter("tzinfo"), given))
        if (None in zones) if to.family is Family.INSTANT else (zones != {None}):
            return False
        step = 10 ** max(6 - (6 if to.scale is None else to.scale), 0)
        if step > 1 and any(part % step for part in set(map(attrgetter("microsecond"), given))):
            return False
    if kind is time:
        return True
    years = set(map(attrgetter("year"), given))
    first = moments.since_epoch(min(years)) - moments.DAY
    last = moments.since_epoch(max(years) + 1) + moments.DAY
    low, high = moments.FIRST if to.low is None else to.low, to.high or moments.LAST
    return low <= first and last <= high


def _as_times(texts: Sequence[Any]) -> list[datetime | None] | None:
    if not all(_PLAIN_TIME.fullmatch(text) for text in texts if text is not None):
        return None
    try:
        return [text and datetime.fromisoformat(text) for text in texts]
    except ValueError:
        return None


def _are_finite(values: Sequence[Any]) -> bool:
    return math.isfinite(sum(filter(None, values)))


def _largest(values: Sequence[Any]) -> int:
    largest: int = max(map(abs, filter(None, values)), default=0)
    return largest
