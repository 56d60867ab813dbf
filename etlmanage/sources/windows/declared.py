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
_OF_STORAGE = (sa.Boolean, sa.Uuid, sa.Interval, sa.Date, sa.DateTime, sa.Time)
"""A server without such a type holds the values in a form that only these know."""
_TO_MICROSECONDS = len("2025-01-01 10:00:00.000000")


def loaders(reader: Reader, *, for_script: bool) -> list[Loader | None]:
    """For each column, if its values need one."""
    return [
        _loader(reader, place, kind, for_script=for_script)
        for place, kind in enumerate(_declared(reader))
    ]


def _declared(reader: Reader) -> list[TypeEngine[Any]]:
    selected = list(reader.query.selected_columns)
    names = [getattr(column, "name", None) for column in selected]
    if len(selected) == len(reader.names) and "*" not in names:
        return [column.type for column in selected]
    by_name = {name: column.type for name, column in zip(names, selected, strict=True)}
    return [by_name.get(name, NullType()) for name in reader.names]


def _loader(
    reader: Reader, place: int, kind: TypeEngine[Any], *, for_script: bool
) -> Loader | None:
    dialect, as_driver = reader.connection.dialect, reader.as_driver_gives(place)
    process = kind.dialect_impl(dialect).result_processor(dialect, reader.codes[place])
    load = getattr(dialect, "_json_deserializer", None)  # the Engine's own
    if isinstance(kind, sa.JSON):
        return partial(_document, (load or documents.load) if for_script else JsonText)
    if reader.types[place].family is Family.JSON and as_driver:
        if _loads_documents(kind, dialect):
            as_driver = None
        elif load:
            as_driver = load
    if isinstance(kind, _OF_STORAGE) and process:
        return _in_turn(as_driver if for_script else None, partial(_if_exact, process, kind))
    # The script's own code must see each value, and only a declared hstore is known to be a dict.
    if isinstance(kind, sa.TypeDecorator) or kind.__visit_name__ == "HSTORE":
        return _in_turn(as_driver, process)
    if not for_script:
        return None
    if isinstance(kind, (sa.Numeric, sa.Float)) and process:
        return partial(_number, process)
    if process and (isinstance(kind, sa.ARRAY) or "RANGE" in kind.__visit_name__):
        return _in_turn(as_driver, partial(_unless_text, process))
    return _in_turn(as_driver, process)


def _in_turn(first: Loader | None, second: Loader | None) -> Loader | None:
    def both(value: Any) -> Any:
        value = first(value) if first and value is not None else value
        return second(value) if second else value

    return both if first or second else None


def _document(load: Loader, value: Any) -> Any:
    return load(value) if isinstance(value, str) else value


def _loads_documents(kind: TypeEngine[Any], dialect: sa.Dialect) -> bool:
    """Whether it is the script's type over one of SQLAlchemy's that expects the text."""
    below = getattr(kind, "impl_instance", None)
    return isinstance(below, sa.JSON) and bool(
        below.dialect_impl(dialect).result_processor(dialect, None)
    )


def _if_exact(process: Loader, kind: TypeEngine[Any], value: Any) -> Any:
    """SQLAlchemy would wrap a long duration around the clock, and take any number for true."""
    if isinstance(kind, sa.Time) and isinstance(value, timedelta) and value.days:
        return value
    if isinstance(kind, sa.Boolean) and value not in (0, 1):
        return value
    try:
        made = process(value)
    except ValueError:  # SQLite holds any text in such a column
        return value
    if isinstance(made, datetime) and isinstance(value, str) and len(value) > _TO_MICROSECONDS:
        moment = Moment.parse(value)
        return ExactTime.of(made, moment.nanosecond) if moment and moment.nanosecond else made
    return made


def _unless_text(process: Loader, value: Any) -> Any:
    """What Python has no value for has stayed text."""
    return value if isinstance(value, str) else process(value)


def _number(process: Loader, value: Any) -> Any:
    """SQLAlchemy would round a float to the scale, or to ten places."""
    made = process(value)
    if (
        isinstance(made, Decimal)
        and isinstance(value, (int, float))
        and made != Decimal(repr(value))
    ):
        return Decimal(repr(value))
    return made
