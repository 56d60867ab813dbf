"""A column that a script names in text, as part of a query that the script writes itself."""

# ruff: noqa: SLF001 (SQLAlchemy has no public way to these parts of a statement)
from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from sqlalchemy import (
    Alias,
    ColumnClause,
    Select,
    Table,
    TableClause,
    TextClause,
    quoted_name,
    table,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.sql.selectable import NamedFromClause
from sqlalchemy.sql.visitors import InternalTraversal

from etlmanage.servers import server_named

_QUOTED = r'"(?:[^"]|"")+"|`(?:[^`]|``)+`'
_PART = rf'\s*({_QUOTED}|[^.\s"`][^.]*?)\s*'
_WORD = rf"(?:{_QUOTED}|[\w$]+)"
_NO_ALIAS = "on|using|join|inner|left|right|full|cross|natural|straight_join|use|force|ignore"
_FROM_ITEM = re.compile(
    rf"(?:^|,|join\b)\s*(?:{_WORD}\.)*({_WORD})(?:\s+(?:as\s+)?(?!(?:{_NO_ALIAS})\b)({_WORD}))?",
    re.IGNORECASE,
)
"""A table in the text after FROM. The groups are its name and its alias."""
_STRING_OR_COMMENT = re.compile(r"'[^']*'|--.*|/\*(?s:.*?)\*/")
_INNERMOST_PARENTHESES = re.compile(r"\([^()]*\)")


def split_name(text: str) -> list[str]:
    """The parts of `[[schema.]table.]column`, without their quotes. Empty if it is no such name."""
    match = re.fullmatch(rf"{_PART}(?:\.{_PART})?(?:\.{_PART})?", text)
    if match is None:
        return []
    return [_unquoted(part) for part in match.groups() if part]


def _is_quoted(name: str) -> bool:
    return name[0] in '"`'


def _unquoted(name: str) -> str:
    if not _is_quoted(name):
        return name
    quote = name[0]
    return name[1:-1].replace(quote + quote, quote)


class ColumnName(ColumnClause[Any]):
    """A column's name, which adds no table to the query.

    The query may read `owner` under an alias, or read a copy in its place. So the name stands
    alone, unless the query reads several tables of which one is `owner`.
    """

    inherit_cache = True
    _traverse_internals = [  # noqa: RUF012 (SQLAlchemy's key for compiled statements)
        *ColumnClause._traverse_internals,
        ("owner", InternalTraversal.dp_plain_obj),
    ]

    def __init__(self, name: str, owner: tuple[str, ...] = ()) -> None:
        super().__init__(name)
        self.owner = owner
        """The table's name, after its schema's if that was given."""


class QualifiedName(FunctionElement[Any]):
    """`table.column` from two names, which adds no table to the query either."""

    inherit_cache = True


@compiles(QualifiedName)
def _compile_qualified(element: QualifiedName, compiler: SQLCompiler, **options: Any) -> str:
    return ".".join(compiler.process(name, **options) for name in element.clauses)


@compiles(ColumnName)
def _compile_name(element: ColumnName, compiler: SQLCompiler, **options: Any) -> str:
    servers_spelling = server_named(compiler.dialect.name).quoted(element.name)
    owner = _owner_in_statement(element, compiler)
    if owner is None:
        return servers_spelling or compiler.visit_column(element, **options)
    quote = True if servers_spelling else None  # with None, SQLAlchemy quotes where it must
    column: ColumnClause[Any] = ColumnClause(quoted_name(element.name, quote))
    column.table = owner
    return compiler.process(column)


def _owner_in_statement(element: ColumnName, compiler: SQLCompiler) -> NamedFromClause | None:
    """The column's table as the statement calls it. None if the name is to stand alone."""
    if not element.owner or not compiler.stack:
        return None
    statement = compiler.stack[-1]
    froms: Iterable[Any] = statement["asfrom_froms"]
    tables = [item for item in froms if isinstance(item, NamedFromClause)]
    tables += _tables_in_text(statement["selectable"])
    if len(tables) < 2:
        return None
    candidates = _possible_owners(element, tables)
    if len(candidates) != 1:
        return None
    [owner] = candidates
    if isinstance(owner, Table) and not _columns_called(owner, element.name.lower()):
        return None  # a namesake in the target, beside a table that has the column
    return owner


def _possible_owners(element: ColumnName, tables: list[NamedFromClause]) -> list[NamedFromClause]:
    """The tables that have the owner's name, or else the aliases and subqueries that read it."""
    table_name = element.owner[-1].lower()
    schema = element.owner[0].lower() if len(element.owner) > 1 else ""
    namesakes = [item for item in tables if str(item.name).lower() == table_name]
    if len(namesakes) > 1:
        namesakes = [item for item in namesakes if str(item.schema or "").lower() == schema]
    if namesakes:
        return namesakes
    return [item for item in tables if _stands_for(item, table_name, element.name.lower())]


def _stands_for(item: NamedFromClause, table_name: str, column_name: str) -> bool:
    """Whether an alias or a subquery stands for that table, as far as that column goes."""
    origins: list[object] = []
    if isinstance(item, Alias):
        origins.append(item.element)
    else:
        for column in _columns_called(item, column_name):
            origins += [getattr(base, "table", None) for base in column.base_columns]
    return any(
        isinstance(origin, TableClause) and str(origin.name).lower() == table_name
        for origin in origins
    )


def _columns_called(item: NamedFromClause, name: str) -> list[Any]:
    return [column for column in item.c if str(getattr(column, "name", "")).lower() == name]


def _tables_in_text(statement: object) -> list[NamedFromClause]:
    """The tables of a FROM that is written as text. A misreading makes the server object."""
    if not isinstance(statement, Select):
        return []
    tables: list[NamedFromClause] = []
    for part in statement._raw_columns:  # as in select(text("a, b FROM orders"))
        if isinstance(part, TextClause):
            has_from, from_list = _after_from(part.text)
            if has_from:
                tables += _parse_tables(from_list)
    for item in statement._from_obj:
        if isinstance(item, TextClause):
            _, from_list = _after_from(item.text)
            tables += _parse_tables(from_list)
    return tables


def _after_from(sql: str) -> tuple[bool, str]:
    """Whether the text has a FROM of its own, and what follows that, or else all of the text.

    Strings, comments and all that is in parentheses are taken out.
    """
    sql = _STRING_OR_COMMENT.sub(" ", sql)
    while _INNERMOST_PARENTHESES.search(sql):
        sql = _INNERMOST_PARENTHESES.sub(" subquery ", sql)
    parts = re.split(r"(?i)\bfrom\b", sql, maxsplit=1)
    return len(parts) > 1, parts[-1]


def _parse_tables(from_list: str) -> list[NamedFromClause]:
    tables: list[NamedFromClause] = []
    for name, alias in _FROM_ITEM.findall(from_list):
        named = table(_as_written(name))
        tables.append(named.alias(_as_written(alias)) if alias else named)
    return tables


def _as_written(name: str) -> quoted_name:
    return quoted_name(_unquoted(name), quote=_is_quoted(name))
