"""Converting one value for one column. It keeps its meaning, and gets the form of the family:

    BOOLEAN, INTEGER, DECIMAL, FLOAT    bool, int, Decimal, float
    TEXT, BYTES, BITS, UUID, JSON       str, bytes, BitText, UUID, JsonText
    DATE, TIMESTAMP, INSTANT            date, naive datetime, aware datetime; or text (see `times`)
    TIME, TIME_WITH_ZONE, INTERVAL      time, aware time, timedelta; or text
    ARRAY, STRUCT, MAP                  list (or the server's own text), dict, list of pairs
    OTHER                               str, or an object that the driver may know

A column with an affinity takes int, float, str and bytes too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from etlmanage.model.wording import counted
from etlmanage.values import documents, numbers
from etlmanage.values.exact import Bits, BitText, JsonString, JsonText, as_python_value
from etlmanage.values.rules import ColumnRules, Unfit
from etlmanage.values.spelling import is_multirange, scalar_text
from etlmanage.values.temporal import times
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import DOUBLE, UNKNOWN, ColumnType, Family, integer

_INT64 = integer("", 64)
_DOUBLE = ColumnType(family=Family.FLOAT, precision=DOUBLE, has_infinity=True)
_DATED = (Family.DATE, Family.TIMESTAMP, Family.INSTANT)
_NUMBERS = (Family.INTEGER, Family.DECIMAL, Family.FLOAT)
_UUID_BYTES = 16
_FAMILIES_FOR_DOCUMENTS = (
    Family.JSON,
    Family.TEXT,
    Family.BYTES,
    Family.OTHER,
    Family.ARRAY,
    Family.STRUCT,
    Family.MAP,
)
_NESTED = (Mapping, list, tuple)


def convert(value: Any, column: ColumnType, rules: ColumnRules) -> Any:
    """Give the value the column's form. Raises Unfit."""
    converted = _converted(as_python_value(value), column, rules)
    if converted is None and column.replaces_null:
        raise Unfit(
            "is no value, and the server would store one of its own",
            "Let the column take NULL, or leave it out of the rows.",
        )
    return converted


def _converted(value: Any, column: ColumnType, rules: ColumnRules) -> Any:
    if value is None:
        return None
    if rules.is_copy and type(value) is str and _is_read_as_number(value, column):
        numbers.refuse_code(value)
    if column.affinity:
        return _by_affinity(value, column, rules)
    if isinstance(value, JsonText) and column.family not in _FAMILIES_FOR_DOCUMENTS:
        value = documents.load(value)
        if value is None:
            raise Unfit("is JSON's null, which is not NULL")
    return _BY_FAMILY[column.family](value, column, rules)


def _is_read_as_number(text: str, column: ColumnType) -> bool:
    if column.affinity:
        return column.affinity is not Family.TEXT and _becomes_number(text, column)
    return column.family in _NUMBERS and bool(numbers.NUMBER.fullmatch(text))


def _as_text(value: Any, column: ColumnType, rules: ColumnRules) -> str:
    text = _text_of(value, column)
    _require_storable(text, column)
    if not column.takes_nul and "\0" in text:
        raise Unfit("has a NUL character, which this server's text cannot hold")
    try:
        utf8_bytes = len(text.encode())
    except UnicodeEncodeError:
        raise Unfit("has half of a surrogate pair, which is no character") from None
    if column.encoding and text.encode(column.encoding, "ignore").decode(column.encoding) != text:
        raise Unfit(f"has a character that the column's character set, {column.encoding}, lacks")
    if column.labels is not None and not column.labels.issuperset(_labels_in(text, column)):
        raise Unfit("is none of the column's labels")
    size = utf8_bytes if column.counts_bytes else len(text)
    if column.is_padded:
        size -= len(text) - len(text.rstrip(" "))
    if column.length is not None and size > column.length:
        unit = "bytes" if column.counts_bytes else "characters"
        raise Unfit(f"has {size:,} {unit}, and the column holds {column.length:,}")
    return text


def _labels_in(text: str, column: ColumnType) -> list[str]:
    if not column.is_set:
        return [text]
    return text.split(",") if text else []


def _text_of(value: Any, column: ColumnType) -> str:
    if column.is_set and isinstance(value, (set, frozenset)):
        return ",".join(sorted(map(str, value)))
    if isinstance(value, str):
        return str.__str__(value)  # a plain str, whatever a subclass makes of str()
    if isinstance(value, _NESTED) and not is_multirange(value):
        return documents.dump(value)
    spell = column.spell or scalar_text
    return spell(value)


def _as_bytes(value: Any, column: ColumnType, rules: ColumnRules) -> bytes:
    if column.length == _UUID_BYTES and (isinstance(value, UUID) or rules.is_from_uuid):
        value = _as_uuid(value, column, rules).bytes
    elif isinstance(value, (str, UUID, *_NESTED)):
        value = _as_text(value, UNKNOWN, rules).encode()
    if not isinstance(value, bytes):
        raise Unfit("is no string of bytes")
    _require_storable(value, column)
    if column.length:
        is_too_short = column.is_padded and len(value) < column.length
        if is_too_short or len(value) > column.length:
            raise Unfit(
                f"has {counted(len(value), 'byte')}, and the column holds {column.length:,}"
            )
    return bytes(value)


def _require_storable(value: str | bytes, column: ColumnType) -> None:
    if not value and not column.takes_empty:
        raise Unfit(
            "is empty, which this server would store as NULL",
            "Give NULL in its place, as by NULLIF() in the query or None in the script.",
        )


def _as_uuid(value: Any, column: ColumnType, rules: ColumnRules) -> UUID:
    if isinstance(value, UUID):
        return value
    with suppress(ValueError):
        if isinstance(value, bytes):
            return UUID(bytes=bytes(value))
        if isinstance(value, str):
            return UUID(value.strip())
    raise Unfit("is no UUID")


def _as_json(value: Any, column: ColumnType, rules: ColumnRules) -> JsonText:
    """Make a document of the value.

    A source's text must be a document. A script's is one only if it holds an object or an array.
    """
    if type(value) is str and (rules.is_from_text or value.lstrip().startswith(("{", "["))):
        if documents.is_document(value):
            return JsonText(value)
        if rules.is_from_text:
            raise Unfit("is no JSON document")
    return JsonText(documents.dump(value))


def _as_array(value: Any, column: ColumnType, rules: ColumnRules) -> list[Any] | str:
    element = column.element or UNKNOWN
    items = _parse_if_json(value, "[")
    if isinstance(items, str) and column.reads_text:
        return items
    if not isinstance(items, (list, tuple)):
        raise Unfit("is no array")
    if column.length not in (None, len(items)):
        raise Unfit(f"has {counted(len(items), 'element')}, and the column takes {column.length}")

    def is_dimension(item: Any) -> bool:
        if not column.has_dimensions or not isinstance(item, (list, tuple)):
            return False
        return element.family is not Family.JSON or _has_json_text(item)

    return [convert(item, column if is_dimension(item) else element, rules) for item in items]


def _has_json_text(items: Any) -> bool:
    """Whether a list is a row of a source's documents, and not itself a script's document."""
    return isinstance(items, JsonText) or (
        isinstance(items, list) and any(map(_has_json_text, items))
    )


def _as_struct(value: Any, column: ColumnType, rules: ColumnRules) -> dict[str, Any]:
    struct = _parse_if_json(value, "{")
    if not isinstance(struct, Mapping):
        raise Unfit("is no mapping of fields")
    fields = {name.lower(): (name, kind) for name, kind in column.fields}
    converted = {}
    for given_name in struct:
        name, kind = fields.get(str(given_name).lower(), ("", UNKNOWN))
        if not name or name in converted:
            raise Unfit(f"has a field {given_name!r} for which the column has no place")
        converted[name] = convert(struct[given_name], kind, rules)
    return {name: converted.get(name) for name, _ in column.fields}


def _as_map(value: Any, column: ColumnType, rules: ColumnRules) -> list[tuple[Any, Any]]:
    mapping = _parse_if_json(value, "{")
    pairs = list(mapping.items()) if isinstance(mapping, Mapping) else mapping
    if not isinstance(pairs, (list, tuple)) or not all(map(_is_pair, pairs)):
        raise Unfit("is no mapping")
    keys = [convert(key, column.key or UNKNOWN, rules) for key, _ in pairs]
    if None in keys or len(set(map(repr, keys))) < len(keys):
        raise Unfit("has a key that is NULL, or the same key twice")
    items = (convert(item, column.element or UNKNOWN, rules) for _, item in pairs)
    return list(zip(keys, items, strict=True))


def _is_pair(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and len(item) == 2


def _parse_if_json(value: Any, opening: str) -> Any:
    """Load text that is a document with that opening bracket. Other values stay as they are.

    A server without nested types keeps them as JSON.
    """
    is_text = isinstance(value, str) and not isinstance(value, JsonString)
    if is_text and value.lstrip().startswith(opening) and documents.is_document(value):
        return documents.with_strings_marked(documents.load(value))
    return value


def _as_other(value: Any, column: ColumnType, rules: ColumnRules) -> Any:
    try:
        return _as_text(value, column, rules)
    except Unfit:
        if isinstance(value, (str, *_NESTED)):
            raise
        return value  # the driver may have an adapter for it


def _by_affinity(value: Any, column: ColumnType, rules: ColumnRules) -> Any:
    """Convert for a column that takes any value, and turns what looks like a number into one."""
    if isinstance(value, (time, timedelta)) and column.family is Family.TIME:
        with suppress(Unfit):  # or it is kept whole, as text
            return times.as_time(value, column, rules)
    is_far_instant = rules.is_from_instant and isinstance(value, str) and Moment.parse(value)
    if (isinstance(value, date) or is_far_instant) and column.family in _DATED:
        return times.as_moment(value, column, rules)
    if column.family is Family.JSON:
        value = _as_json(value, column, rules)
    if isinstance(value, bytes) and not isinstance(value, Bits):
        return value
    if column.affinity is Family.TEXT:
        return _as_text(value, column, rules)
    if isinstance(value, float) and math.isnan(value):
        raise Unfit("is NaN, which this server would store as NULL")
    if isinstance(value, (int, float, Bits)) or _becomes_number(value, column):
        return _as_stored_number(value, column, rules)
    return _as_text(value, column, rules)


def _becomes_number(value: Any, column: ColumnType) -> bool:
    if column.affinity is Family.OTHER:
        return False
    if isinstance(value, Decimal):
        return not value.is_nan()
    if isinstance(value, BitText):
        return True
    return isinstance(value, str) and bool(numbers.NUMBER.fullmatch(value))


def _as_stored_number(value: Any, column: ColumnType, rules: ColumnRules) -> int | float:
    number = numbers.exact_decimal(value)
    fits_int64 = numbers.is_whole(number) and -(2**63) <= number < 2**63
    if fits_int64 and column.affinity is not Family.FLOAT and type(value) is not float:
        return numbers.as_integer(number, _INT64, rules)
    return numbers.as_float(value, _DOUBLE, rules)


_BY_FAMILY: dict[Family, Callable[[Any, ColumnType, ColumnRules], Any]] = {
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
