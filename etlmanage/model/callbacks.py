"""The script's own functions, which must have done their work by the time that they return."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Awaitable
from functools import partial

from etlmanage.errors import UsageError

_ADVICE = "Use a plain function, without async or yield. It may call asyncio.run()."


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
    # A callable object has its code in `__call__`.
    candidates = (function, type(function).__call__)
    is_async = any(map(_is_async, candidates))
    if is_async or (not may_yield and any(map(inspect.isgeneratorfunction, candidates))):
        raise UsageError(f"{what} would return while its work has not been done. {_ADVICE}")


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def refuse_lazy(result: object, what: str) -> None:
    """Refuse a result whose work has yet to be done, such as a coroutine.

    A wrapper or a lambda hides the function that makes it from `require_plain`.
    """
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
    elif not isinstance(result, (Awaitable, AsyncGenerator, map, filter)):
        return
    raise UsageError(
        f"{what} returned a {type(result).__name__}, so its work has not been done. {_ADVICE}"
    )
