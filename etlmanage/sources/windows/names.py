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


def split(text: str) -> list[str]:
    """The parts of `[[schema.]table.]column`, without their quotes. Empty if it is no such name."""
    found = re.fullmatch(rf"{_PART}(?:\.{_PART})?(?:\.{_PART})?", text)
    return [_unquoted(part) for part in found.groups() if part] if found else []


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in '"`' else name


class Name(ColumnClause[Any]):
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


class Qualified(FunctionElement[Any]):
    """`table.column` from two names, which adds no table to the query either."""

    inherit_cache = True


@compiles(Qualified)
def _spell_qualified(element: Qualified, compiler: SQLCompiler, **options: Any) -> str:
    return ".".join(compiler.process(name, **options) for name in element.clauses)


@compiles(Name)
def _spell_name(element: Name, compiler: SQLCompiler, **options: Any) -> str:
    quoted = server_named(compiler.dialect.name).quoted(element.name)
    return (
        _in_its_table(element, compiler, quoted)
        or quoted
        or compiler.visit_column(element, **options)
    )


def _in_its_table(element: Name, compiler: SQLCompiler, quoted: str | None) -> str | None:
    """`table.column`, with the table as the statement calls it. None if the name is to be bare."""
    if not element.owner or not compiler.stack:
        return None
    statement = compiler.stack[-1]
    froms: Iterable[Any] = statement["asfrom_froms"]
    tables = [one for one in froms if isinstance(one, NamedFromClause)]
    tables += _named_in_text(statement["selectable"])
    *schema, owner = (part.lower() for part in element.owner)
    called = [one for one in tables if one.name.lower() == owner]
    if len(called) > 1:
        called = [one for one in called if [(one.schema or "").lower()] == (schema or [""])]
    found = called or [one for one in tables if _reads(one, owner, element.name.lower())]
    if len(tables) < 2 or len(found) != 1:
        return None
    if isinstance(found[0], Table) and not _columns_called(found[0], element.name.lower()):
        return None  # a namesake in the target, beside a table that has the column
    column: ColumnClause[Any] = ColumnClause(quoted_name(element.name, bool(quoted) or None))
    column.table = found[0]
    return compiler.process(column)


def _reads(source: NamedFromClause, owner: str, name: str) -> bool:
    """Whether an alias or a subquery stands for the table `owner`, as far as that column goes."""
    behind: list[object]
    if isinstance(source, Alias):
        behind = [source.element]
    else:
        bases = (base for one in _columns_called(source, name) for base in one.base_columns)
        behind = [getattr(base, "table", None) for base in bases]
    return any(isinstance(one, TableClause) and one.name.lower() == owner for one in behind)


def _columns_called(source: NamedFromClause, name: str) -> list[Any]:
    return [one for one in source.c if getattr(one, "name", "").lower() == name]


def _named_in_text(statement: object) -> list[NamedFromClause]:
    """The tables of a FROM that is written as text. A misreading makes the server object."""
    if not isinstance(statement, Select):
        return []
    found: list[NamedFromClause] = []
    texts: list[tuple[Any, bool]]
    texts = [(one, False) for one in statement._raw_columns if isinstance(one, TextClause)]
    texts += [(one, True) for one in statement._from_obj if isinstance(one, TextClause)]
    for part, is_from in texts:
        text, nested = re.sub(r"'[^']*'|--.*|/\*(?s:.*?)\*/", " ", part.text), 1
        while nested:
            text, nested = re.subn(r"\([^()]*\)", " subquery ", text)
        *columns, text = re.split(r"(?i)\bfrom\b", text, maxsplit=1)
        if columns or is_from:
            for name, alias in _FROM_ITEM.findall(text):
                one = table(_as_written(name))
                found.append(one.alias(_as_written(alias)) if alias else one)
    return found


def _as_written(name: str) -> quoted_name:
    return quoted_name(_unquoted(name), quote=name[0] in '"`')
