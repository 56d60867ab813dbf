"""Takes secrets out of text and params before they are stored or shown."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_SHORTEST = 4  # masking every "1" because some password is "1" would garble all text

_WORDS = (
    r"pass(?:word|wd|phrase)|(?<![a-z])(?:pass|pwd|pw|sig|auth)(?![a-z])|secret(?!ar)|token(?![a-z])"
    r"|credential|authorization|signature|cookie|(?:api|access|private|account|auth)[ _-]?key"
)
_SECRET_NAME = re.compile(_WORDS, re.IGNORECASE)
# Narrower, because a page token or {"pass": 2} does tell one piece of work from another.
_CREDENTIAL = (
    r"(?i)pass(word|wd|phrase)|pwd$|secret(?!ar)|credential|authorization"
    r"|(api|access|private|account|auth)[ _-]?key"
    r"|(^|(access|auth|api|bearer|refresh|session)[_-]?)token$"
)
# A password may itself hold "@" or "/", so it runs to the last "@" before white space.
_URL_PASSWORD = r"(://[^\s:/]{0,200}:)(?!\d+(?:[/?]|\s|$))(\S{1,1000})(@)"
_ASSIGNMENT = (
    rf"(?i)((?:{_WORDS})[\w-]{{0,40}}['\"]?(?:\s?=\s?|:[ ]?)(?:(?:bearer|basic) )?)"
    r"""('[^'\n]*'|"[^"\n]*"|\{[^}\n]*\}|[^\s&;]+)()"""
)
# Also as a list's repr, which is how CalledProcessError shows a command.
_OPTION = rf"""(?i)(--[\w-]{{0,40}}(?:{_WORDS})[\w-]{{0,40}}(?: |', ))('[^'\n]*'|"[^"\n]*"|\S+)()"""
_MYSQL_OPTION = r"(\b(?:mysql|mariadb)[\w-]*\b[^\n]{0,500}?[ ']-p)([^\s']+)()"
_CURL_OPTION = r"""((?<!\S)'?(?:-u|--user)(?: '?|', '|=)[^\s:']{1,200}:)([^\s']+)()"""
_PHRASE = r"(?i)(\b(?:bearer|identified by|password(?= ['\"])) )('[^'\n]*'|\"[^\"\n]*\"|\S+)()"
_SHAPES = (_URL_PASSWORD, _ASSIGNMENT, _OPTION, _MYSQL_OPTION, _CURL_OPTION, _PHRASE)

_known: set[str] = set()


def remember(secret: object) -> None:
    """Mask this value from now on wherever it shows, in whatever words."""
    if type(secret) in (str, int) and len(text := str(secret)) >= _SHORTEST:
        _known.update((text, quote(text, safe="", errors="replace"), repr(text)[1:-1]))


def mask(text: str) -> str:
    for secret in sorted(_known | _from_environment(), key=len, reverse=True):
        if secret.isalpha():  # the password "postgres" must not eat into "postgresql"
            text = re.sub(rf"\b{secret}\b", MASK, text)
        else:
            text = text.replace(secret, MASK)
    if re.search(r"[=:'\"-]|(?i:bearer)", text):
        for shape in _SHAPES:
            text = re.sub(shape, rf"\1{MASK}\3", text)
    return text


def mask_params(value: Any, hidden: bool = False) -> Any:
    """A copy of JSON data without the values whose key, at any depth, names a secret."""
    if isinstance(value, dict):
        return {k: mask_params(v, hidden or names_secret(k)) for k, v in value.items()}
    if isinstance(value, list):
        return [mask_params(item, hidden) for item in value]
    if hidden and value is not None and not isinstance(value, bool):
        remember(value)
        return MASK
    if isinstance(value, str):
        _remember_from(value)
        return mask(value)
    return value


def without_credentials(value: Any) -> Any:
    """Params as they name a piece of work: the same after a password or token has been renewed."""
    if isinstance(value, dict):
        return {
            k: MASK if re.search(_CREDENTIAL, k) else without_credentials(v)
            for k, v in value.items()
        }
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    return re.sub(_URL_PASSWORD, rf"\1{MASK}\3", value) if isinstance(value, str) else value


def mask_command(arguments: Sequence[str]) -> str:
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        option, equals, value = argument.partition("=")
        if before.startswith("-") and "=" not in before and names_secret(before):
            remember(argument)
        elif equals and names_secret(option) and not re.search(r"[\s:]", option):
            remember(value)
        _remember_from(argument)
        shown.append(shlex.quote(argument))
    return mask(" ".join(shown))


def names_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _remember_from(text: str) -> None:
    for password in _url_passwords([text]):
        remember(password)


def _url_passwords(texts: Iterable[str]) -> set[str]:
    found = (re.search(_URL_PASSWORD, text) for text in texts if "://" in text and "@" in text)
    return {form for match in found if match for form in (match[2], unquote(match[2]))}


def _from_environment() -> set[str]:
    named = {
        value for name, value in os.environ.items() if name != "PWD" and names_secret(name)
    } | _url_passwords(os.environ.values())
    return {value for value in named if len(value) >= 2 * _SHORTEST and value[0] != "/"}
