"""The limits on what users pass and what is stored, and the checks that hold them."""

from __future__ import annotations

from numbers import Integral

from etlmanage.errors import UsageError

MAX_NAME = 500
MAX_WORK_ITEM = 1024
MAX_KEY = 4096
MAX_PARAMS = 64 * 1024
MAX_VALUE = 1024 * 1024
MAX_MESSAGE = 2000
MAX_TRACEBACK = 60_000
MAX_INTEGER = 2**63 - 1


def checked_length(text: str, what: str, limit: int) -> str:
    """Return the text, or refuse it if it is longer than the limit."""
    if len(text) > limit:
        raise UsageError(
            f"{what} has {len(text):,} characters, and the limit is {limit:,}. "
            "Keep the data elsewhere and pass a reference to it."
        )
    return text


def checked_name(name: object, what: str, limit: int = MAX_NAME) -> str:
    """Return the name, if it reads the same in a terminal, a URL and every database."""
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"{what} must be text that is not empty, not {name!r}. Give it a name.")
    if len(name) > limit:
        raise UsageError(f"{what} has {len(name):,} characters. Shorten it to {limit:,}.")
    if name != name.strip() or not name.isprintable():
        raise UsageError(f"{what} {name!r} has outer spaces or control characters. Remove them.")
    return name


def checked_positive(number: object, what: str) -> int:
    """Return the number as an int, or refuse it unless it is whole and at least 1."""
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
        raise UsageError(f"{what} must be a whole number of at least 1, not {number!r}.")
    return int(number)


def storable(text: str, limit: int | None = None) -> str:
    """Escape what a database rejects (NUL, lone surrogates), and cut out the middle to fit."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if limit is None or len(text) <= limit:
        return text
    gap = " ... "
    half = (limit - len(gap)) // 2
    return text[:half] + gap + text[-half:]


def checked_reason(text: object, what: str = "A skip") -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"{what} needs a reason, for whoever reads the ledger later.")
    return text
