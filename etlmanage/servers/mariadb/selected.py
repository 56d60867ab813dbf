"""The expression behind a column of a query's result, to be selected once more in another form.

A query around the whole would not do: a derived table loses its order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql.operators import distinct_op

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"[^"]*"|`[^`]*`|/\*.*?\*/|(?:--\s|#)[^\n]*|.""", re.DOTALL
)
_MODIFIERS = re.compile(r"(?i)^\s*((all|distinct|distinctrow|straight_join|sql_\w+)\s+)+")


def expression(query: sa.Select[Any], names: Sequence[str], place: int) -> sa.ColumnElement[Any]:
    """`names` are those that the server gives the result's columns."""
    selected, name = list(query.selected_columns), names[place]
    texts = [item.text for item in query._raw_columns if isinstance(item, sa.TextClause)]  # noqa: SLF001
    texts += [column.name for column in selected if _is_text(column)]
    for column in selected:
        if getattr(column, "name", None) == name and not _is_text(column):
            return column
    if not texts and len(selected) == len(names):
        column = selected[place]
        is_distinct = isinstance(column, sa.UnaryExpression) and column.operator is distinct_op
        return column.element if is_distinct else column
    alias = rf"""[`"']?{re.escape(name)}[`"']?"""
    items = [item for text in texts for item in _items(text)]
    for item in items:
        if item == name or re.fullmatch(rf"\S+\.{alias}", item):
            return sa.literal_column(item)
        if aliased := re.fullmatch(rf"(?s)(.+?)(?:\s+(?i:as))?(?:\s+|(?<=\))){alias}", item):
            return sa.literal_column(aliased[1])
    stars = [item for item in items if item.endswith("*")]
    if len(stars) == 1:  # another table of the join may have that name too
        return sa.literal_column(f"{stars[0][:-1]}`{name.replace('`', '``')}`")
    return sa.column(sa.quoted_name(name, True))


def _is_text(column: sa.ColumnElement[Any]) -> bool:
    return isinstance(column, sa.ColumnClause) and column.is_literal


def _items(text: str) -> Iterator[str]:
    """The parts of a select list, without comments."""
    item, depth = "", 0
    for token in _TOKEN.findall(_MODIFIERS.sub("", text)):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "," and not depth:
            yield item.strip()
            item = ""
        else:
            item += " " if token.startswith(("/*", "--", "#")) else token
    yield item.strip()
