"""Columns as a script names them."""

from __future__ import annotations

from typing import Any

from sqlalchemy import ColumnClause, ColumnElement, TableClause, column, table

from etlmanage.errors import UsageError

ColumnSpec = str | ColumnElement[Any]


def expression(spec: ColumnSpec) -> ColumnElement[Any]:
    """From a SQLAlchemy expression, an ORM attribute, or `[[schema.]table.]column`."""
    if isinstance(spec, str):
        *owner, name = parts = spec.split(".")
        if len(parts) <= 3 and all(parts):
            bare: ColumnClause[Any] = column(name)
            schema = owner[0] if len(owner) == 2 else None
            return table(owner[-1], bare, schema=schema).c[name] if owner else bare
    elif isinstance(found := getattr(spec, "expression", None), ColumnElement):
        return found
    raise UsageError(
        f'{spec!r} is not a column. Write "table.column" or "schema.table.column", or pass a '
        "SQLAlchemy column or expression."
    )


def named_column(spec: ColumnSpec) -> ColumnElement[Any]:
    """For a condition in the script's own query, to which a name must not add a second table."""
    found = expression(spec)
    return column(found.name) if isinstance(spec, str) else found


def table_of(found: ColumnElement[Any]) -> TableClause | None:
    owner = getattr(found, "table", None)
    return owner if isinstance(owner, TableClause) else None
