"""From the way that a block ended to what the record says."""

from __future__ import annotations

import traceback
from dataclasses import dataclass

from etlmanage.errors import EtlManageError, Stopped
from etlmanage.masking import mask
from etlmanage.records import InstanceStatus
from etlmanage.values import MAX_INTEGER, MAX_MESSAGE, MAX_TRACEBACK, storable


@dataclass(frozen=True, kw_only=True)
class Ending:
    status: InstanceStatus
    code: int
    message: str | None = None
    traceback: str | None = None


SUCCESS = Ending(status=InstanceStatus.SUCCEEDED, code=0)


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


def ending_of(error: BaseException, stop_code: int | None) -> Ending:
    """`stop_code` is set once a stop has begun, whatever the script then made of the exception."""
    trace = safe_text("".join(traceback.format_exception(error)), MAX_TRACEBACK)
    if isinstance(error, Stopped):
        stop_code = stop_code or int(error.code or 143)
    if stop_code or isinstance(error, KeyboardInterrupt):
        code = stop_code or 130
        how = "Interrupted by Ctrl-C." if code == 130 else "Stopped by SIGTERM or etlmanage stop."
        return Ending(status=InstanceStatus.STOPPED, code=code, message=how, traceback=trace)
    code = 1
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        code = error.code if abs(error.code) <= MAX_INTEGER else 1
    return Ending(status=InstanceStatus.FAILED, code=code, message=describe(error), traceback=trace)


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return safe_text(f"Exited with {error.code!r}.")
    try:
        text = str(error)
    except Exception:
        text = "(its text cannot be shown)"
    name = type(error).__name__
    plain = type(error) is EtlManageError
    return safe_text(text if plain else f"{name}: {text}" if text else name)


def safe_text(text: str, limit: int = MAX_MESSAGE) -> str:
    """Without secrets, and fit to store. Masked before the last cut, which could split a secret."""
    return storable(mask(storable(text, limit + 100_000)), limit)
