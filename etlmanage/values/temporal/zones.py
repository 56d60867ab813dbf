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
    """Identify a session's zone by its offsets at SAMPLES, which are in seconds.

    The name alone does not tell: to a server, `CET` or `SYSTEM` may mean something else.
    """
    exact = tuple(timedelta(seconds=int(seconds)) for seconds in offsets)
    return Zone(owner=owner, name=name, rules=_zone_with_offsets(name, exact))


def agreed(zones: Sequence[Zone]) -> tzinfo:
    """The zone that all of these are, or UTC if there are none. Raises Unfit if they differ."""
    if not zones:
        return timezone.utc
    known = [zone.rules for zone in zones if zone.rules]
    if len(known) == len(zones) and len(set(map(_offsets, known))) == 1:
        return known[0]
    listed = ", and ".join(f"{zone.name} for {zone.owner}" for zone in zones)
    raise Unfit(
        f"would gain or lose its zone, and which one is meant is not known: it is {listed}",
        'Name the zone of the times that have none, as in write(..., timezone="Europe/Berlin").',
    )


def fixed_offset(zone: tzinfo) -> timedelta:
    """The zone's only offset, for a time of day, which has no date to tell summer from winter."""
    offsets = set(_offsets(zone))
    if len(offsets) > 1:
        raise Unfit(f"has no date, and so no offset in {zone}")
    return offsets.pop() or timedelta(0)


@cache
def _zone_with_offsets(name: str, offsets: Offsets) -> tzinfo | None:
    """Find a zone with these offsets, preferably the one of that name."""
    with suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        named = zoneinfo.ZoneInfo(name)
        if _offsets(named) == offsets:
            return named
    if len(set(offsets)) == 1:
        return timezone(offsets[0] or timedelta(0))
    for other_name in sorted(zoneinfo.available_timezones()):
        zone = zoneinfo.ZoneInfo(other_name)
        if _offsets(zone) == offsets:
            return zone
    return None


def _offsets(zone: tzinfo) -> Offsets:
    return tuple(instant.astimezone(zone).utcoffset() for instant in SAMPLES)
