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
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_KEY, MAX_VALUE, checked_length

_TAG = "$type"
"""The key under which a JSON object names the type of its "value"."""


@frozen
class _TaggedType:
    """A type that JSON lacks, and how a value of it is stored."""

    python_type: type
    to_json: Callable[[Any], Any]
    from_json: Callable[[Any], Any]


# By tag, in order of matching: a datetime is a date too.
_TAGGED_TYPES = {
    "datetime": _TaggedType(
        python_type=datetime,
        to_json=lambda moment: moment.isoformat(),
        from_json=datetime.fromisoformat,
    ),
    "date": _TaggedType(python_type=date, to_json=date.isoformat, from_json=date.fromisoformat),
    "time": _TaggedType(python_type=time, to_json=time.isoformat, from_json=time.fromisoformat),
    "timedelta": _TaggedType(
        python_type=timedelta,
        to_json=lambda length: length // timedelta.resolution,
        from_json=lambda microseconds: timedelta(microseconds=microseconds),
    ),
    "decimal": _TaggedType(python_type=Decimal, to_json=str, from_json=Decimal),
    "uuid": _TaggedType(python_type=UUID, to_json=str, from_json=UUID),
    "bytes": _TaggedType(python_type=bytes, to_json=bytes.hex, from_json=bytes.fromhex),
    "tuple": _TaggedType(
        python_type=tuple, to_json=lambda items: [_tagged(item) for item in items], from_json=tuple
    ),
    "dict": _TaggedType(
        python_type=Mapping,
        to_json=lambda mapping: [[_tagged(key), _tagged(item)] for key, item in mapping.items()],
        from_json=dict,
    ),
}


def _tagged(value: Any) -> Any:
    """The value in JSON's types, with a tag on each part of another type. Raises TypeError."""
    if value is None or isinstance(value, (str, bool, int)):
        return value
    if isinstance(value, Integral):  # NumPy's, as pandas returns them
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != _TAG for key in value):
        return {key: _tagged(item) for key, item in value.items()}
    if getattr(value, "nanosecond", 0):  # a position cut short would read rows again
        raise TypeError("a timestamp with nanoseconds")
    for tag, tagged_type in _TAGGED_TYPES.items():
        if isinstance(value, tagged_type.python_type):
            return {_TAG: tag, "value": tagged_type.to_json(value)}
    raise TypeError(f"a {type(value).__name__}")


def _untagged(json_object: dict[str, Any]) -> Any:
    if _TAG not in json_object:
        return json_object
    return _TAGGED_TYPES[json_object[_TAG]].from_json(json_object["value"])


def encode(value: Any, what: str, limit: int = MAX_VALUE) -> str:
    """JSON that `decode` turns back into an equal value. Raises UsageError if there is none."""
    try:
        text = json.dumps(_tagged(value))
    except (TypeError, RecursionError) as error:
        unstorable = error if isinstance(error, TypeError) else "a reference to itself"
        raise UsageError(
            f"{what} cannot be stored as JSON: it holds {unstorable}. Use JSON types, dates and "
            "times, decimals, UUIDs, bytes or tuples."
        ) from None
    return checked_length(text, what, limit)


def can_encode(value: Any) -> bool:
    try:
        _tagged(value)
    except TypeError:
        return False
    return True


def decode(text: str | None) -> Any:
    return None if text is None else json.loads(text, object_hook=_untagged)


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
        plain_key = plain(key)
    except TypeError as error:
        raise UsageError(f"{what} is {error}. Use text, numbers, dates or tuples.") from None
    if plain_key is None or plain_key == "" or key != key:  # NaN and NaT differ from themselves
        raise UsageError(f"{what} is {key!r}, which identifies nothing. Give it a value.")
    text = plain_key if isinstance(plain_key, str) else json.dumps(plain_key, sort_keys=True)
    return checked_length(text, what, MAX_KEY)


def digest(*parts: str | None) -> str:
    """A fixed-width stand-in for text, which every database indexes and compares exactly."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]
