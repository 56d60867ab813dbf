"""The defaults and types of the script's own `Table`, applied to the rows that it writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from etlmanage.feeds import Batch
from etlmanage.targets.sql.load import Load
from etlmanage.writing import documents
from etlmanage.writing.exact import JsonText
from etlmanage.writing.types import UNKNOWN

_OWN_TYPES = (sa.TypeDecorator, sa.Enum, sa.Uuid)
"""Only the script's own `Table` says how these are stored."""


def own_columns(declared: sa.Table | None, only: Sequence[str] | None) -> list[sa.Column[Any]]:
    """Those that need more than the table in the target tells."""
    own = (column for column in (declared.c if declared is not None else ()) if _is_own(column))
    return [column for column in own if only is None or column.name in only]


def as_declared(load: Load, batch: Batch, own: list[sa.Column[Any]]) -> Batch:
    names, columns, types = list(batch.names), list(batch.columns), dict(batch.origin.types)
    for column in own:
        default: Any = column.default
        given = [at for at, name in enumerate(names) if name in (column.key, column.name)]
        if not given and default is not None and not default.is_sequence:
            given = [len(names)]
            names.append(column.name)
            columns.append([_default(load, default) for _ in range(len(batch))])
        dialect = load.connection.dialect
        convert = column.type.dialect_impl(dialect).bind_processor(dialect)
        for at in given:
            names[at] = column.name
            if convert and isinstance(column.type, _OWN_TYPES):
                columns[at] = [_unwrapped(convert(value)) for value in columns[at]]
                types[column.name] = UNKNOWN  # as from a source: text for JSON is a document
    return Batch(names, columns, replace(batch.origin, types=types))


def _is_own(column: sa.Column[Any]) -> bool:
    has_default = getattr(column, "default", None) is not None
    return has_default or isinstance(column.type, _OWN_TYPES) or column.key != column.name


def _default(load: Load, default: Any) -> Any:
    if default.is_clause_element:
        with load.own() as connection:
            return connection.scalar(sa.select(default.arg))
    return default.arg(None) if default.is_callable else default.arg


def _unwrapped(value: Any) -> Any:
    """SQLAlchemy puts documents and bytes into the wrappers of psycopg and psycopg2."""
    kind = type(value).__name__
    if kind in ("Json", "Jsonb"):
        return JsonText(documents.dump(value.obj))
    if kind == "Binary":
        return value.obj if hasattr(value, "obj") else value.adapted
    return value
