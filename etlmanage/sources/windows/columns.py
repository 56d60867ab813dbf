"""Columns as a script names them."""

from __future__ import annotations

import difflib
from typing import Any

from sqlalchemy import (
    ColumnClause,
    ColumnElement,
    Connection,
    SQLColumnExpression,
    TableClause,
    column,
    inspect,
    select,
    table,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.selectable import NamedFromClause
from sqlalchemy.sql.visitors import iterate, replacement_traverse

from etlmanage.errors import SourceError, UsageError
from etlmanage.sources.windows.names import Name, Qualified, split

ColumnSpec = str | SQLColumnExpression[Any]


def expression(spec: ColumnSpec) -> ColumnElement[Any]:
    """From a SQLAlchemy expression, an ORM attribute, or `[[schema.]table.]column`."""
    if isinstance(spec, str):
        if parts := split(spec):
            return _column_of(*reversed(parts)) if parts[1:] else column(parts[0])
    elif isinstance(found := getattr(spec, "expression", None), ColumnElement):
        return found
    raise UsageError(
        f'{spec!r} is not a column. Write "table.column" or "schema.table.column", or pass a '
        "SQLAlchemy column or expression."
    )


def named_column(spec: ColumnSpec) -> ColumnElement[Any]:
    """For a condition in the script's own query, to which a name must not add a second table."""
    found = expression(spec)
    return Name(found.name, tuple(split(spec)[:-1])) if isinstance(spec, str) else found


def table_of(found: ColumnElement[Any]) -> TableClause | None:
    owner = getattr(found, "table", None)
    return owner if isinstance(owner, TableClause) else None


def detached(found: ColumnElement[Any], of_table: str | None = None) -> ColumnElement[Any]:
    """By names alone. In another process a copy of its table would count as a second table.

    With `of_table`, the columns of other tables stay as they are.
    """

    def by_name(element: Any, **_: Any) -> Any:
        if not isinstance(element, ColumnClause) or not isinstance(element.table, NamedFromClause):
            return None
        if of_table is not None and element.table.name.lower() != of_table.lower():
            return None
        return Qualified(Name(element.table.name), Name(element.name))

    plain: ColumnElement[Any] = replacement_traverse(found, {}, by_name)
    for element in iterate(plain):  # what is built from ORM attributes points to their mapper
        vars(element).pop("_propagate_attrs", None)
    return plain


def as_in_catalog(connection: Connection, typed: ColumnElement[Any]) -> ColumnElement[Any]:
    """The column that a name means, which may have been typed in another letter case."""
    owner = table_of(typed)
    assert owner is not None
    try:
        connection.execute(select(typed).limit(0)).close()
        return typed
    except DBAPIError:
        connection.rollback()
        catalog = inspect(connection)
        schema = owner.schema and _match(owner.schema, catalog.get_schema_names(), "schema")
        tables = catalog.get_table_names(schema) + catalog.get_view_names(schema)
        name = _match(owner.name, tables, "table")
        columns = [one["name"] for one in catalog.get_columns(name, schema)]
        return _column_of(_match(typed.name, columns, f"column of {name}"), name, schema)
    finally:
        connection.rollback()


def _column_of(name: str, owner: str, schema: str | None = None) -> ColumnElement[Any]:
    return table(owner, column(name), schema=schema).c[name]


def _match(typed: str, names: list[str], what: str) -> str:
    alike = [name for name in names if name.lower() == typed.lower()]
    if typed in alike or len(alike) == 1:
        return typed if typed in alike else alike[0]
    close = alike or difflib.get_close_matches(typed, names)
    move = f"Did you mean {' or '.join(map(repr, close))}?" if close else "Check db= and column=."
    raise SourceError(f"The source shows this user no {what} called {typed!r}. {move}")
