"""Takes secrets out of text and params before they are stored or shown.

A secret is found by its name (a key, an option, a variable), by the shape of the text around it, or
because it has been seen before. The regular expressions are in `patterns`.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

from etlmanage.model.masks import (
    MASK,
    blank,
    masked_parts,
    snake_case,
    with_field_names,
    without_numbers,
)
from etlmanage.secrets import patterns

_SHORTEST = 4  # masking every "1" because some password is "1" would garble all text
_SHORTEST_TOKEN = 8
_LONGEST_SHOWN = 10_000
_NAME_DISTANCE = 80
"""How many characters before a value its name is looked for."""

_MOST_NAMES = 10_000
"""How many names and keys with secrets are kept in mind. A job may have millions of keys."""

_Span = tuple[int, int]
"""Where a secret starts and ends in a text."""

_known: set[str] = set()
"""The secrets that this process has seen, each in all its spellings."""


class _KnownName(NamedTuple):
    shown: str
    secrets: set[str]


_known_names: OrderedDict[str, _KnownName] = OrderedDict()
"""The names and keys with secrets that this process has used, the latest last."""


def remember(secret: object) -> None:
    """Mask this value from now on wherever it shows, in whatever words."""
    if type(secret) not in (str, int):
        return
    text = str(secret)
    if len(text) >= _SHORTEST:
        _known.update(_spellings([text]))


def remember_name(name: str, shown_name: str | None) -> None:
    """From now on, put `shown_name` in place of this name or key, and mask its secrets anywhere."""
    if shown_name is None or name in shown_name:
        return
    secrets = []
    for part in masked_parts(name, without_numbers(shown_name)):
        unescaped = re.sub(patterns.ESCAPE, "", part)
        secrets += [form for form in (part, unquote(part), unescaped) if len(form) >= _SHORTEST]
    _known_names.pop(name, None)
    _known_names[name] = _KnownName(shown=shown_name, secrets=_spellings(secrets))
    if len(_known_names) > _MOST_NAMES:
        _known_names.popitem(last=False)


def remember_params(params: Mapping[str, Any]) -> None:
    """Mask the credentials among these params from now on."""
    _remember_secrets_in(with_field_names(params))


def mask(text: str) -> str:
    """Mask all secrets in a text from anywhere, such as a script's error or log."""
    text = _with_shown_names(text)
    return blank(text, [*_spans_matching(text, patterns.IN_TEXT), *_spans_of_seen(text)])


def mask_own_message(text: str) -> str:
    """Mask a message of etlmanage's own, in which only the names and values are a user's.

    The rules for prose would garble its words, as those after "password_resets: ".
    """
    text = _with_shown_names(text)
    return blank(text, [*_spans_matching(text, patterns.IN_OWN_MESSAGES), *_spans_of_seen(text)])


def mask_output(text: str) -> str:
    """Mask what a command or a page is about to show.

    Messages were masked when they were stored, and the rules for prose would garble a name such as
    `cookies:daily`. So this masks only known names, and the passwords of connections.
    """
    if _is_plain(text):  # as most cells of a long listing are
        return text
    text = _with_shown_names(text)
    return blank(text, _spans_matching(text, patterns.IN_CONNECTIONS))


def _with_shown_names(text: str) -> str:
    """Replace the known names. The longest go first, since a step's begins with its job's."""
    found = [(name, known.shown) for name, known in list(_known_names.items()) if name in text]
    for name, shown_name in sorted(found, key=lambda pair: len(pair[0]), reverse=True):
        text = text.replace(name, shown_name)
    return text


def shown(text: str, of: object = None) -> str:
    """A name, key or checkpoint as views show it. `of` is the value that it was made from.

    What was seen elsewhere is left alone, because the result is kept for good.
    """
    if len(text) > _LONGEST_SHOWN:  # cut after it is masked, with room for a secret at the cut
        masked = shown(text[:_LONGEST_SHOWN])
        return f"{masked[: _LONGEST_SHOWN // 2]} ..."
    parts = with_field_names(of) if isinstance(of, (tuple, list, Mapping)) else None
    secrets = _spellings(_secrets_in(parts))
    return blank(text, [*_spans_in_key(text), *_spans_of(text, secrets)])


def shown_path(path: str) -> str:
    """A file's path or URL as views show it. A secret in a folder's name ends with that name."""
    if not _spans_in_key(path):
        return path
    by_parts = re.sub(patterns.PATH_PART, lambda part: shown(f"/{part[0]}")[1:], path)
    return shown(by_parts)  # for the shapes that span several parts


def shown_if_masked(text: str | None, of: object = None) -> str | None:
    """The text as views show it, or None if nothing is masked: a view then uses the text itself."""
    if text is None:
        return None
    masked = shown(text, of)
    return None if masked == text else masked


def mask_params(params: dict[str, Any]) -> Any:
    """A copy of JSON data without the values whose key, at any depth, names a secret."""
    _remember_secrets_in(params)  # first, because another value may repeat a secret
    return _mask_json(params, is_secret=False)


def _mask_json(value: Any, *, is_secret: bool) -> Any:
    """A masked copy. `is_secret` says that the value lies under the name of a secret."""
    if isinstance(value, dict):
        return {
            mask(key): _mask_json(item, is_secret=is_secret or _is_secret(key, item))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            _mask_json(item, is_secret=is_secret or _is_secret(option, item))
            for option, item in _with_secret_options(value)
        ]
    if is_secret and value is not None and not isinstance(value, bool):
        return MASK
    return mask(value) if isinstance(value, str) else value


def mask_command(arguments: Sequence[str]) -> str:
    """A command's arguments as one line for a shell, without secrets."""
    _remember_secrets_in(list(arguments))
    words = []
    for option, argument in _with_secret_options(arguments):
        name, value = _split_setting(argument)
        if _is_secret(option, argument):
            words.append(MASK)
        elif value and _is_secret(name, value):
            words.append(f"{name}={MASK}")
        else:
            words.append(shlex.quote(mask(argument)))  # before quoting can respell a secret
    return mask(" ".join(words))


def holds_password(text: str) -> bool:
    """Whether it is a URL or a connection string with a password. The same in every process."""
    return any(_spans_matching(text, patterns.IN_CONNECTIONS))


def notify_urls(text: str) -> list[str]:
    """Split the value of ETLMANAGE_NOTIFY into its URLs.

    White space parts them, and so does a comma or a semicolon before a scheme.
    """
    urls = [part.strip().rstrip(",;") for part in re.split(patterns.BETWEEN_URLS, text)]
    return [url for url in urls if url]


# Judging a value by its name.


def names_secret(name: str) -> bool:
    return bool(re.search(patterns.SECRET_NAME, snake_case(name)))


def _is_secret(name: str, value: object) -> bool:
    """Whether the value is masked where it stands under that name."""
    return names_secret(name) and not _is_id_or_count(snake_case(name), str(value))


def _is_id_or_count(name: str, value: str) -> bool:
    """Whether it is an id or a count, under a name that only resembles a secret's."""
    if re.search(patterns.SURROGATE_KEY_NAME, name) and not re.search(patterns.PASSWORD, name):
        has_all_kinds = all(re.search(kind, value) for kind in patterns.KINDS_OF_CHARACTER)
        return value.isdigit() or (len(value) < 16 and not has_all_kinds)
    if not re.fullmatch(patterns.SHORT_NUMBER, value):
        return False
    if re.search(patterns.ENDS_IN_SECRET, name):
        return len(value) < _SHORTEST and not re.search(patterns.STRONG_NAME, name)  # pass=2
    return bool(re.search(patterns.ENDS_IN_ID_OR_COUNT, name))


def _is_credential(name: str, value: object) -> bool:
    """Whether the value is masked everywhere. This is therefore stricter than `_is_secret`."""
    name = snake_case(name)
    if not _is_secret(name, value):
        return False
    if re.search(patterns.PAGING_NAME, name) or isinstance(value, bool):
        return False
    if re.search(patterns.CREDENTIAL_NAME, name):
        return True
    if not isinstance(value, str) or len(value) < _SHORTEST_TOKEN:
        return False
    if re.search(patterns.TOKEN_NAME, name):
        return True
    return bool(re.match(patterns.RANDOM, value, re.IGNORECASE))


# Collecting secrets from params, arguments and the environment.


def _remember_secrets_in(value: Any) -> None:
    _known.update(_spellings(_secrets_in(value)))


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """The credentials in a value, at any depth. `name` is the key or option that it is under."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, str(key))
    elif isinstance(value, list):
        for option, item in _with_secret_options(value):
            yield from _secrets_in(item, option or name)
    elif value is not None:
        yield from _secrets_in_text(str(value), name)


def _secrets_in_text(text: str, name: str) -> list[str]:
    """The passwords inside a text, and the text itself or its value if that is a credential."""
    spans = _spans_matching(text, patterns.IN_CONNECTIONS)
    secrets = [unquote(text[start:end]) for start, end in spans]
    if _is_credential(name, text):
        secrets.append(text)
    setting_name, setting_value = _split_setting(text)
    if _is_credential(setting_name, setting_value):
        secrets.append(setting_value)
    return [secret for secret in secrets if len(secret) >= _SHORTEST and not _is_path(secret)]


def _is_path(text: str) -> bool:
    """Whether it names a file or folder, as $PWD and $GOOGLE_APPLICATION_CREDENTIALS do."""
    return os.sep in text and os.path.exists(text)


def _secrets_in_environment() -> set[str]:
    # Another thread may remove a variable meanwhile.
    variables = tuple((name, os.environ.get(name)) for name in os.environ)
    return _secrets_in_variables(variables)


@lru_cache(maxsize=1)
def _secrets_in_variables(variables: tuple[tuple[str, str | None], ...]) -> set[str]:
    environment = dict(variables)
    secrets = list(_secrets_in(environment))
    for url in notify_urls(environment.get("ETLMANAGE_NOTIFY") or ""):
        # Any part of such a URL may be the secret.
        _, _, after_scheme = url.partition("://")
        secrets.append(after_scheme)
        secrets += re.findall(patterns.LONG_URL_PART, url)
    return _spellings(secret for secret in secrets if len(secret) >= _SHORTEST_TOKEN)


def _with_secret_options(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each item, with the option before it if that names a secret: `--password`, else ""."""
    for previous, item in pairwise(["", *items]):
        is_option = isinstance(previous, str) and re.fullmatch(patterns.OPTION, previous)
        if is_option and names_secret(previous) and not str(item).startswith("--"):
            yield previous, item
        else:
            yield "", item


def _split_setting(argument: str) -> tuple[str, str]:
    """The two parts of `name=value`. Both are empty for any other argument."""
    match = re.fullmatch(patterns.SETTING, argument, re.DOTALL)
    return (match[1], match[2]) if match else ("", "")


def _spellings(secrets: Iterable[str]) -> set[str]:
    """Each secret as it is, and as it is escaped in Python, in JSON and in a URL."""
    spellings = set()
    for secret in secrets:
        spellings.add(secret)
        spellings.add(repr(secret)[1:-1])
        spellings.add(json.dumps(secret)[1:-1])
        spellings.add(quote(secret, safe="", errors="replace"))
        spellings.add(quote_plus(secret, safe="", errors="replace"))
    return spellings


# Finding where secrets are in a text.


def _spans_matching(text: str, secret_patterns: Iterable[str]) -> Iterator[_Span]:
    """Where these patterns find a secret, unless the name before it shows an id or a count."""
    for pattern in secret_patterns:
        for match in re.finditer(pattern, text, re.IGNORECASE):
            start, end = match.span(match.lastindex or 0)
            name = _name_before(text, start)
            is_harmless = names_secret(name) and _is_id_or_count(name, text[start:end])
            if not is_harmless:
                yield start, end


def _name_before(text: str, position: int) -> str:
    """The name of the value that starts there, in snake case. Empty if it has none."""
    match = patterns.NAME_BEFORE_VALUE.search(text, max(position - _NAME_DISTANCE, 0), position)
    return snake_case(match[1]) if match else ""


@lru_cache(maxsize=16)  # a key or a checkpoint is written several times
def _spans_in_key(text: str) -> list[_Span]:
    """Where a name, key or checkpoint has secrets."""
    # Compiling the patterns takes longer than a run, and most names, paths and times need none.
    if _is_plain(text):
        return []
    spans = list(_spans_matching(text, patterns.IN_KEYS))
    for match in re.finditer(patterns.NAME_AND_VALUE, text):
        if text.endswith("/", 0, match.start()):  # in a path, it has matched at the slash already
            continue
        value_group = match.lastindex or 0
        if _is_credential(name=match[2], value=match[value_group]):
            spans.append(match.span(value_group))
    return spans


def _is_plain(text: str) -> bool:
    """Whether it is a name, path or time that has no room for a secret."""
    is_token = re.search(patterns.TOKEN_PREFIXES, text)
    return bool(re.fullmatch(patterns.PLAIN_KEY, text) and not is_token)


def _spans_of_seen(text: str) -> Iterator[_Span]:
    """Where the secrets are that this process has seen."""
    secrets = _known | _secrets_in_environment()
    secrets.update(*(known.secrets for known in list(_known_names.values())))
    return _spans_of(text, secrets)


def _spans_of(text: str, secrets: Iterable[str]) -> Iterator[_Span]:
    """Where these very secrets are in the text."""
    for secret in secrets:
        if secret not in text:
            continue
        # The password "postgres" must not eat into "postgresql", nor 2024 into a longer number.
        if secret.isalpha():
            neighbour = patterns.LETTER
        elif secret.isdigit():
            neighbour = patterns.DIGIT
        else:
            neighbour = patterns.NOTHING
        for match in re.finditer(rf"(?<!{neighbour}){re.escape(secret)}(?!{neighbour})", text):
            yield match.span()
