"""The types that a script's query declares, applied to the values as the source stores them."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import NullType, TypeEngine

from etlmanage.servers.reads import Reader
from etlmanage.values import documents
from etlmanage.values.exact import ExactTime, JsonText
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import Family

Loader = Callable[[Any], Any]
"""Turns a value as it is stored into the one that is handed on."""

_EMULATED_TYPES = (sa.Boolean, sa.Uuid, sa.Interval, sa.Date, sa.DateTime, sa.Time)
"""A server without such a type holds the values in a form that only these know."""
_LENGTH_WITH_MICROSECONDS = len("2025-01-01 10:00:00.000000")


def loaders(reader: Reader, *, for_script: bool) -> list[Loader | None]:
    """A loader for each column of the result, or None where its values need none.

    The values go to the script, or else straight to `write()`.
    """
    return [
        _loader(reader, index, declared, for_script=for_script)
        for index, declared in enumerate(_declared_types(reader))
    ]


def _declared_types(reader: Reader) -> list[TypeEngine[Any]]:
    """The type that the query declares for each column of the result."""
    selected = list(reader.query.selected_columns)
    names = [getattr(column, "name", None) for column in selected]
    if len(selected) == len(reader.names) and "*" not in names:
        return [column.type for column in selected]
    by_name = {name: column.type for name, column in zip(names, selected, strict=True)}
    return [by_name.get(name, NullType()) for name in reader.names]


def _loader(
    reader: Reader, index: int, declared: TypeEngine[Any], *, for_script: bool
) -> Loader | None:
    """Choose from two steps: to the value that the driver would give, and SQLAlchemy's own."""
    dialect = reader.connection.dialect
    as_driver = reader.as_driver_gives(index)
    process = declared.dialect_impl(dialect).result_processor(dialect, reader.codes[index])
    engines_json_loader = getattr(dialect, "_json_deserializer", None)

    if isinstance(declared, sa.JSON):
        if not for_script:
            return partial(_load_document, JsonText)
        return partial(_load_document, engines_json_loader or documents.load)
    if reader.types[index].family is Family.JSON and as_driver:
        if _parses_json_itself(declared, dialect):
            as_driver = None
        elif engines_json_loader:
            as_driver = engines_json_loader

    if isinstance(declared, _EMULATED_TYPES) and process:
        return _chained(
            as_driver if for_script else None, partial(_process_if_exact, process, declared)
        )
    # The script's own code must see each value, and only a declared hstore is known to be a dict.
    if isinstance(declared, sa.TypeDecorator) or declared.__visit_name__ == "HSTORE":
        return _chained(as_driver, process)
    if not for_script:
        return None
    if isinstance(declared, (sa.Numeric, sa.Float)) and process:
        return partial(_process_number, process)
    if process and (isinstance(declared, sa.ARRAY) or "RANGE" in declared.__visit_name__):
        return _chained(as_driver, partial(_process_unless_text, process))
    return _chained(as_driver, process)


def _chained(first: Loader | None, second: Loader | None) -> Loader | None:
    """A loader that applies both, either of which may be missing. Only the second sees a NULL."""
    if not first and not second:
        return None

    def load(value: Any) -> Any:
        if first and value is not None:
            value = first(value)
        return second(value) if second else value

    return load


def _load_document(load: Loader, value: Any) -> Any:
    return load(value) if isinstance(value, str) else value


def _parses_json_itself(declared: TypeEngine[Any], dialect: sa.Dialect) -> bool:
    """Whether it is a type of the script's, built on a JSON type that expects the text."""
    underlying = getattr(declared, "impl_instance", None)
    if not isinstance(underlying, sa.JSON):
        return False
    return bool(underlying.dialect_impl(dialect).result_processor(dialect, None))


def _process_if_exact(process: Loader, declared: TypeEngine[Any], value: Any) -> Any:
    """Apply SQLAlchemy's processor, unless it would lose something.

    It would wrap a long duration around the clock, take any number for true, and drop nanoseconds.
    """
    if isinstance(declared, sa.Time) and isinstance(value, timedelta) and value.days:
        return value
    if isinstance(declared, sa.Boolean) and value not in (0, 1):
        return value
    try:
        processed = process(value)
    except ValueError:  # SQLite holds any text in such a column
        return value
    if (
        isinstance(processed, datetime)
        and isinstance(value, str)
        and len(value) > _LENGTH_WITH_MICROSECONDS
    ):
        moment = Moment.parse(value)
        if moment and moment.nanosecond:
            return ExactTime.of(processed, moment.nanosecond)
    return processed


def _process_unless_text(process: Loader, value: Any) -> Any:
    """Apply SQLAlchemy's processor, except to what has stayed text as Python has no such value."""
    return value if isinstance(value, str) else process(value)


def _process_number(process: Loader, value: Any) -> Any:
    """Apply SQLAlchemy's processor, without its rounding of a float to the scale or ten places."""
    processed = process(value)
    if isinstance(processed, Decimal) and isinstance(value, (int, float)):
        exact = Decimal(repr(value))
        if processed != exact:
            return exact
    return processed
