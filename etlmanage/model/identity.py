"""Which piece of work a run's params name.

Every value is part of that, except an unmistakable credential, which may be renewed. A value that
could be either is doubtful: two runs that differ only there are neither the same nor separate.
Stored digests rest on these patterns, so they are apart from those of `masking`, which may change.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.masks import MASK, blank, snake_case

_CREDENTIAL = (
    r"(?:pass(?:_?word|wd|_?phrase)|pwd|db_pass|db_pw|client_secret|aws_access_key_id"
    r"|(?:api|private|secret|secret_access|auth|encryption|signing)_?key"
    r"|(?:access|auth|api|bearer|refresh|session)_?token)$"
)
_PLAIN_PASSWORD = r"://[^\s:/@]*:([^\s@/]+)@", r"(?<![a-z])(?:password|pwd) ?= ?([^\s&;,]+)"
_SURROGATE_KEY = r"(?:account|license|subscription)_?key"

# What might be a credential. The digests of revision 0001 left out all of it.
_PASSWORD = r"pass(?:_?word|wd|_?phrase)|pwd"
_STRONG = (
    rf"{_PASSWORD}|secret(?!ar)|credential|authorization|cookie"
    r"|(?:api|access|private|account|auth|secret|license|encryption|signing|subscription)[ _-]?key"
)
_SUSPECT = (
    rf"(?:{_STRONG}|token(?!s|iz)|signature|(?<![a-z])(?:pass|pw|sig|auth)(?![a-z]))"
    r"(?![\w-]{0,40}(?:file|path|dir|name|ur[il]|type|mode|method|count|length|ttl|expiry"
    r"|[_-]at|[_-]in|sock|stdin|error|exception|warning)s?(?![\w-]))"
)
_PAGING = r"(?:page|next|sync|continuation|cursor|resume|delta|start)[_-]?token"
_ANY_TOKEN = rf"^(?!.*(?:{_STRONG}|access|auth|api|bearer|refresh|session)).*token$"
_ANY_PASSWORD = (
    r"""://[^\s:/]{0,200}:(?!\d+(?:[/?\s]|['"][,\]}]|$))(\S{1,1000})@""",
    rf"(?:{_PASSWORD}) ?= ?(?:"
    r"""[bfru]?'((?:\\.|''|[^'\n\\]){1,4000})'|[bfru]?"((?:\\.|[^"\n\\]){1,4000})\""""
    r'|\\"([^"\n]{1,4000})\\"|\{([^}\n]{1,500})\}|\(([^)\n]{1,500})\)'
    r"""|((?:[^\s&;]|[&;](?![\w -]{1,40}=))+)(?<![,.;)\]}'"]))""",
)


@frozen
class Identity:
    """The digests of a run's params, by which it is compared with earlier runs."""

    work: str
    """A digest without credentials and doubtful values. Runs that differ here are separate."""
    exact: str | None = None
    """A digest with the doubtful values. None without params."""
    of_0001: tuple[str, ...] = ()
    """Both, as runs have them that were stored before revision 0002."""

    @property
    def works(self) -> set[str]:
        return {self.work, *self.of_0001[:1]}

    def is_surely(self, exact: str | None) -> bool:
        """Whether it is that run of the same `work`. One that `reconcile` made has no `exact`."""
        if exact is None:
            return self.exact in (None, self.work)
        return exact in (self.exact, *self.of_0001[1:])


def identity_of(params: dict[str, Any]) -> Identity:
    """`params` are plain JSON data."""

    def without(is_left_out: Callable[[str, Any], bool], passwords: tuple[str, ...]) -> str:
        return digest(json.dumps(_blanked(params, "", is_left_out, passwords), sort_keys=True))

    def is_suspect_and_no_token(name: str, value: Any) -> bool:
        return _is_suspect(name, value) and not re.search(_ANY_TOKEN, name)

    return Identity(
        work=without(_may_be_credential, _ANY_PASSWORD),
        exact=without(_is_credential, _PLAIN_PASSWORD),
        of_0001=(
            without(_is_suspect, _ANY_PASSWORD),
            without(is_suspect_and_no_token, _ANY_PASSWORD),
        ),
    )


def _is_credential(name: str, value: Any) -> bool:
    if not _may_be_credential(name, value):
        return False
    text, words = str(value), _words(name)
    if words.endswith("authorization"):
        return bool(re.match(r"(?i)(bearer|basic|token) ", text))
    is_pin = re.search(_PASSWORD, words) and len(text) >= 4
    return bool(re.search(_CREDENTIAL, words) and (is_pin or not text.isdigit()))


def _may_be_credential(name: str, value: Any) -> bool:
    if isinstance(value, (dict, list)) or not _is_suspect(name, value):
        return False  # beside its password, a login has a user and a host
    text, words = str(value), _words(name)
    if re.search(_CREDENTIAL, words):
        return not (words == "pwd" and re.match(r"[/~]|\w:\\", text))  # the working directory
    is_id = re.search(_SURROGATE_KEY, words) and len(text) < 16
    return not (is_id or (text.isdigit() and words.endswith(("key", "id"))))


def _is_suspect(name: str, value: Any) -> bool:
    if not re.search(_SUSPECT, name) or re.search(_PAGING, name) or isinstance(value, bool):
        return False
    if re.search(rf"{_PASSWORD}|(?:{_STRONG})s?$", name):
        return True
    if not isinstance(value, str) or len(value) < 8:
        return False
    looks_random = re.match(r"(?i)(?=\S{0,64}\d)(?=\S{0,64}[a-z])[^\s'\"]{6}", value)
    return bool(re.search(r"(?:token|pass|pw)$", name) or looks_random)


def _blanked(
    value: Any, name: str, is_left_out: Callable[[str, Any], bool], passwords: tuple[str, ...]
) -> Any:
    if is_left_out(snake_case(name), value):
        return MASK
    if isinstance(value, dict):
        return {key: _blanked(one, key, is_left_out, passwords) for key, one in value.items()}
    if isinstance(value, list):
        named = zip(map(_option, ["", *value], value), value, strict=True)
        return [_blanked(one, key or name, is_left_out, passwords) for key, one in named]
    if not isinstance(value, str):
        return value
    found = (one for shape in passwords for one in re.finditer(shape, value, re.IGNORECASE))
    return blank(value, (one.span(one.lastindex or 0) for one in found))


def _option(before: Any, item: Any) -> str:
    """In a list of arguments, the option that `item` is the value of."""
    is_option = isinstance(before, str) and re.fullmatch(r"-(?!-no-)[\w-]+", before)
    takes_it = is_option and re.search(_SUSPECT, snake_case(before))
    return before if takes_it and not str(item).startswith("--") else ""


def _words(name: str) -> str:
    return re.sub(r"[ -]", "_", name)
