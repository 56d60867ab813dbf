"""Instants inside arrays, structs and maps, which a server gives in its session's zone."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from etlmanage.values.exact import as_mapping
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import ColumnType, Family


def in_utc(value: Any, kind: ColumnType) -> Any:
    """Move each instant in a value of that type to UTC, so that the value has one text."""
    if value is None or not kind.contains(Family.INSTANT):
        return value
    if kind.key and kind.element:
        pairs = value.items() if isinstance(value, Mapping) else value
        return as_mapping([(in_utc(k, kind.key), in_utc(v, kind.element)) for k, v in pairs])
    if kind.fields:
        return {name: in_utc(value[name], field) for name, field in kind.fields}
    if isinstance(value, list):  # also a further dimension, in an element's place
        return [in_utc(item, kind.element or kind) for item in value]
    moment = Moment.of(value) if isinstance(value, datetime) else Moment.parse(value)
    return moment.at_offset_zero().as_datetime() if moment else value
