"""Keeping a few huge values from flattening the others in a chart. No I/O."""

from __future__ import annotations

from collections.abc import Iterable

FACTOR = 5
"""A value is an outlier if it is more than this many times the upper quartile."""


def usual_maximum(values: Iterable[float | None]) -> float | None:
    """The greatest value that is no outlier. Zeros do not count. None if there is no other."""
    in_order = sorted(value for value in values if value and value > 0)
    if not in_order:
        return None
    upper_quartile = in_order[(len(in_order) - 1) * 3 // 4]
    return max(value for value in in_order if value <= FACTOR * upper_quartile)
