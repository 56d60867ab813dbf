"""The defaults and types of the script's own `Table`, applied to the rows that it writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from etlmanage.errors import UsageError
from etlmanage.secrets.error_text import describe
from etlmanage.targets.sql.load import Load
from etlmanage.values import documents
from etlmanage.values.exact import JsonText
from etlmanage.values.fitting import Fitter
from etlmanage.values.rows.feeds import Batch
from etlmanage.values.rules import CONVERT
from etlmanage.values.types import UNKNOWN

_OWN_TYPES = (sa.TypeDecorator, sa.Enum, sa.Uuid)
"""Only the script's own `Table` says how these are stored."""


def own_columns(declared: sa.Table | None, only: Sequence[str] | None) -> list[sa.Column[Any]]:
    """Those that need more than the table in the target tells."""
    own = (column for column in (declared.c if declared is not None else ()) if _is_own(column))
    return [column for column in own if only is None or column.name in only]


def names_with_own_types(own: list[sa.Column[Any]]) -> set[str]:
    typed = (column for column in own if _is_own_type(column.type))
    return {name for column in typed for name in (column.key, column.name)}


def as_declared(load: Load, fitter: Fitter, batch: Batch, own: list[sa.Column[Any]]) -> Batch:
    names, columns, types = list(batch.names), list(batch.columns), dict(batch.origin.types)
    for column in own:
        default: Any = column.default
        given = [at for at, name in enumerate(names) if name in (column.key, column.name)]
        if not given and default is not None and not default.is_sequence:
            given = [len(names)]
            names.append(column.name)
            columns.append([_default(load, default) for _ in range(len(batch))])
        convert = _converter(load.connection.dialect, column)
        for at in given:
            names[at] = column.name
            if convert:
                values: list[Any] = []
                try:
                    for value in columns[at]:
                        values.append(convert(value))
                except Exception as error:  # the type is the script's own code
                    why = f"its declared type has failed with {describe(error)}"
                    raise fitter.refusal(batch, len(values), column.name, why, CONVERT) from error
                columns[at] = values
                types[column.name] = UNKNOWN  # as from a source: text for JSON is a document
    return Batch(names, columns, replace(batch.origin, types=types))


def _is_own(column: sa.Column[Any]) -> bool:
    has_default = getattr(column, "default", None) is not None
    return has_default or _is_own_type(column.type) or column.key != column.name


def _is_own_type(kind: Any) -> bool:
    return isinstance(kind.item_type if isinstance(kind, sa.ARRAY) else kind, _OWN_TYPES)


def _converter(dialect: sa.Dialect, column: sa.Column[Any]) -> Callable[[Any], Any] | None:
    kind = column.type
    if isinstance(kind, sa.TypeDecorator) and kind.bind_expression(sa.bindparam("v")) is not None:
        raise UsageError(
            f"The type of {column} converts its values in SQL, which write() cannot do. Convert "
            "them in Python, or insert the rows through connection."
        )
    process = kind.dialect_impl(dialect).bind_processor(dialect)
    if process is None or not _is_own_type(kind):
        return None
    dump = getattr(dialect, "_json_serializer", None) or documents.dump
    if isinstance(getattr(kind, "impl_instance", None), sa.JSON):  # a copy gives text
        return lambda value: _unwrapped(process(documents.load_all(value)), dump)
    return lambda value: _unwrapped(process(value), dump)


def _default(load: Load, default: Any) -> Any:
    if default.is_clause_element:
        with load.own() as connection:
            return connection.scalar(sa.select(default.arg))
    return default.arg(None) if default.is_callable else default.arg


def _unwrapped(value: Any, dump: Callable[[Any], str]) -> Any:
    """SQLAlchemy puts documents and bytes into the wrappers of psycopg and psycopg2."""
    kind = type(value).__name__
    if kind in ("Json", "Jsonb"):
        return JsonText(dump(value.obj))
    if kind == "Binary":
        return value.obj if hasattr(value, "obj") else value.adapted
    return value
