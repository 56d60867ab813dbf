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
    probe: Probe, column: ColumnElement[Any], name: str, unit: Unit, start: datetime
) -> None:
    """Raise SourceError for a wrong unit. A placeholder such as 0 or the year 9999 is none."""
    raw = type_coerce(column, NullType())
    low, high = (probe.value(select(end(raw))) for end in (func.min, func.max))
    if high is None:
        return

    def first(read_as: Unit, since: datetime, until: datetime) -> Any:
        least, most = read_as.number(since), read_as.number(until)
        if high < least or low >= most:
            return None
        within = (raw >= literal(least, BigInteger), raw < literal(most, BigInteger))
        return low if low >= least else probe.value(select(func.min(raw)).where(*within))

    fits = first(unit, _EARLIEST, _LATEST) is not None
    soon = datetime.now(timezone.utc) + timedelta(days=366)
    for other in (one for one in Unit if one is not unit):
        if not fits and (found := first(other, _EARLIEST, _LATEST)) is not None:
            raise SourceError(
                f"{name} holds values such as {found}, which are Unix {other} and not {unit}. "
                f'Pass unit="{other.symbol}"; if the job has run before, after etlmanage reset.'
            )
        if fits and (found := first(other, max(start, _EARLIEST), soon)) is not None:
            raise SourceError(
                f"{name} is {found} in at least one row, which is Unix {other} among {unit}, so "
                f"no window would hold it. Convert those rows to {unit}, replay their windows if "
                "they lie below the mark, and mend the program that writes them."
            )
    too_low = 0 < high < unit.number(min(start, _EARLIEST))
    if low != high and (too_low or low >= unit.number(_LATEST)):
        raise SourceError(
            f"{name} runs from {low} to {high}, which is no Unix time near the present in any "
            "unit. Track a column of times, or an expression that makes one. For ids, use "
            "offset_windows()."
        )
