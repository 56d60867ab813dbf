"""Errors as text for the record: without secrets, and whatever their own code does."""

from __future__ import annotations

import builtins
import traceback
from collections.abc import Mapping
from typing import Any

from sqlalchemy.exc import StatementError

from etlmanage.errors import EtlManageError, WorkFailed
from etlmanage.model.limits import MAX_MESSAGE, MAX_TRACEBACK, storable
from etlmanage.secrets.masking import mask, mask_own_message

_EXCEPTION_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # since Python 3.11
_NAMED_FAILURES = 3
_UNCUT_MARGIN = 100_000
"""How much text beyond its limit is searched for secrets."""


def work_failed(failures: Mapping[str, BaseException]) -> WorkFailed:
    """One error for all these failures. It names the first few, and has the first as its cause."""
    named = list(failures.items())[:_NAMED_FAILURES]
    parts = [f"{name}: {describe(error)}" for name, error in named]
    if len(failures) > len(named):
        parts.append(f"and {len(failures) - len(named)} more")
    error = WorkFailed(f"{len(failures)} failed. {'; '.join(parts)}", failures)
    error.__cause__ = next(iter(failures.values()))
    return error


def describe(error: BaseException) -> str:
    """Describe an error in a line or a few. It never raises, whatever the error's own code does."""
    name = type(error).__name__
    try:
        if isinstance(error, SystemExit):
            return safe_text(f"Exited with {error.code!r}.")
        text = str(error)
        if isinstance(error, _EXCEPTION_GROUP):
            text = f"{text}, the first being {describe(error.exceptions[0])}"
    except Exception:
        text = "(its text cannot be shown)"
    if type(error) is WorkFailed:
        # Its parts are described already, and the rules for prose would garble them after a name
        # such as "password_resets: ".
        return storable(mask_own_message(f"{name}: {text}"), MAX_MESSAGE)
    if type(error) is EtlManageError:
        return safe_text(text)
    return safe_text(f"{name}: {text}" if text else name)


def trace_of(error: BaseException) -> str:
    """The error's traceback, as text that is fit to store."""
    try:
        lines = traceback.format_exception(error)
    except Exception:  # its attributes raise, or hold what the traceback module does not expect
        lines = [*traceback.format_tb(error.__traceback__), describe(error)]
    return safe_text("".join(lines), MAX_TRACEBACK)


def drop_frames(error: BaseException) -> None:
    """Let go of the data that a kept error holds on to. Its traceback stays as a note."""
    if error.__traceback__ is None:
        return
    vars(error).setdefault("__notes__", []).append(f"It came from:\n{trace_of(error)}")
    linked_errors: list[BaseException | None] = [error]
    while linked_errors:
        linked = linked_errors.pop()
        if linked is None or linked.__traceback__ is None:
            continue
        linked.__traceback__ = None
        if isinstance(linked, StatementError):
            linked.params = None
        linked_errors += [linked.__cause__, linked.__context__]
        if isinstance(linked, _EXCEPTION_GROUP):
            linked_errors += linked.exceptions


def safe_text(text: str, limit: int = MAX_MESSAGE) -> str:
    """The text without secrets, and fit to store."""
    # It is masked before the last cut, which could split a secret.
    masked = mask(storable(text, limit + _UNCUT_MARGIN))
    return storable(masked, limit)
