"""One value for one column: with its meaning, in the form that the column's family has.

    BOOLEAN, INTEGER, DECIMAL, FLOAT    bool, int, Decimal, float
    TEXT, BYTES, BITS, UUID, JSON       str, bytes, BitText, UUID, JsonText
    DATE, TIMESTAMP, INSTANT            date, naive datetime, aware datetime; or text (see `times`)
    TIME, TIME_WITH_ZONE, INTERVAL      time, aware time, timedelta; or text
    ARRAY, STRUCT, MAP                  list (or the server's own text), dict, list of pairs
    OTHER                               str, or an object that the driver may know

A column with an affinity takes int, float, str and bytes too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from etlmanage.values import documents, numbers
from etlmanage.values.exact import Bits, BitText, JsonString, JsonText, plain
from etlmanage.values.rules import Leeway, Unfit
from etlmanage.values.spelling import is_multirange, scalar_text
from etlmanage.values.temporal import times
from etlmanage.values.types import DOUBLE, UNKNOWN, ColumnType, Family, integer

_LONG = integer("", 64)
_DOUBLE = ColumnType(family=Family.FLOAT, precision=DOUBLE, has_infinity=True)
_DATED = (Family.DATE, Family.TIMESTAMP, Family.INSTANT)
_UUID_BYTES = 16
_TAKE_DOCUMENTS = (
    Family.JSON,
    Family.TEXT,
    Family.BYTES,
    Family.OTHER,
    Family.ARRAY,
    Family.STRUCT,
    Family.MAP,
)
_NESTED = (Mapping, list, tuple)


def convert(value: Any, to: ColumnType, leeway: Leeway) -> Any:
    """Raises Unfit."""
    converted = _converted(plain(value), to, leeway)
    if converted is None and to.replaces_null:
        raise Unfit(
            "is no value, and the server would store one of its own",
            "Let the column take NULL, or leave it out of the rows.",
        )
    return converted


def _converted(value: Any, to: ColumnType, leeway: Leeway) -> Any:
    if value is None:
        return None
    if to.affinity:
        return _as_any(value, to, leeway)
    if isinstance(value, JsonText) and to.family not in _TAKE_DOCUMENTS:
        value = documents.load(value)
        if value is None:
            raise Unfit("is JSON's null, which is not NULL")
    return _BY_FAMILY[to.family](value, to, leeway)


def _as_text(value: Any, to: ColumnType, leeway: Leeway) -> str:
    text = _text_of(value, to)
    _require_storable(text, to)
    if not to.takes_nul and "\0" in text:
        raise Unfit("has a NUL character, which this server's text cannot hold")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise Unfit("has half of a surrogate pair, which is no character") from None
    if to.encoding and text.encode(to.encoding, "ignore").decode(to.encoding) != text:
        raise Unfit(f"has a character that the column's character set, {to.encoding}, lacks")
    if to.labels is not None and not to.labels.issuperset(_labels_in(text, to)):
        raise Unfit("is none of the column's labels")
    size = size if to.counts_bytes else len(text)
    if to.is_padded:
        size -= len(text) - len(text.rstrip(" "))
    if to.length is not None and size > to.length:
        unit = "bytes" if to.counts_bytes else "characters"
        raise Unfit(f"has {size:,} {unit}, and the column holds {to.length:,}")
    return text


def _labels_in(text: str, to: ColumnType) -> list[str]:
    if not to.is_set:
        return [text]
    return text.split(",") if text else []


def _text_of(value: Any, to: ColumnType) -> str:
    if to.is_set and isinstance(value, (set, frozenset)):
        return ",".join(sorted(map(str, value)))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, _NESTED) and not is_multirange(value):
        return documents.dump(value)
    return (to.spell or scalar_text)(value)


def _as_bytes(value: Any, to: ColumnType, leeway: Leeway) -> bytes:
    if to.length == _UUID_BYTES and (isinstance(value, UUID) or leeway.is_from_uuid):
        value = _as_uuid(value, to, leeway).bytes
    elif isinstance(value, (str, UUID, *_NESTED)):
        value = _as_text(value, UNKNOWN, leeway).encode()
    if not isinstance(value, bytes):
        raise Unfit("is no string of bytes")
    _require_storable(value, to)
    if to.length and (len(value) > to.length or (to.is_padded and len(value) < to.length)):
        raise Unfit(f"has {len(value):,} bytes, and the column holds {to.length:,}")
    return bytes(value)


def _require_storable(value: str | bytes, to: ColumnType) -> None:
    if not value and not to.takes_empty:
        raise Unfit(
            "is empty, which this server would store as NULL",
            "Give NULL in its place, as by NULLIF() in the query or None in the script.",
        )


def _as_uuid(value: Any, to: ColumnType, leeway: Leeway) -> UUID:
    if isinstance(value, UUID):
        return value
    with suppress(ValueError):
        if isinstance(value, bytes):
            return UUID(bytes=bytes(value))
        if isinstance(value, str):
            return UUID(value.strip())
    raise Unfit("is no UUID")


def _as_json(value: Any, to: ColumnType, leeway: Leeway) -> JsonText:
    """A script's text is a document if it holds an object or array. A source's always is."""
    if type(value) is str and (leeway.is_from_text or value.lstrip().startswith(("{", "["))):
        if documents.is_document(value):
            return JsonText(value)
        if leeway.is_from_text:
            raise Unfit("is no JSON document")
    return JsonText(documents.dump(value))


def _as_array(value: Any, to: ColumnType, leeway: Leeway) -> list[Any] | str:
    element, items = to.element or UNKNOWN, _parsed(value, "[")
    if isinstance(items, str) and to.reads_text:
        return items
    if not isinstance(items, (list, tuple)):
        raise Unfit("is no array")
    if to.length not in (None, len(items)):
        raise Unfit(f"has {len(items)} elements, and the column takes {to.length}")

    def is_dimension(item: Any) -> bool:
        if not to.has_dimensions or not isinstance(item, (list, tuple)):
            return False
        return element.family is not Family.JSON or _has_texts(item)

    return [convert(item, to if is_dimension(item) else element, leeway) for item in items]


def _has_texts(items: Any) -> bool:
    """Whether it is a row of documents that a source has given, and not a script's document."""
    return isinstance(items, JsonText) or (isinstance(items, list) and any(map(_has_texts, items)))


def _as_struct(value: Any, to: ColumnType, leeway: Leeway) -> dict[str, Any]:
    if not isinstance(given := _parsed(value, "{"), Mapping):
        raise Unfit("is no mapping of fields")
    fields = {name.lower(): (name, kind) for name, kind in to.fields}
    made = {}
    for given_name in given:
        name, kind = fields.get(str(given_name).lower(), ("", UNKNOWN))
        if not name or name in made:
            raise Unfit(f"has a field {given_name!r} for which the column has no place")
        made[name] = convert(given[given_name], kind, leeway)
    return {name: made.get(name) for name, _ in to.fields}


def _as_map(value: Any, to: ColumnType, leeway: Leeway) -> list[tuple[Any, Any]]:
    given = _parsed(value, "{")
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, (list, tuple)) or not all(map(_is_pair, pairs)):
        raise Unfit("is no mapping")
    keys = [convert(key, to.key or UNKNOWN, leeway) for key, _ in pairs]
    if None in keys or len(set(map(repr, keys))) < len(keys):
        raise Unfit("has a key that is NULL, or the same key twice")
    items = (convert(item, to.element or UNKNOWN, leeway) for _, item in pairs)
    return list(zip(keys, items, strict=True))


def _is_pair(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and len(item) == 2


def _parsed(value: Any, opening: str) -> Any:
    """A server without nested types keeps them as JSON."""
    is_text = isinstance(value, str) and not isinstance(value, JsonString)
    if is_text and value.lstrip().startswith(opening) and documents.is_document(value):
        return documents.with_strings_marked(documents.load(value))
    return value


def _as_other(value: Any, to: ColumnType, leeway: Leeway) -> Any:
    try:
        return _as_text(value, to, leeway)
    except Unfit:
        if isinstance(value, (str, *_NESTED)):
            raise
        return value  # the driver may have an adapter for it


def _as_any(value: Any, to: ColumnType, leeway: Leeway) -> Any:
    """For a column that takes any value, and turns what looks like a number into one."""
    is_dated = isinstance(value, date) and to.family in _DATED
    is_clock = isinstance(value, time) and to.family is Family.TIME
    if is_clock or (isinstance(value, timedelta) and to.family is Family.TIME):
        with suppress(Unfit):  # or it is kept whole, as text
            return times.as_time(value, to, leeway)
    if is_dated:
        return times.as_moment(value, to, leeway)
    if to.family is Family.JSON:
        value = _as_json(value, to, leeway)
    if isinstance(value, bytes) and not isinstance(value, Bits):
        return value
    if to.affinity is Family.TEXT:
        return _as_text(value, to, leeway)
    if isinstance(value, float) and value != value:
        raise Unfit("is NaN, which this server would store as NULL")
    if isinstance(value, (int, float, Bits)) or _becomes_number(value, to):
        return _as_stored_number(value, to, leeway)
    return _as_text(value, to, leeway)


def _becomes_number(value: Any, to: ColumnType) -> bool:
    if to.affinity is Family.OTHER:
        return False
    if isinstance(value, Decimal):
        return not value.is_nan()
    return isinstance(value, BitText) or (
        isinstance(value, str) and bool(numbers.NUMBER.fullmatch(value))
    )


def _as_stored_number(value: Any, to: ColumnType, leeway: Leeway) -> int | float:
    number = numbers.exactly(value)
    is_long = numbers.is_whole(number) and -(2**63) <= number < 2**63
    if is_long and to.affinity is not Family.FLOAT and type(value) is not float:
        return numbers.as_integer(number, _LONG, leeway)
    return numbers.as_float(value, _DOUBLE, leeway)


_BY_FAMILY: dict[Family, Callable[[Any, ColumnType, Leeway], Any]] = {
    Family.BOOLEAN: numbers.as_boolean,
    Family.INTEGER: numbers.as_integer,
    Family.DECIMAL: numbers.as_decimal,
    Family.FLOAT: numbers.as_float,
    Family.BITS: numbers.as_bits,
    Family.TEXT: _as_text,
    Family.BYTES: _as_bytes,
    Family.UUID: _as_uuid,
    Family.JSON: _as_json,
    **dict.fromkeys(_DATED, times.as_moment),
    Family.TIME: times.as_time,
    Family.TIME_WITH_ZONE: times.as_time,
    Family.INTERVAL: times.as_interval,
    Family.ARRAY: _as_array,
    Family.STRUCT: _as_struct,
    Family.MAP: _as_map,
    Family.OTHER: _as_other,
}
