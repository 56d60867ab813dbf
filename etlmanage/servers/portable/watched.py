"""The driver's connection as the script gets it: it cannot commit, and its statements are seen."""

from __future__ import annotations

from typing import Any, Protocol

_LEADS_TO_DRIVER = ("connection", "driver_connection", "dbapi_connection")
_ENDS_TRANSACTION = ("commit", "rollback", "begin", "autocommit")
_WRITES = ("callproc", "bulk_copy")
"""Statements that have no text."""
_HARMLESS = ("description", "rowcount", "info", "is_valid", "is_active", "cursor", "close")


class Watcher(Protocol):
    def sending(self, sql: str) -> None: ...
    def screen(self, sql: str) -> None: ...
    def may_have_written(self) -> None: ...
    def refuse(self, what: str) -> None: ...


class Watched:
    """A connection, or one of its cursors."""

    def __init__(self, inner: Any, watcher: Watcher, *, is_cursor: bool = False) -> None:
        vars(self).update(_inner=inner, _watcher=watcher, _is_cursor=is_cursor)

    def __getattr__(self, name: str) -> Any:
        found, watcher = getattr(self._inner, name), self._watcher
        if name in _LEADS_TO_DRIVER:
            return Watched(found, watcher)
        is_harmless = name in _HARMLESS or name.startswith("fetch")
        if not callable(found):
            if not is_harmless:
                watcher.may_have_written()  # it may lead to the driver by another way
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            if name in _ENDS_TRANSACTION or (name == "close" and not self._is_cursor):
                watcher.refuse(f"{name}()")
            if name.startswith("execute") and args and isinstance(args[0], str):
                watcher.screen(args[0])
                watcher.sending(args[0])
            elif name in _WRITES:
                watcher.sending("")
            elif not is_harmless:
                watcher.may_have_written()
            result = found(*args, **kwargs)
            is_cursor = hasattr(result, "executemany")
            return Watched(result, watcher, is_cursor=True) if is_cursor else result

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "autocommit":
            self._watcher.refuse(name)
        setattr(self._inner, name, value)

    def __iter__(self) -> Any:
        return iter(self._inner)

    def __next__(self) -> Any:
        return next(self._inner)

    def __enter__(self) -> Watched:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_cursor:  # a connection's own would commit or close
            self._inner.close()
