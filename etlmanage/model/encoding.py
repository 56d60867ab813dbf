"""How users' keys, positions and results become stored text: typed JSON, and digests."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any
from uuid import UUID

from etlmanage.errors import UsageError
from etlmanage.model.limits import MAX_KEY, MAX_VALUE, within

_TAG = "$type"
# In order of matching: a datetime is a date too.
_TAGGED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime, lambda v: v.isoformat(), lambda v: datetime.fromisoformat(v)),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda v: v // timedelta.resolution, lambda v: timedelta(0, 0, v)),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "tuple": (tuple, lambda v: [_tagged(item) for item in v], tuple),
    "dict": (Mapping, lambda v: [[_tagged(k), _tagged(x)] for k, x in v.items()], dict),
}


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, (str, bool, int)):
        return value
    if isinstance(value, Integral):  # NumPy's, as pandas returns them
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(k, str) and k != _TAG for k in value):
        return {key: _tagged(item) for key, item in value.items()}
    if getattr(value, "nanosecond", 0):  # a position cut short would read rows again
        raise TypeError("a timestamp with nanoseconds")
    for tag, (kind, write, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {_TAG: tag, "value": write(value)}
    raise TypeError(f"a {type(value).__name__}")


def encode(value: Any, what: str, limit: int = MAX_VALUE) -> str:
    """JSON that `decode` turns back into an equal value. Raises UsageError if there is none."""
    try:
        text = json.dumps(_tagged(value))
    except (TypeError, RecursionError) as error:
        found = error if isinstance(error, TypeError) else "a reference to itself"
        raise UsageError(
            f"{what} cannot be stored as JSON: it holds {found}. Use JSON types, dates and "
            "times, decimals, UUIDs, bytes or tuples."
        ) from None
    return within(text, what, limit)


def can_encode(value: Any) -> bool:
    try:
        _tagged(value)
    except TypeError:
        return False
    return True


def decode(text: str | None) -> Any:
    def untag(found: dict[str, Any]) -> Any:
        return _TAGGED[found[_TAG]][2](found["value"]) if _TAG in found else found

    return None if text is None else json.loads(text, object_hook=untag)


def plain(value: Any) -> Any:
    """`value` in JSON types alone, so that a date and its ISO text name the same work."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(timezone.utc).isoformat()
    if isinstance(value, float) and value.is_integer():  # what pandas makes of ids beside a gap
        return int(value)
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, (PurePath, Decimal, UUID, timedelta)):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return _tagged(value)


def key_text(key: Any, what: str) -> str:
    """The text that identifies a key. 7 and "7" are one key, as they are to a person."""
    try:
        simple = plain(key)
    except TypeError as error:
        raise UsageError(f"{what} is {error}. Use text, numbers, dates or tuples.") from None
    if simple is None or simple == "" or key != key:  # NaN, NaT
        raise UsageError(f"{what} is {key!r}, which identifies nothing. Give it a value.")
    text = simple if isinstance(simple, str) else json.dumps(simple, sort_keys=True)
    return within(text, what, MAX_KEY)


def digest(*parts: str | None) -> str:
    """A fixed-width stand-in for text, which every database indexes and compares exactly."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]
