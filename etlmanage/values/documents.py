"""JSON documents, read and written with every digit."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from etlmanage.values.exact import JsonNumber, JsonString, JsonText, as_python_value
from etlmanage.values.rules import Unfit
from etlmanage.values.spelling import scalar_text


def load(text: str) -> Any:
    """Parse a document. What Python cannot read, such as a very deep one, stays text."""
    try:
        value = json.loads(text, parse_float=JsonNumber.of)
    except (ValueError, RecursionError):
        return JsonText(text)
    return JsonString(value) if isinstance(value, str) else value


def load_all(value: Any) -> Any:
    """Load each JsonText in a value, at any depth."""
    if isinstance(value, list):
        return list(map(load_all, value))
    if isinstance(value, dict):
        return {name: load_all(part) for name, part in value.items()}
    return load(value) if isinstance(value, JsonText) else value


def with_strings_marked(loaded: Any) -> Any:
    """Make each string in it a JsonString, so that none is taken for a document's text."""
    if isinstance(loaded, list):
        return list(map(with_strings_marked, loaded))
    if isinstance(loaded, dict):
        return {name: with_strings_marked(part) for name, part in loaded.items()}
    return JsonString(loaded) if type(loaded) is str else loaded


def is_document(text: str) -> bool:
    try:
        # str() takes an integer of any length, and int() refuses NaN and Infinity.
        json.loads(text, parse_int=str, parse_constant=int)
    except (ValueError, RecursionError):
        return False
    return True


def dump(value: Any) -> str:
    """Write a value as JSON, laid out as by `json.dumps`. Raises Unfit."""
    value = as_python_value(value)
    if isinstance(value, JsonText):
        return value
    if isinstance(value, JsonNumber):
        return value.text
    if isinstance(value, Mapping):
        pairs = (f"{_dump_name(name)}: {dump(value[name])}" for name in value)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(dump, value)) + "]"
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, Decimal) or (isinstance(value, float) and not math.isfinite(value)):
        raise Unfit(f"has {value}, for which JSON has no number")
    if isinstance(value, bytes):
        raise Unfit("has bytes, which JSON cannot hold")
    if value is None or isinstance(value, (str, int, float)):
        return json.dumps(value)
    return json.dumps(scalar_text(value))


def _dump_name(name: Any) -> str:
    """Write a member's name, which JSON allows only as a string."""
    text = dump(name)
    return text if text.startswith('"') else json.dumps(text)
