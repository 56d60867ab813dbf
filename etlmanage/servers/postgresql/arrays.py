"""PostgreSQL's text for arrays, whatever their elements are."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

_TOKEN = re.compile(r'[{}]|"((?:[^"\\]+|\\.)*)"|[^,{}]+', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def parse(text: str, load: Callable[[str], Any]) -> list[Any] | str:
    """One that does not begin at 1 stays text, since a list would lose its bounds."""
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
        else:
            open_lists[-1].append(None if token[0] == "NULL" else load(token[0]))
    whole: list[Any] = open_lists[0][0]
    return whole


def as_text(items: list[Any] | str, spell: Callable[[Any], str]) -> str:
    def of_item(item: Any) -> str:
        if item is None:
            return "NULL"
        if isinstance(item, list):
            return as_text(item, spell)
        return quoted(spell(item))

    return items if isinstance(items, str) else "{" + ",".join(map(of_item, items)) + "}"


def quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
