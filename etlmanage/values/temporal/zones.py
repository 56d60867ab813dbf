"""The zone in which a time gains or loses its own."""

from __future__ import annotations

import zoneinfo
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache

from etlmanage.values.rules import Unfit, Zone

SAMPLES = tuple(
    datetime(year, month, day, 12, tzinfo=timezone.utc)
    for year in range(1971, 2038)
    for month, day in ((1, 15), (3, 20), (7, 15), (10, 15))
)
"""Two zones are the same if they have the same offsets at these instants."""

Offsets = tuple[timedelta | None, ...]


def of_session(owner: str, name: str, offsets: Sequence[int]) -> Zone:
    """`offsets` are the session's at SAMPLES, in seconds.

    The name alone does not tell: to a server, `CET` or `SYSTEM` may mean something else.
    """
    exact = tuple(timedelta(seconds=int(seconds)) for seconds in offsets)
    return Zone(owner, name, _having(name, exact))


def agreed(zones: Sequence[Zone]) -> tzinfo:
    """UTC if none is in play. Raises Unfit unless they are one and the same."""
    rules = [zone.rules for zone in zones if zone.rules]
    if len(rules) == len(zones) and len(set(map(_offsets, rules))) < 2:
        return rules[0] if rules else timezone.utc
    listed = ", and ".join(f"{zone.name} for {zone.owner}" for zone in zones)
    raise Unfit(
        f"would gain or lose its zone, and which one is meant is not known: it is {listed}",
        'Name the zone of the times that have none, as in write(..., timezone="Europe/Berlin").',
    )


def fixed_offset(zone: tzinfo) -> timedelta:
    """For a time of day, which has no date to tell summer from winter."""
    offsets = set(_offsets(zone))
    if len(offsets) > 1:
        raise Unfit(f"has no date, and so no offset in {zone}")
    return offsets.pop() or timedelta(0)


@cache
def _having(name: str, offsets: Offsets) -> tzinfo | None:
    with suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        if _offsets(named := zoneinfo.ZoneInfo(name)) == offsets:
            return named
    if len(set(offsets)) == 1:
        return timezone(offsets[0] or timedelta(0))
    known = map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones()))
    return next((zone for zone in known if _offsets(zone) == offsets), None)


def _offsets(zone: tzinfo) -> Offsets:
    return tuple(instant.astimezone(zone).utcoffset() for instant in SAMPLES)
