"""What scripts hold: handles without state of their own, each for one object of the runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from etlmanage.model import callbacks

Inner = TypeVar("Inner")

_alive: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by the id of what each stands for


class Handle(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner
        _alive[id(inner)] = self

    def __inner__(self) -> Inner:
        return self._inner


def existing(inner: object) -> Any:
    """So that a script is given the same handle each time, or None if it holds none."""
    return _alive.get(id(inner))


class Callback:
    """A function of the script's. The runtime calls it, and the script gets a handle."""

    def __init__(self, function: Callable[..., Any], what: str, handle: Callable[[Any], Any]):
        callbacks.require_plain(function, what)
        self._function, self._handle = function, handle
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)

    def __call__(self, inner: object, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._handle(inner), *args, **kwargs)
