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
from sqlalchemy.exc import CompileError, DBAPIError
from sqlalchemy.sql.selectable import NamedFromClause
from sqlalchemy.sql.visitors import iterate, replacement_traverse

from etlmanage.errors import SourceError, UsageError
from etlmanage.sources.column_names import ColumnName, QualifiedName, split_name

ColumnSpec = str | SQLColumnExpression[Any]


def expression(spec: ColumnSpec) -> ColumnElement[Any]:
    """The column for a SQLAlchemy expression, an ORM attribute, or `[[schema.]table.]column`."""
    if isinstance(spec, str):
        match split_name(spec):
            case [name]:
                return column(name)
            case [table_name, name]:
                return _table_column(name, table_name, schema=None)
            case [schema, table_name, name]:
                return _table_column(name, table_name, schema=schema)
    else:
        element = getattr(spec, "expression", None)
        if isinstance(element, ColumnElement):
            return element
    raise UsageError(
        f'{spec!r} is not a column. Write "table.column" or "schema.table.column", or pass a '
        "SQLAlchemy column or expression."
    )


def named_column(spec: ColumnSpec) -> ColumnElement[Any]:
    """The column for a condition in the script's own query, where a name must add no table."""
    element = expression(spec)
    if not isinstance(spec, str):
        return element
    *owner, _ = split_name(spec)
    return ColumnName(element.name, tuple(owner))


def table_of(element: ColumnElement[Any]) -> TableClause | None:
    """The table of a plain column. None for an expression, or a column of an alias."""
    owner = getattr(element, "table", None)
    return owner if isinstance(owner, TableClause) else None


def as_text(element: ColumnElement[Any]) -> str:
    """A column or expression as SQL in lower case and without quotes, which identifies it."""
    try:
        text = str(element.compile(compile_kwargs={"literal_binds": True}))
    except CompileError:
        text = str(element)
    return text.replace('"', "").lower()


def detached(original: ColumnElement[Any], of_table: str | None = None) -> ColumnElement[Any]:
    """A copy of the expression that refers to its columns by names alone.

    In another process, a copy of their table would count as a second table. With `of_table`, the
    columns of other tables stay as they are.
    """

    def by_name(element: Any, **_: Any) -> Any:
        if not isinstance(element, ColumnClause) or not isinstance(element.table, NamedFromClause):
            return None
        if of_table is not None and str(element.table.name).lower() != str(of_table).lower():
            return None
        return QualifiedName(ColumnName(element.table.name), ColumnName(element.name))

    copy: ColumnElement[Any] = replacement_traverse(original, {}, by_name)
    for element in iterate(copy):  # what is built from ORM attributes points to their mapper
        vars(element).pop("_propagate_attrs", None)
    return copy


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
        schema = owner.schema
        if schema:
            schema = _match(schema, catalog.get_schema_names(), "schema")
        tables = catalog.get_table_names(schema) + catalog.get_view_names(schema)
        table_name = _match(owner.name, tables, "table")
        columns = [listed["name"] for listed in catalog.get_columns(table_name, schema)]
        name = _match(typed.name, columns, f"column of {table_name}")
        return _table_column(name, table_name, schema=schema)
    finally:
        connection.rollback()


def _table_column(name: str, table_name: str, *, schema: str | None) -> ColumnElement[Any]:
    return table(table_name, column(name), schema=schema).c[name]


def _match(typed: str, names: list[str], what: str) -> str:
    """The one of these names that was meant. Raises SourceError if there is none, or several."""
    if typed in names:
        return typed
    in_other_case = [name for name in names if name.lower() == typed.lower()]
    if len(in_other_case) == 1:
        return in_other_case[0]
    similar = in_other_case or difflib.get_close_matches(typed, names)
    if similar:
        advice = f"Did you mean {' or '.join(map(repr, similar))}?"
    else:
        advice = "Check db= and column=."
    raise SourceError(f"The source shows this user no {what} called {typed!r}. {advice}")
