"""Errors as text for the record: without secrets, and whatever their own code does."""

from __future__ import annotations

import builtins
import traceback
from collections.abc import Mapping
from typing import Any

from sqlalchemy.exc import StatementError

from etlmanage.errors import EtlManageError, WorkFailed
from etlmanage.model.limits import MAX_MESSAGE, MAX_TRACEBACK, storable
from etlmanage.secrets.masking import mask

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # since Python 3.11


def work_failed(failures: Mapping[str, BaseException]) -> WorkFailed:
    shown = [f"{name}: {describe(error)}" for name, error in list(failures.items())[:3]]
    more = f"; and {len(failures) - 3} more" if len(failures) > 3 else ""
    error = WorkFailed(f"{len(failures)} failed. {'; '.join(shown)}{more}", failures)
    error.__cause__ = next(iter(failures.values()))
    return error


def describe(error: BaseException) -> str:
    """One line, or a few, for the record. Never raises, whatever the exception's own code does."""
    name = type(error).__name__
    try:
        if isinstance(error, SystemExit):
            return safe_text(f"Exited with {error.code!r}.")
        text = str(error)
        if isinstance(error, _GROUP):
            text = f"{text}, the first being {describe(error.exceptions[0])}"
    except Exception:
        text = "(its text cannot be shown)"
    plain = type(error) is EtlManageError
    return safe_text(text if plain else f"{name}: {text}" if text else name)


def trace_of(error: BaseException) -> str:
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
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (one := waiting.pop()) is not None and one.__traceback__ is not None:
            one.__traceback__ = None
            if isinstance(one, StatementError):
                one.params = None
            waiting += [one.__cause__, one.__context__]
            waiting += one.exceptions if isinstance(one, _GROUP) else []


def safe_text(text: str, limit: int = MAX_MESSAGE) -> str:
    """Without secrets, and fit to store. Masked before the last cut, which could split a secret."""
    return storable(mask(storable(text, limit + 100_000)), limit)
