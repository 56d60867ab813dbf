"""Numbers, times and increments as the pages spell them."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, time, timedelta
from typing import Any

import humanize

from etlmanage.model import encoding
from etlmanage.model.times import parse_zone
from etlmanage.model.wording import duration_text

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


def in_zone(when: datetime, zone: str | None) -> str:
    """One bound of a window."""
    return _bounds([when], zone)


def exact(when: datetime, zone: str | None) -> str:
    own = parse_zone(zone)
    return f"{when.astimezone(own).isoformat(' ')} ({own})"


def _bounds(times: list[datetime], zone: str | None) -> str:
    """As short as is exact, in the source's zone, which is named."""
    own = parse_zone(zone)
    walls = [one.astimezone(own) for one in times]
    form = "%Y-%m-%d"
    if any(one.time() != time.min for one in walls):
        form += " %H:%M" + ":%S" * any(one.second or one.microsecond for one in walls)
        if any(one.utcoffset() != one.replace(fold=1 - one.fold).utcoffset() for one in walls):
            form += "%z"  # the hour that a clock change repeats
    return " to ".join(f"{one:{form}}" for one in walls) + f" {own}"


def piece(row: Mapping[str, Any]) -> str:
    """Which part of its source an increment is."""
    if row.get("time_start"):
        return _bounds([row["time_start"], row["time_end"]], row["zone"])
    if row.get("offset_start") is not None:
        return f"{row['offset_start']:,} to {row['offset_end']:,}"
    if row.get("upstream_id"):
        return f"from increment {row['upstream_id']}"
    return str(row.get("item_key") or row.get("file_path") or f"increment {row['id']}")


def leaves(value: Any, path: str = "") -> list[tuple[str, str]]:
    """Nested data as lines of a name and plain text: `db.host` and `shop`."""
    if isinstance(value, Mapping):
        below = {f"{path}.{key}" if path else str(key): one for key, one in value.items()}
    elif isinstance(value, list) and not all(map(_is_word, value)):
        below = {f"{path}[{place}]": one for place, one in enumerate(value)}
    else:
        below = {}
    found = [leaf for name, one in below.items() for leaf in leaves(one, name)]
    return found if found or (value == {} and not path) else [(path, _text(value))]


def stored(text: str) -> str:
    """A checkpoint. Masking a secret may have left it without its form."""
    try:
        value = encoding.plain(encoding.decode(text))
    except (ValueError, LookupError, ArithmeticError):
        return text
    return ", ".join(f"{name}: {one}" if name else one for name, one in leaves(value))


def _is_word(value: Any) -> bool:
    return not isinstance(value, (list, Mapping)) and "," not in str(value)


def _text(value: Any) -> str:
    if value in ("", [], {}):
        return "(empty)"
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return "(none)" if value is None else str(value)


FILTERS = (leaves, stored, number, counted, duration, roughly, moment, in_zone, exact, size, piece)
