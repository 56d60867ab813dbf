"""The defaults and types of the script's own `Table`, applied to the rows that it writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from etlmanage.errors import UsageError
from etlmanage.secrets.error_text import describe
from etlmanage.targets.sql.transactions import Load
from etlmanage.values import documents
from etlmanage.values.exact import JsonText
from etlmanage.values.fitting import Fitter
from etlmanage.values.rows.feeds import Batch
from etlmanage.values.rules import ADVICE_TO_CONVERT
from etlmanage.values.types import UNKNOWN

_OWN_TYPES = (sa.TypeDecorator, sa.Enum, sa.Uuid)
"""Only the script's own `Table` says how these are stored."""


def special_columns(declared: sa.Table | None, only: Sequence[str] | None) -> list[sa.Column[Any]]:
    """List the declared columns that need more than the table in the target tells.

    Such a column has a default in Python, a type of its own, or another name in the rows.
    """
    if declared is None:
        return []
    special = [column for column in declared.c if _is_special(column)]
    if only is None:
        return special
    return [column for column in special if column.name in only]


def names_with_own_types(columns: list[sa.Column[Any]]) -> set[str]:
    """Return both names that the rows may use for each column with a type of its own."""
    names: set[str] = set()
    for column in columns:
        if _is_own_type(column.type):
            names.update((column.key, column.name))
    return names


def as_declared(load: Load, fitter: Fitter, batch: Batch, special: list[sa.Column[Any]]) -> Batch:
    """Apply the defaults, names and types of these columns to the batch."""
    names = list(batch.names)
    columns = list(batch.columns)
    types = dict(batch.source_columns.types)
    for column in special:
        default: Any = column.default
        places = [place for place, name in enumerate(names) if name in (column.key, column.name)]
        if not places and default is not None and not default.is_sequence:
            places = [len(names)]
            names.append(column.name)
            columns.append([_default_value(load, default) for _ in range(len(batch))])
        convert = _converter(load.connection.dialect, column)
        for place in places:
            names[place] = column.name
            if convert is None:
                continue
            converted: list[Any] = []
            try:
                for value in columns[place]:
                    converted.append(convert(value))
            except Exception as error:  # the type is the script's own code
                failed_row = len(converted)
                why = f"its declared type has failed with {describe(error)}"
                raise fitter.refusal(
                    batch, failed_row, column.name, why, ADVICE_TO_CONVERT
                ) from error
            columns[place] = converted
            types[column.name] = UNKNOWN  # as from a source: text for JSON is a document
    return Batch(names, columns, replace(batch.source_columns, types=types))


def _is_special(column: sa.Column[Any]) -> bool:
    has_default = getattr(column, "default", None) is not None
    return has_default or _is_own_type(column.type) or column.key != column.name


def _is_own_type(kind: Any) -> bool:
    if isinstance(kind, sa.ARRAY):
        kind = kind.item_type
    return isinstance(kind, _OWN_TYPES)


def _converter(dialect: sa.Dialect, column: sa.Column[Any]) -> Callable[[Any], Any] | None:
    """Return the function that converts a value as the column's type would, if it has one."""
    kind = column.type
    if isinstance(kind, sa.TypeDecorator) and kind.bind_expression(sa.bindparam("v")) is not None:
        raise UsageError(
            f"The type of {column} converts its values in SQL, which write() cannot do. Convert "
            "them in Python, or insert the rows through connection."
        )
    process = kind.dialect_impl(dialect).bind_processor(dialect)
    if process is None or not _is_own_type(kind):
        return None
    dump_json = getattr(dialect, "_json_serializer", None) or documents.dump
    if isinstance(getattr(kind, "impl_instance", None), sa.JSON):  # a copy gives text
        return lambda value: _unwrapped(process(documents.load_all(value)), dump_json)
    return lambda value: _unwrapped(process(value), dump_json)


def _default_value(load: Load, default: Any) -> Any:
    if default.is_clause_element:
        with load.unguarded() as connection:
            return connection.scalar(sa.select(default.arg))
    return default.arg(None) if default.is_callable else default.arg


def _unwrapped(value: Any, dump_json: Callable[[Any], str]) -> Any:
    """Take a document or bytes out of the wrapper in which SQLAlchemy hands it to psycopg."""
    class_name = type(value).__name__
    if class_name in ("Json", "Jsonb"):
        return JsonText(dump_json(value.obj))
    if class_name == "Binary":  # psycopg has `obj`, and psycopg2 `adapted`
        return value.obj if hasattr(value, "obj") else value.adapted
    return value
