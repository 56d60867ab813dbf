"""The expression behind a column of a query's result, to be selected once more in another form.

A query around the whole would not do: a derived table loses its order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.operators import distinct_op

# A literal, a quoted name, a comment, or any one other character.
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"[^"]*"|`[^`]*`|/\*.*?\*/|(?:--\s|#)[^\n]*|.""", re.DOTALL
)
_MODIFIERS = re.compile(r"(?i)^\s*((all|distinct|distinctrow|straight_join|sql_\w+)\s+)+")


def expression(query: sa.Select[Any], names: Sequence[str], place: int) -> sa.ColumnElement[Any]:
    """Find the expression of the result's column at `place`.

    `names` are those that the server gives the result's columns.
    """
    name = names[place]
    columns = list(query.selected_columns)
    for column in columns:
        if getattr(column, "name", None) == name and not _is_text(column):
            return column

    # What the script wrote as text may stand for any number of columns.
    texts = [item.text for item in query._raw_columns if isinstance(item, sa.TextClause)]  # noqa: SLF001
    texts += [column.name for column in columns if _is_text(column)]
    if not texts and len(columns) == len(names):
        return _without_distinct(columns[place])
    items = [item for text in texts for item in _split_select_list(text)]
    return _expression_in_text(items, name)


def _expression_in_text(items: Sequence[str], name: str) -> sa.ColumnElement[Any]:
    """Find the expression of that name among the items of a select list."""
    name_pattern = rf"""[`"']?{re.escape(name)}[`"']?"""
    qualified_name = rf"\S+\.{name_pattern}"
    expression_with_alias = rf"(?s)(.+?)(?:\s+(?i:as))?(?:\s+|(?<=\))){name_pattern}"
    for item in items:
        if item == name or re.fullmatch(qualified_name, item):
            return sa.literal_column(item)
        if match := re.fullmatch(expression_with_alias, item):
            return sa.literal_column(match[1])

    stars = [item for item in items if item.endswith("*")]
    if len(stars) == 1:  # qualified like the star: another table of the join may have that name too
        qualifier = stars[0].removesuffix("*")
        escaped_name = name.replace("`", "``")
        return sa.literal_column(f"{qualifier}`{escaped_name}`")
    return sa.column(sa.quoted_name(name, quote=True))


def _is_text(column: sa.ColumnElement[Any]) -> bool:
    return isinstance(column, sa.ColumnClause) and column.is_literal


def _without_distinct(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    if isinstance(column, sa.UnaryExpression) and column.operator is distinct_op:
        return column.element
    return column


def _split_select_list(text: str) -> Iterator[str]:
    """Yield the items of a select list, without comments."""
    item = ""
    depth = 0
    for token in _TOKEN.findall(_MODIFIERS.sub("", text)):
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        if token == "," and depth == 0:
            yield item.strip()
            item = ""
        elif token.startswith(("/*", "--", "#")):
            item += " "
        else:
            item += token
    yield item.strip()
