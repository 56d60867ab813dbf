"""Finding the tables that a script's SQL inserts into, past its comments and string literals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from etlmanage.model.frozen import frozen

_COMMENT_MARKS = re.compile(r"/\*|\*/")
_CLOSING = {"[": "]"}
_VERBS = ("insert", "replace", "merge")
_OPTIONS = ("low_priority", "high_priority", "delayed", "ignore")
_BEFORE_CODE = ("do", "plpgsql", "execute", "immediate")
"""The literal after one of these words is SQL that runs at once."""


@frozen
class Syntax:
    """How a server writes what is not code, as regular expressions."""

    literal: str = r"'(?:[^']|'')*'"
    quoted_name: str = r'"(?:[^"]|"")*"'
    line_comment: str = r"--[^\n]*"
    nests_comments: bool = False
    takes_literal_as_name: bool = False


POSTGRESQL_SYNTAX = Syntax(
    literal=r"'(?:[^']|'')*'|[eE]'(?:[^'\\]|''|\\.)*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$",
    nests_comments=True,
)


class NamePart(NamedTuple):
    """A catalog, schema or table in a qualified name."""

    text: str
    is_quoted: bool


class _Token(NamedTuple):
    kind: str
    text: str

    @property
    def keyword(self) -> str | None:
        return self.text.lower() if self.kind in ("word", "sign") else None


def inserted_tables(sql: str, syntax: Syntax) -> Iterator[list[NamePart]]:
    """The name in each INSERT, REPLACE, MERGE, COPY FROM and LOAD DATA, as it is written."""
    tokens = list(_tokens(sql, syntax))
    words = [token.keyword for token in tokens]
    for at, token in enumerate(tokens):
        if token.kind == "literal" and at and words[at - 1] in _BEFORE_CODE:
            yield from inserted_tables(_unquoted(token.text), syntax)
        start = _start_of_name(words, at)
        if start is None:
            continue
        name, end = _name(tokens, start, syntax)
        if name and (words[at] != "copy" or _copies_from(words, end)):
            yield name


def _start_of_name(words: Sequence[str | None], at: int) -> int | None:
    """Where the table stands, if the word at that place begins a statement that inserts."""
    if words[at] == "copy":
        return at + 1
    if words[at] == "into" and _word(words, at + 1) == "table":
        return at + 2
    if words[at] not in _VERBS:
        return None
    at += 1
    while _word(words, at) in _OPTIONS:
        at += 1
    if _word(words, at) == "or":  # INSERT OR IGNORE
        at += 2
    for optional in ("into", "only"):
        if _word(words, at) == optional:
            at += 1
    return at


def _word(words: Sequence[str | None], at: int) -> str | None:
    return words[at] if at < len(words) else None


def _copies_from(words: Sequence[str | None], after_name: int) -> bool:
    if _word(words, after_name) == "(":
        after_name += len(list(takewhile(lambda word: word != ")", words[after_name:]))) + 1
    return _word(words, after_name) == "from"


def _name(tokens: Sequence[_Token], start: int, syntax: Syntax) -> tuple[list[NamePart], int]:
    """The qualified name that starts there, and the place after it. `db..t` has an empty part."""
    parts: list[NamePart] = []
    at, wants_part = start, True
    while at < len(tokens):
        kind, text = tokens[at]
        is_quoted = kind == "quoted" or (kind == "literal" and syntax.takes_literal_as_name)
        if tokens[at].keyword == ".":
            if wants_part:
                parts.append(NamePart("", is_quoted=False))
            wants_part = True
        elif wants_part and (is_quoted or kind == "word"):
            parts.append(NamePart(_unquoted(text) if is_quoted else text, is_quoted))
            wants_part = False
        else:
            break
        at += 1
    return parts, at


def _unquoted(text: str) -> str:
    if text.startswith("$"):
        tag = text.index("$", 1) + 1
        return text[tag:-tag]
    text = text.lstrip("eE")
    closing = _CLOSING.get(text[0], text[0])
    return text[1:-1].replace(closing * 2, closing)


def _tokens(sql: str, syntax: Syntax) -> Iterator[_Token]:
    pattern, at = _pattern(syntax), 0
    while found := pattern.search(sql, at):
        at = found.end()
        if found.lastgroup == "block":
            at = _end_of_comment(sql, at, syntax)
        elif found.lastgroup != "comment":
            yield _Token(str(found.lastgroup), found[0])


def _end_of_comment(sql: str, start: int, syntax: Syntax) -> int:
    if not syntax.nests_comments:
        end = sql.find("*/", start)
        return len(sql) if end < 0 else end + 2
    depth = 1
    for mark in _COMMENT_MARKS.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return len(sql)


@cache
def _pattern(syntax: Syntax) -> re.Pattern[str]:
    kinds = {
        "comment": syntax.line_comment,
        "block": r"/\*",
        "literal": syntax.literal,
        "quoted": syntax.quoted_name,
        "word": r"\w[\w$]*",
        "sign": r"\S",
    }
    return re.compile("|".join(f"(?P<{kind}>{text})" for kind, text in kinds.items()), re.DOTALL)
