"""Which piece of work a run's params name.

Every value is part of that, except an unmistakable credential, which may be renewed. A value that
could be either is doubtful: two runs that differ only there are neither the same nor separate.
Stored digests rest on these patterns, so they must never change. That is why they are apart from
those in `secrets/patterns.py`, which may.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.masks import MASK, blank, snake_case

_IsLeftOut = Callable[[str, Any], bool]
"""Says by its name and value whether a param is left out of a digest."""

# The end of a name that surely holds a credential: db_password, api_key, access_token.
_CREDENTIAL = (
    r"(?:pass(?:_?word|wd|_?phrase)|pwd|db_pass|db_pw|client_secret|aws_access_key_id"
    r"|(?:api|private|secret|secret_access|auth|encryption|signing)_?key"
    r"|(?:access|auth|api|bearer|refresh|session)_?token)$"
)
_PLAIN_PASSWORD = (
    r"://[^\s:/@]*:([^\s@/]+)@",  # postgresql://me:x@host
    r"(?<![a-z])(?:password|pwd) ?= ?([^\s&;,]+)",  # password=x
)
# As columns of a warehouse are named: account_key.
_SURROGATE_KEY = r"(?:account|license|subscription)_?key"

# What might be a credential. The digests of revision 0001 left out all of it.
# `secrets/patterns.py` has examples for patterns like these.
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
    """The two digests, as runs have them that were stored before revision 0002."""

    @property
    def work_digests(self) -> set[str]:
        """Each `work` digest under which an earlier run of this work may be stored."""
        return {self.work, *self.of_0001[:1]}

    def is_surely_same(self, exact: str | None) -> bool:
        """Whether an earlier run of the same `work`, with this `exact` digest, is surely the same.

        A run that `reconcile` made has no `exact`.
        """
        if exact is None:
            return self.exact in (None, self.work)
        return exact in (self.exact, *self.of_0001[1:])


def identity_of(params: dict[str, Any]) -> Identity:
    """Compute the digests of params that are plain JSON data."""
    return Identity(
        work=_digest_without(params, _may_be_credential, _ANY_PASSWORD),
        exact=_digest_without(params, _is_credential, _PLAIN_PASSWORD),
        of_0001=(
            _digest_without(params, _is_suspect, _ANY_PASSWORD),
            _digest_without(params, _is_suspect_and_no_token, _ANY_PASSWORD),
        ),
    )


def _digest_without(
    params: dict[str, Any], is_left_out: _IsLeftOut, password_patterns: tuple[str, ...]
) -> str:
    """A digest of the params without some values, and without the passwords inside texts."""

    def blanked(name: str, value: Any) -> Any:
        if is_left_out(snake_case(name), value):
            return MASK
        if isinstance(value, dict):
            return {key: blanked(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [
                blanked(_suspect_option(previous, item) or name, item)
                for previous, item in pairwise(["", *value])
            ]
        if isinstance(value, str):
            return _without_passwords(value, password_patterns)
        return value

    return digest(json.dumps(blanked("", params), sort_keys=True))


def _without_passwords(text: str, patterns: tuple[str, ...]) -> str:
    spans = []
    for pattern in patterns:
        for match in re.finditer(pattern, text, re.IGNORECASE):
            spans.append(match.span(match.lastindex or 0))
    return blank(text, spans)


def _suspect_option(previous: Any, item: Any) -> str:
    """In a list of arguments, the option that `item` is the value of, if its name is suspect."""
    is_option = isinstance(previous, str) and re.fullmatch(r"-(?!-no-)[\w-]+", previous)
    if is_option and re.search(_SUSPECT, snake_case(previous)) and not str(item).startswith("--"):
        return str(previous)
    return ""


def _is_credential(name: str, value: Any) -> bool:
    """Whether the value is unmistakably a credential."""
    if not _may_be_credential(name, value):
        return False
    text = str(value)
    name = _with_underscores(name)
    if name.endswith("authorization"):
        return bool(re.match(r"(?i)(bearer|basic|token) ", text))
    if not re.search(_CREDENTIAL, name):
        return False
    may_be_pin = bool(re.search(_PASSWORD, name)) and len(text) >= 4
    return may_be_pin or not text.isdigit()


def _may_be_credential(name: str, value: Any) -> bool:
    """Whether the value is suspect, and is not plainly something else, such as an id."""
    if isinstance(value, (dict, list)):  # beside its password, a login has a user and a host
        return False
    if not _is_suspect(name, value):
        return False
    text = str(value)
    name = _with_underscores(name)
    if re.search(_CREDENTIAL, name):
        is_working_directory = name == "pwd" and re.match(r"[/~]|\w:\\", text)
        return not is_working_directory
    is_surrogate_key = re.search(_SURROGATE_KEY, name) and len(text) < 16
    is_numeric_id = text.isdigit() and name.endswith(("key", "id"))
    return not (is_surrogate_key or is_numeric_id)


def _is_suspect(name: str, value: Any) -> bool:
    """Whether the name suggests a credential, and the value could be one."""
    if not re.search(_SUSPECT, name) or re.search(_PAGING, name) or isinstance(value, bool):
        return False
    if re.search(rf"{_PASSWORD}|(?:{_STRONG})s?$", name):
        return True
    if not isinstance(value, str) or len(value) < 8:
        return False
    looks_random = re.match(r"(?i)(?=\S{0,64}\d)(?=\S{0,64}[a-z])[^\s'\"]{6}", value)
    return bool(re.search(r"(?:token|pass|pw)$", name) or looks_random)


def _is_suspect_and_no_token(name: str, value: Any) -> bool:
    return _is_suspect(name, value) and not re.search(_ANY_TOKEN, name)


def _with_underscores(name: str) -> str:
    return re.sub(r"[ -]", "_", name)
