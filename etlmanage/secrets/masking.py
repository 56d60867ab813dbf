"""Takes secrets out of text and params before they are stored or shown.

A secret is found by its name (a key, an option, a variable), by the shape of the text around it, or
because it has been seen before. A pattern that may fail bounds its repeats, so the time is linear.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from etlmanage.model.masks import MASK, blank, snake_case, with_field_names

_SHORTEST = 4  # masking every "1" because some password is "1" would garble all text
_SHORTEST_TOKEN = 8

# Names.
_PASSWORD = r"pass(?:_?word|wd|_?phrase)|pwd"
_STRONG = (
    rf"{_PASSWORD}|secret(?!ar)|credential|authorization|cookie"
    r"|(?:api|access|private|account|auth|secret|license|encryption|signing|subscription)[ _-]?key"
)
_WEAK = r"token(?!s|iz)|signature|(?<![a-z])(?:pass|pw|sig|auth)(?![a-z])"  # have plain uses too
# `password_file` and `NoCredentialsError` are about a secret, and hold none.
_NOT_ABOUT = (
    r"(?![\w-]{0,40}(?:file|path|dir|name|ur[il]|type|mode|method|count|length|ttl|expiry"
    r"|[_-]at|[_-]in|sock|stdin|error|exception|warning)s?(?![\w-]))"
)
_NAME = rf"(?:{_STRONG}|{_WEAK}){_NOT_ABOUT}"
_PAGING = r"(?:page|next|sync|continuation|cursor|resume|delta|start)[_-]?token"
_SURROGATE_KEY = r"(?:account|license|subscription)[ _-]?key"  # as columns of a warehouse are named

# Shapes. In each, the one group that matched is the secret.
_RANDOM = r"(?=\S{0,64}\d)(?=\S{0,64}[a-z])[^\s'\"]{6}"
_QUOTED = (
    r"""[bfru]?'((?:\\.|''|[^'\n\\]){1,4000})'|[bfru]?"((?:\\.|[^"\n\\]){1,4000})\""""
    r'|\\"([^"\n]{1,4000})\\"'  # JSON inside JSON
)
_BARE = r"""((?:[^\s&;]|[&;](?![\w -]{1,40}=))+)(?<![,.;)\]}'"])"""
_VALUE = rf"(?:{_QUOTED}|\{{([^}}\n]{{1,500}})\}}|\(([^)\n]{{1,500}})\)|{_BARE})"
_KEY_END = r"[\w-]{0,40}\\?['\"]?\]?"
_NEXT = r"(?: |['\"], ?)"  # in a shell line, or in a list as CalledProcessError shows it
_SCHEME = r"(?:(?:bearer|basic|token|apikey) )?"
# A password may itself hold "@" or "/", so it runs to the last "@" before white space.
_URL_PASSWORD = r"""://[^\s:/]{0,200}:(?!\d+(?:[/?\s]|['"][,\]}]|$))(\S{1,1000})@"""
_SETTING = rf"(?:{_PASSWORD}) ?= ?{_VALUE}"
_PREFIXES = r"gh[opsu]_|github_pat_|glpat-|xox[abp]-|sk_live_|AIza|eyJ"
_CONNECTION_PASSWORDS = (_URL_PASSWORD, _SETTING)
_BY_NAME = (
    # token=x, "token": "x"
    rf"{_NAME}{_KEY_END}(?:[ ]{{0,20}}=>?(?!=) ?{_VALUE}| ?: ?(?:{_QUOTED}))",
    # password: x, but not "InvalidPassword: ...", "(using password: YES)", "Unexpected token: ..."
    rf"(?<!(?-i:Invalid))(?:{_STRONG}|_(?:pass|pw|token)\b){_NOT_ABOUT}{_KEY_END}:[ \t]{{0,20}}"
    rf"(?!(?:yes|no)\)){_SCHEME}{_VALUE}",
    # In prose, only what looks like no word: "the token is a1b2c3".
    rf"{_NAME}{_KEY_END}(?::| is| was)? ?(?<=[: ])(?={_RANDOM}|[\w-]{{16}}){_BARE}",
)
_BY_FORM = (
    _URL_PASSWORD,
    # --password x, and the options of well-known programs.
    rf"(?<![\w-])-(?!-no-)[\w-]{{0,40}}?{_NAME}[\w-]{{0,40}}{_NEXT}(?!.?--){_VALUE}",
    r"\b(?:mysql|mariadb)[^\n]{0,500}?[ '\"]-(?-i:p)('[^'\n]{1,500}'|[^\s']+)",
    rf"\b(?:sqlcmd|bcp|isql)\b[^\n]{{0,500}}?[ '\"]-(?-i:P){_NEXT}?{_VALUE}",
    rf"\b(?:sshpass{_NEXT}.?-p|redis-cli\b[^\n]{{0,500}}?[ '\"]-a){_NEXT}?{_VALUE}",
    rf"""(?<![\w-])(?:-u|--user)(?:{_NEXT}|=)[^\s:]{{1,200}}:(?!//)([^\s'"]+)""",
    r"(?:\b(?:sqlplus|sqlldr|expdp|impdp)\b[^\n]{0,100}?[ '=]|:thin:)\w{1,128}/([^\s@']{1,200})@",
    # Go's connection strings, SQL, HTTP headers, XML, keys and URLs.
    r":([^\s:]{1,200})@tcp\(",
    rf"\b(?:password|secret|identified by) (?:{_QUOTED})|(?-i:IDENTIFIED BY) {_VALUE}",
    rf"\bbearer (?={_RANDOM}|\S{{16}}){_BARE}",
    r"\bcookie: ([^\n'\"]+)",
    rf"<[\w:-]{{0,40}}?{_NAME}[\w-]{{0,40}}>([^<\n]+)",
    rf"(?:{_PASSWORD})%3D((?:(?!%3B)[^\s&])+)",  # odbc_connect=
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:[^-]|-(?!----))+)",
    r"[?&](?:key|code)=([\w%=-]{20,})|https?://(\w{20,200})@",
    r"hooks\.slack\.com/services/([\w/]+)",
    # SQLAlchemy's URL as JSON.
    r'\["[\w+]{1,40}", "[^"]{0,200}", "((?:[^"\\]|\\.){1,500})", '
    r'(?:"[^"]{0,255}"|null), (?:\d|null)',
    # Tokens whose makers give them a prefix, and JSON web tokens.
    rf"(?-i:(?<![\w-])((?:{_PREFIXES})[\w.-]{{16,}}))",
)
_SHAPES = (*_BY_NAME, *_BY_FORM)

# A name, key or checkpoint is no prose, and what is masked in it stays so for good.
_IN_KEYS = (
    *_BY_FORM,
    _SETTING,
    r"\b(?:postgres|mysql|mariadb|mssql|oracle|s?ftp)[\w+]{0,20}://"
    r"[^\s:/]{0,200}:([^\n\"]{1,200}?)@",
    r"(?<![\w/:.-])\w{1,100}:([^\s:@/]{1,200})@[\w.-]{1,255}[:/]",
    r"(?<![\w/])\w{1,100}/([^\s@/]{1,200})@//",
)
# A name and its value, which in a path ends at the next folder.
_PAIR = (
    rf"""(?=(/)?(?<![\w-])([\w-]{{1,100}})(?:\\?["']?(?: ?= ?|: )|", |":)"""
    rf"(?:{_QUOTED}|(?(1)([^/]{{1,500}})|([^\s&;,\"]{{1,500}}))))"
)
_LONGEST_SHOWN = 10_000
_NAME_BEFORE = re.compile(r"""([a-zA-Z][\w-]*(?: key)?)[\\'"\]]* ?(?:[=: ]|=>) ?[\\'"(]*$""")

_known: set[str] = set()


def remember(secret: object) -> None:
    """Mask this value from now on wherever it shows, in whatever words."""
    if type(secret) in (str, int) and len(text := str(secret)) >= _SHORTEST:
        _known.update(_spellings(text))


def mask(text: str) -> str:
    secrets = _known | _from_environment()
    return blank(text, [*_spans(text, _SHAPES), *_occurrences(text, secrets)])


def shown(text: str, of: object = None) -> str:
    """A name, key or checkpoint as views show it. `of` is the value that it was made from.

    What was seen elsewhere is left alone, because the result is kept for good.
    """
    if len(text) > _LONGEST_SHOWN:  # cut after it is masked, with room for a secret at the cut
        return f"{shown(text[:_LONGEST_SHOWN])[: _LONGEST_SHOWN // 2]} ..."
    named = with_field_names(of) if isinstance(of, (tuple, list, Mapping)) else None
    secrets = {form for one in _secrets_in("", named) for form in _spellings(one)}
    return blank(text, [*_spans_in_key(text), *_occurrences(text, secrets)])


def shown_if_other(text: str | None, of: object = None) -> str | None:
    """As `shown`, but None if nothing is masked: a view then falls back on the text itself."""
    return None if text is None or (hidden := shown(text, of)) == text else hidden


@lru_cache(maxsize=16)  # a key or a checkpoint is written several times
def _spans_in_key(text: str) -> list[tuple[int, int]]:
    # Compiling the patterns takes longer than a run, and most names, paths and times need none.
    if re.fullmatch(r"[\w/.-]*|[\d:T+. -]+", text) and not re.search(_PREFIXES, text):
        return []
    pairs = (one for one in re.finditer(_PAIR, text) if not text.endswith("/", 0, one.start()))
    named = [one for one in pairs if _is_credential(one[2], one[one.lastindex or 0])]
    return [*_spans(text, _IN_KEYS), *(one.span(one.lastindex or 0) for one in named)]


def holds_password(text: str) -> bool:
    """Whether it is a URL or a connection string with one. The same in every process."""
    return any(_spans(text, _CONNECTION_PASSWORDS))


def names_secret(name: str) -> bool:
    return bool(re.search(_NAME, snake_case(name)))


def mask_params(params: dict[str, Any]) -> Any:
    """A copy of JSON data without the values whose key, at any depth, names a secret."""

    def masked(value: Any, hidden: bool) -> Any:
        if isinstance(value, dict):
            return {mask(k): masked(v, hidden or _hides(k, v)) for k, v in value.items()}
        if isinstance(value, list):
            return [
                masked(item, hidden or _hides(name, item)) for name, item in _after_options(value)
            ]
        if hidden and value is not None and not isinstance(value, bool):
            return MASK
        return mask(value) if isinstance(value, str) else value

    _learn("", params)  # first, because another value may repeat a secret
    return masked(params, False)


def mask_command(arguments: Sequence[str]) -> str:
    _learn("", list(arguments))
    words = []
    for before, argument in _after_options(arguments):
        name, value = _setting(argument)
        if _hides(before, argument):
            words.append(MASK)
        elif value and _hides(name, value):
            words.append(f"{name}={MASK}")
        else:
            words.append(shlex.quote(mask(argument)))  # before quoting can respell a secret
    return mask(" ".join(words))


def _hides(name: str, value: object) -> bool:
    return names_secret(name) and not _is_diagnostic(snake_case(name), str(value))


def _is_diagnostic(name: str, value: str) -> bool:
    """Whether it is an id or a count, under a name that only resembles a secret's."""
    if re.search(_SURROGATE_KEY, name) and not re.search(_PASSWORD, name):
        has_three_kinds = all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d"))
        return value.isdigit() or (len(value) < 16 and not has_three_kinds)
    if not re.fullmatch(r"-?\d{1,12}", value):
        return False
    if re.search(rf"(?:{_STRONG}|token|pass|pw|auth)s?$", name):
        return len(value) < _SHORTEST and not re.search(_STRONG, name)  # pass=2
    return bool(re.search(r"(?:id|no|number|index|attempts|retries|version|signature|sig)$", name))


def _is_credential(name: str, value: object) -> bool:
    """Stricter than `_hides`, because the value is then masked everywhere."""
    name = snake_case(name)
    if not _hides(name, value) or re.search(_PAGING, name) or isinstance(value, bool):
        return False
    if re.search(rf"{_PASSWORD}|(?:{_STRONG})s?$", name):
        return True
    if not isinstance(value, str) or len(value) < _SHORTEST_TOKEN:
        return False
    return bool(re.search(r"(?:token|pass|pw)$", name) or re.match(_RANDOM, value, re.IGNORECASE))


def _learn(name: str, value: Any) -> None:
    _known.update(form for secret in _secrets_in(name, value) for form in _spellings(secret))


def _secrets_in(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(str(key), item)
    elif isinstance(value, list):
        for option, item in _after_options(value):
            yield from _secrets_in(option or name, item)
    elif value is not None:
        text = str(value)
        found = [unquote(text[start:end]) for start, end in _spans(text, _CONNECTION_PASSWORDS)]
        found += [one for key, one in ((name, text), _setting(text)) if _is_credential(key, one)]
        for one in found:
            # $PWD and $GOOGLE_APPLICATION_CREDENTIALS name places.
            if len(one) >= _SHORTEST and not (os.sep in one and os.path.exists(one)):
                yield one


def _from_environment() -> set[str]:
    # Another thread may remove a variable meanwhile.
    return _secrets_among(tuple((name, os.environ.get(name)) for name in os.environ))


@lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str | None], ...]) -> set[str]:
    found = (one for one in _secrets_in("", dict(variables)) if len(one) >= _SHORTEST_TOKEN)
    urls = notify_urls(dict(variables).get("ETLMANAGE_NOTIFY") or "")
    # Any part of such a URL may be the secret.
    parts = (one for url in urls for one in re.findall(r"(?=[\w-]*\d)[\w-]{16,}", url))
    hidden = (rest for url in urls if len(rest := url.partition("://")[2]) >= _SHORTEST_TOKEN)
    return {form for one in (*found, *hidden, *parts) for form in _spellings(one)}


def notify_urls(text: str) -> list[str]:
    """White space parts them, and so does a comma or a semicolon before a scheme."""
    parts = re.split(r"[\s,;]+(?=[\w+]+://)", text)
    return [url for one in parts if (url := one.strip().rstrip(",;"))]


def _after_options(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each item, with the option before it if that names a secret: `--password`, else ""."""
    for before, item in zip(["", *items], items, strict=False):
        option = isinstance(before, str) and re.fullmatch(r"-(?!-no-)[\w-]+", before)
        takes_it = option and names_secret(before) and not str(item).startswith("--")
        yield before if takes_it else "", item


def _setting(argument: str) -> tuple[str, str]:
    found = re.fullmatch(r"([\w.-]{1,100})=(.*)", argument, re.DOTALL)
    return (found[1], found[2]) if found else ("", "")


def _spellings(secret: str) -> set[str]:
    escaped = (escape(secret, safe="", errors="replace") for escape in (quote, quote_plus))
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *escaped}


def _spans(text: str, shapes: Iterable[str]) -> Iterator[tuple[int, int]]:
    for shape in shapes:
        for found in re.finditer(shape, text, re.IGNORECASE):
            start, end = found.span(found.lastindex or 0)
            named = _NAME_BEFORE.search(text, max(start - 80, 0), start)
            name, value = snake_case(named[1]) if named else "", text[start:end]
            if not (names_secret(name) and _is_diagnostic(name, value)):
                yield start, end


def _occurrences(text: str, secrets: Iterable[str]) -> Iterator[tuple[int, int]]:
    for secret in (one for one in secrets if one in text):
        # The password "postgres" must not eat into "postgresql", nor 2024 into a longer number.
        edge = r"[^\W\d_]" if secret.isalpha() else r"\d" if secret.isdigit() else r"(?!)"
        for found in re.finditer(rf"(?<!{edge}){re.escape(secret)}(?!{edge})", text):
            yield found.span()
