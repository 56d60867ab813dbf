"""Numbers, times and increments as the pages spell them."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, time, timedelta, timezone, tzinfo
from typing import Any

import humanize

from etlmanage.control.check import duration_text

NOTHING = "\N{EN DASH}"


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{round(value):,}"


def counted(value: float | None, noun: str) -> str:
    return f"{number(value)} {noun}{'' if number(value) == '1' else 's'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{max(seconds, 0) * 1000:.0f}ms" if seconds < 1 else duration_text(seconds)


def roughly(seconds: float | None) -> str:
    return NOTHING if seconds is None else humanize.naturaldelta(timedelta(seconds=max(seconds, 0)))


def moment(when: datetime | None) -> str:
    return NOTHING if when is None else f"{when:%Y-%m-%d %H:%M:%S}"


def size(count: int | None) -> str:
    return NOTHING if count is None else humanize.naturalsize(count, binary=True)


def piece(row: Mapping[str, Any], zone: tzinfo = timezone.utc) -> str:
    """Which part of its source an increment is."""
    if row.get("time_start"):
        ends = [row[name].astimezone(zone) for name in ("time_start", "time_end")]
        whole_days = all(one.time() == time.min for one in ends)
        seconds = any(one.second for one in ends)
        form = "%Y-%m-%d" if whole_days else "%Y-%m-%d %H:%M" + ":%S" * seconds
        return " to ".join(f"{one:{form}}" for one in ends)
    if row.get("offset_start") is not None:
        return f"{row['offset_start']:,} to {row['offset_end']:,}"
    if row.get("upstream_id"):
        return f"from increment {row['upstream_id']}"
    return str(row.get("item_key") or row.get("file_path") or f"increment {row['id']}")


FILTERS = (number, counted, duration, roughly, moment, size, piece)
