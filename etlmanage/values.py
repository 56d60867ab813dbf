"""How users' values become stored text: typed JSON, digests, and the limits on their size."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any
from uuid import UUID

from etlmanage.errors import UsageError

MASK = "***"
MAX_NAME = 500
MAX_WORK_ITEM = 1024
MAX_KEY = 4096
MAX_PARAMS = 64 * 1024
MAX_VALUE = 1024 * 1024
MAX_MESSAGE = 2000
MAX_TRACEBACK = 60_000
MAX_INTEGER = 2**63 - 1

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


def within(text: str, what: str, limit: int) -> str:
    if len(text) > limit:
        raise UsageError(
            f"{what} has {len(text):,} characters, and the limit is {limit:,}. "
            "Keep the data elsewhere and pass a reference to it."
        )
    return text


def checked_name(name: object, what: str, limit: int = MAX_NAME) -> str:
    """A name that reads the same in a terminal, a URL and every database."""
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"{what} must be text that is not empty, not {name!r}. Give it a name.")
    if len(name) > limit:
        raise UsageError(f"{what} has {len(name):,} characters. Shorten it to {limit:,}.")
    if name != name.strip() or not name.isprintable():
        raise UsageError(f"{what} {name!r} has outer spaces or control characters. Remove them.")
    return name


def positive(number: object, what: str) -> int:
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {number!r}.")
    return int(number)


def digest(*parts: str | None) -> str:
    """A fixed-width stand-in for text, which every database indexes and compares exactly."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


def storable(text: str, limit: int | None = None) -> str:
    """`text` without what a database rejects (NUL, lone surrogates), cut in the middle to fit."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if limit is None or len(text) <= limit:
        return text
    half = (limit - 5) // 2
    return f"{text[:half]} ... {text[-half:]}"


def blank(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Mask all spans at once: masking one secret first could hide the name that shows another."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join(parts) + text[done:]


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def with_field_names(value: Any) -> Any:
    """A named tuple, such as SQLAlchemy's URL, as a dict: its fields say which is the password."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: with_field_names(item) for key, item in value.items()}
    return list(map(with_field_names, value)) if isinstance(value, (list, tuple)) else value


def reason(text: object, what: str = "A skip") -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"{what} needs a reason, for whoever reads the ledger later.")
    return text


def counted(number: int, noun: str) -> str:
    """Such as "1 row" and "1,200 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what a mistyped name may have meant."""
    import difflib

    names = {one.lower(): one for one in known}
    close = difflib.get_close_matches(name.lower(), names, 1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""
