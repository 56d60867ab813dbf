"""Finding the tables that a script's SQL names, past its comments and string literals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from etlmanage.model.frozen import frozen

_COMMENT_MARKS = re.compile(r"/\*|\*/")
_INSERTING_VERBS = ("insert", "replace", "merge")
_INSERT_OPTIONS = ("low_priority", "high_priority", "delayed", "ignore")
_WORDS_BEFORE_CODE = ("do", "plpgsql", "execute", "immediate")
"""The literal after one of these words is SQL that runs at once."""
_WORDS_BEFORE_TABLES = ("from", "join", "straight_join", "table", "pivot", "unpivot", "summarize")
_WORDS_AFTER_TABLES = ("select", "where", "group", "having", "order")

_Keywords = Sequence[str | None]
"""The `keyword` of each token of a text."""


@frozen
class Syntax:
    """How a server writes literals, quoted names and comments, as regular expressions."""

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
    """One of "literal", "quoted", "word" and "sign"."""
    text: str

    @property
    def keyword(self) -> str | None:
        """A word or sign in lower case. None for a literal or a quoted name."""
        return self.text.lower() if self.kind in ("word", "sign") else None


def read_tables(sql: str, syntax: Syntax) -> Iterator[list[NamePart]]:
    """Yield each name that stands where a query may have a table. Some are of other things."""
    tokens = list(_tokens(sql, syntax))
    is_in_from = [False]  # for each bracket that is open
    for place, token in enumerate(tokens):
        keyword = token.keyword
        if place and tokens[place - 1].keyword == ".":  # `t.order` is a name
            continue
        if keyword == "(":
            is_in_from.append(is_in_from[-1])
        elif keyword == ")" and len(is_in_from) > 1:
            is_in_from.pop()
        elif keyword in _WORDS_BEFORE_TABLES:
            is_in_from[-1] = True
        elif keyword in _WORDS_AFTER_TABLES:
            is_in_from[-1] = False
        is_in_list = is_in_from[-1] and keyword in ("(", ",", "only")
        if is_in_list or keyword in _WORDS_BEFORE_TABLES or keyword == "in":  # SQLite: x IN t
            name, _ = _read_name(tokens, place + 1, syntax)
            if name:
                yield name


def inserted_tables(sql: str, syntax: Syntax) -> Iterator[list[NamePart]]:
    """Yield the table's name in each INSERT, REPLACE, MERGE, COPY FROM and LOAD DATA."""
    tokens = list(_tokens(sql, syntax))
    keywords = [token.keyword for token in tokens]
    for place, token in enumerate(tokens):
        is_code = (
            token.kind == "literal" and place > 0 and keywords[place - 1] in _WORDS_BEFORE_CODE
        )
        if is_code:
            yield from inserted_tables(_unquoted(token.text), syntax)
        start = _start_of_name(keywords, place)
        if start is None:
            continue
        name, end = _read_name(tokens, start, syntax)
        if keywords[place] == "copy" and not _is_copy_from(keywords, end):
            continue
        if name:
            yield name


def _start_of_name(keywords: _Keywords, place: int) -> int | None:
    """Find the table's name, if the word at `place` begins a statement that inserts."""
    if keywords[place] == "copy":
        return place + 1
    if keywords[place] == "into" and _keyword_at(keywords, place + 1) == "table":  # LOAD DATA
        return place + 2
    if keywords[place] not in _INSERTING_VERBS:
        return None
    place += 1
    while _keyword_at(keywords, place) in _INSERT_OPTIONS:
        place += 1
    if _keyword_at(keywords, place) == "or":  # INSERT OR IGNORE
        place += 2
    for optional_word in ("into", "only"):
        if _keyword_at(keywords, place) == optional_word:
            place += 1
    return place


def _keyword_at(keywords: _Keywords, place: int) -> str | None:
    return keywords[place] if place < len(keywords) else None


def _is_copy_from(keywords: _Keywords, after_name: int) -> bool:
    """Whether FROM follows the table of a COPY, or the list of columns after that."""
    place = after_name
    if _keyword_at(keywords, place) == "(":
        while place < len(keywords) and keywords[place] != ")":
            place += 1
        place += 1
    return _keyword_at(keywords, place) == "from"


def _read_name(tokens: Sequence[_Token], start: int, syntax: Syntax) -> tuple[list[NamePart], int]:
    """Return the qualified name at `start`, and the place after it. `db..t` has an empty part."""
    parts: list[NamePart] = []
    place = start
    expects_part = True
    while place < len(tokens):
        token = tokens[place]
        is_literal_name = token.kind == "literal" and syntax.takes_literal_as_name
        is_quoted = token.kind == "quoted" or is_literal_name
        if token.keyword == ".":
            if expects_part:
                parts.append(NamePart(text="", is_quoted=False))
            expects_part = True
        elif expects_part and (is_quoted or token.kind == "word"):
            text = _unquoted(token.text) if is_quoted else token.text
            parts.append(NamePart(text=text, is_quoted=is_quoted))
            expects_part = False
        else:
            break
        place += 1
    return parts, place


def _unquoted(text: str) -> str:
    """Return what stands inside a literal or a quoted name."""
    if text.startswith("$"):  # $tag$...$tag$
        tag_length = text.index("$", 1) + 1
        return text[tag_length:-tag_length]
    text = text.lstrip("eE")  # E'...'
    closing_quote = "]" if text[0] == "[" else text[0]
    return text[1:-1].replace(closing_quote * 2, closing_quote)


def _tokens(sql: str, syntax: Syntax) -> Iterator[_Token]:
    """Cut the text into tokens, and leave out its comments."""
    pattern = _token_pattern(syntax)
    position = 0
    while match := pattern.search(sql, position):
        position = match.end()
        if match.lastgroup == "block_comment":
            position = _end_of_comment(sql, position, syntax)
        elif match.lastgroup != "line_comment":
            yield _Token(kind=str(match.lastgroup), text=match[0])


def _end_of_comment(sql: str, start: int, syntax: Syntax) -> int:
    """Return the position after the block comment whose text begins at `start`."""
    if not syntax.nests_comments:
        end = sql.find("*/", start)
        return len(sql) if end < 0 else end + len("*/")
    depth = 1
    for mark in _COMMENT_MARKS.finditer(sql, start):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return len(sql)


@cache
def _token_pattern(syntax: Syntax) -> re.Pattern[str]:
    patterns = {
        "line_comment": syntax.line_comment,
        "block_comment": r"/\*",
        "literal": syntax.literal,
        "quoted": syntax.quoted_name,
        "word": r"\w[\w$]*",
        "sign": r"\S",
    }
    groups = [f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items()]
    return re.compile("|".join(groups), re.DOTALL)
