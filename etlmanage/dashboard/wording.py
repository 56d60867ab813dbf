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
    text = number(value)
    return f"{text} {noun}" if text == "1" else f"{text} {noun}s"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return f"{max(seconds, 0) * 1000:.0f}ms" if seconds < 1 else duration_text(seconds)


def roughly(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    # With months, 16 days would be "a month".
    return humanize.naturaldelta(timedelta(seconds=max(seconds, 0)), months=False)


def moment(when: datetime | None) -> str:
    return NOTHING if when is None else f"{when:%Y-%m-%d %H:%M:%S}"


def minute(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M}"


def size(count: int | None) -> str:
    return NOTHING if count is None else humanize.naturalsize(count, binary=True)


def in_zone(when: datetime, zone: str | None) -> str:
    """Spell one bound of a window."""
    return _bounds([when], zone)


def exact(when: datetime, zone: str | None) -> str:
    """Spell a time in full, with its offset and the name of its zone."""
    rules = parse_zone(zone)
    return f"{when.astimezone(rules).isoformat(' ')} ({rules})"


def _bounds(times: list[datetime], zone: str | None) -> str:
    """Spell bounds in the source's zone, with its name, and as briefly as is exact."""
    rules = parse_zone(zone)
    walls = [when.astimezone(rules) for when in times]
    form = "%Y-%m-%d"
    if any(wall.time() != time.min for wall in walls):
        form += " %H:%M"
        if any(wall.second or wall.microsecond for wall in walls):
            form += ":%S"
        if any(map(_is_repeated, walls)):
            form += "%z"
    return " to ".join(f"{wall:{form}}" for wall in walls) + f" {rules}"


def _is_repeated(wall: datetime) -> bool:
    """Whether it lies in the hour that a clock change repeats."""
    return wall.utcoffset() != wall.replace(fold=1 - wall.fold).utcoffset()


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
    """Flatten nested data into pairs of a name and plain text, such as `db.host` and `shop`."""
    if value == {} and not path:
        return []
    children = _children(value, path)
    below = [leaf for name, child in children.items() for leaf in leaves(child, name)]
    return below or [(path, _text(value))]


def _children(value: Any, path: str) -> dict[str, Any]:
    """The parts of a value by their paths. A list of words has none: it is spelled as one text."""
    if isinstance(value, Mapping):
        prefix = f"{path}." if path else ""
        return {f"{prefix}{key}": child for key, child in value.items()}
    if isinstance(value, list) and not all(map(_is_word, value)):
        return {f"{path}[{place}]": child for place, child in enumerate(value)}
    return {}


def stored(text: str) -> str:
    """Spell a stored checkpoint. One that masking has made unreadable is shown as it is."""
    try:
        value = encoding.plain(encoding.decode(text))
    except (ValueError, LookupError, ArithmeticError):
        return text
    return ", ".join(f"{name}: {leaf}" if name else leaf for name, leaf in leaves(value))


def _is_word(value: Any) -> bool:
    return not isinstance(value, (list, Mapping)) and "," not in str(value)


def _text(value: Any) -> str:
    if value in ("", [], {}):
        return "(empty)"
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return "(none)" if value is None else str(value)


FILTERS = (
    leaves,
    stored,
    number,
    counted,
    duration,
    roughly,
    moment,
    minute,
    in_zone,
    exact,
    size,
    piece,
)
