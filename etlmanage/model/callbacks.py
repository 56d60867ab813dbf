"""The script's own functions, which must have done their work by the time that they return."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Awaitable
from functools import partial
from typing import Any

from etlmanage.errors import UsageError

_MOVE = "Use a plain function, without async or yield. It may call asyncio.run()."


def require_callable(function: object, what: str) -> None:
    if not callable(function):
        raise UsageError(
            f"{what} must be a function, not a {type(function).__name__}. Pass it without "
            "calling it."
        )


def require_plain(function: object, what: str, *, may_yield: bool = False) -> None:
    """Refuse a function whose call would only make a coroutine or a generator."""
    require_callable(function, what)
    while isinstance(function, partial):
        function = function.func
    tests: list[Any] = [inspect.iscoroutinefunction, inspect.isasyncgenfunction]
    tests += [] if may_yield else [inspect.isgeneratorfunction]
    if any(test(one) for test in tests for one in (function, type(function).__call__)):
        raise UsageError(f"{what} would return while its work has not been done. {_MOVE}")


def refuse_lazy(result: object, what: str) -> None:
    """For what a wrapper or a lambda hides from `require_plain`."""
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
    elif not isinstance(result, (Awaitable, AsyncGenerator, map, filter)):
        return
    raise UsageError(
        f"{what} returned a {type(result).__name__}, so its work has not been done. {_MOVE}"
    )
