"""PostgreSQL's text for arrays, whatever their elements are."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

# A brace, an element in quotes (whose inside is the group), or an element without them.
_TOKEN = re.compile(r'[{}]|"((?:[^"\\]+|\\.)*)"|[^,{}]+', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def parse(text: str, load: Callable[[str], Any]) -> list[Any] | str:
    """Turn an array's text into nested lists, with `load` for each element but NULL.

    An array whose index does not begin at 1 stays text, since a list would lose its bounds.
    """
    if text.startswith("["):
        return text
    open_lists: list[list[Any]] = [[]]
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            inner: list[Any] = []
            open_lists[-1].append(inner)
            open_lists.append(inner)
        elif token[0] == "}":
            open_lists.pop()
        elif token[1] is not None:
            open_lists[-1].append(load(_ESCAPE.sub(r"\1", token[1])))
        elif token[0] == "NULL":
            open_lists[-1].append(None)
        else:
            open_lists[-1].append(load(token[0]))
    outermost: list[Any] = open_lists[0][0]
    return outermost


def as_text(items: list[Any] | str, spell: Callable[[Any], str]) -> str:
    """Turn nested lists into an array's text, with `spell` for each element. Text stays so."""
    if isinstance(items, str):
        return items

    def item_text(item: Any) -> str:
        if item is None:
            return "NULL"
        if isinstance(item, list):
            return as_text(item, spell)
        return quoted(spell(item))

    return "{" + ",".join(map(item_text, items)) + "}"


def quoted(text: str) -> str:
    """Put text in quotes, as an element of an array or of an hstore."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
