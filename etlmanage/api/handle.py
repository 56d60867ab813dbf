"""What scripts hold: handles without state of their own, each for one object of the runtime."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from etlmanage.model import callbacks

Inner = TypeVar("Inner")

_handles: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The handles that scripts hold, by the id of the object that each stands for."""


class Handle(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self._inner = inner
        _handles[id(inner)] = self

    def __inner__(self) -> Inner:
        """The runtime's object, for etlmanage itself. The name keeps it out of the public API."""
        return self._inner


def existing_handle(inner: object) -> Any:
    """The handle that the script holds for this object, or None. It gets the same each time."""
    return _handles.get(id(inner))


class Callback:
    """A function of the script's. The runtime calls it, and the script gets a handle."""

    def __init__(self, function: Callable[..., Any], what: str, handle_for: Callable[[Any], Any]):
        callbacks.require_plain(function, what)
        self._function = function
        self._handle_for = handle_for
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)

    def __call__(self, inner: object, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._handle_for(inner), *args, **kwargs)
