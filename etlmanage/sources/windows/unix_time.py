"""Checking that a column counts Unix time in the unit that the script names.

The units are a thousand times apart, so a number is a plausible time in at most one of them.
"""

from __future__ import annotations

from datetime import datetime, timedelta, timezone
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, func, literal, select, type_coerce
from sqlalchemy.types import NullType

from etlmanage.errors import SourceError
from etlmanage.model.times import Unit
from etlmanage.servers.probe import Probe

_EARLIEST = datetime(1980, 1, 1, tzinfo=timezone.utc)
_LATEST = datetime(2200, 1, 1, tzinfo=timezone.utc)


def check_unit(
    probe: Probe, column: ColumnElement[Any], *, name: str, unit: Unit, start: datetime
) -> None:
    """Raise SourceError for a wrong unit. A placeholder such as 0 or the year 9999 passes."""
    raw = type_coerce(column, NullType())
    lowest = probe.value(select(func.min(raw)))
    highest = probe.value(select(func.max(raw)))
    if highest is None:
        return

    def first_value(read_as: Unit, since: datetime, until: datetime) -> Any:
        """The column's lowest value that, in this unit, is a time in that range. Else None."""
        lower = read_as.number(since)
        upper = read_as.number(until)
        if highest < lower or lowest >= upper:
            return None
        if lowest >= lower:
            return lowest
        in_range = (raw >= literal(lower, BigInteger), raw < literal(upper, BigInteger))
        return probe.value(select(func.min(raw)).where(*in_range))

    other_units = [other for other in Unit if other is not unit]
    if first_value(unit, _EARLIEST, _LATEST) is None:
        for other in other_units:
            value = first_value(other, _EARLIEST, _LATEST)
            if value is not None:
                raise SourceError(
                    f"{name} holds values such as {value}, which are Unix {other} and not {unit}. "
                    f'Pass unit="{other.symbol}"; if the job has run before, after etlmanage reset.'
                )
    else:
        in_a_year = datetime.now(timezone.utc) + timedelta(days=366)
        for other in other_units:
            value = first_value(other, max(start, _EARLIEST), in_a_year)
            if value is not None:
                raise SourceError(
                    f"{name} is {value} in at least one row, which is Unix {other} among {unit}, "
                    f"so no window would hold it. Convert those rows to {unit}, replay their "
                    "windows if they lie below the mark, and mend the program that writes them."
                )

    all_too_low = 0 < highest < unit.number(min(start, _EARLIEST))
    all_too_high = lowest >= unit.number(_LATEST)
    if lowest != highest and (all_too_low or all_too_high):
        raise SourceError(
            f"{name} runs from {lowest} to {highest}, which is no Unix time near the present in "
            "any unit. Track a column of times, or an expression that makes one. For ids, use "
            "offset_windows()."
        )
