"""The driver's connection as the script gets it: it cannot commit, and its statements are seen."""

from __future__ import annotations

from typing import Any, Protocol

_LEADS_TO_DRIVER = ("connection", "driver_connection", "dbapi_connection")
_ENDS_TRANSACTION = ("commit", "rollback", "begin", "autocommit")
_WRITES_WITHOUT_TEXT = ("callproc", "bulk_copy")
_HARMLESS = ("description", "rowcount", "info", "is_valid", "is_active", "cursor", "close")


class Watcher(Protocol):
    def note_statement(self, sql: str) -> None: ...
    def check_statement(self, sql: str) -> None: ...
    def mark_dirty(self) -> None: ...
    def refuse(self, action: str) -> None: ...


class Watched:
    """Stands in for the driver's connection, or for one of its cursors."""

    def __init__(self, inner: Any, watcher: Watcher, *, is_cursor: bool = False) -> None:
        # Not by assignment, which `__setattr__` passes on to the driver.
        vars(self).update(_inner=inner, _watcher=watcher, _is_cursor=is_cursor)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._inner, name)
        if name in _LEADS_TO_DRIVER:
            return Watched(attribute, self._watcher)
        if not callable(attribute):
            if not _is_harmless(name):
                self._watcher.mark_dirty()  # it may lead to the driver by another way
            return attribute

        def call(*args: Any, **kwargs: Any) -> Any:
            self._before_call(name, args)
            result = attribute(*args, **kwargs)
            is_cursor = hasattr(result, "executemany")
            return Watched(result, self._watcher, is_cursor=True) if is_cursor else result

        return call

    def _before_call(self, method: str, args: tuple[Any, ...]) -> None:
        """Refuse a call that would end the transaction, and report what another may write."""
        closes_connection = method == "close" and not self._is_cursor
        if method in _ENDS_TRANSACTION or closes_connection:
            self._watcher.refuse(f"{method}()")
        if method.startswith("execute") and args and isinstance(args[0], str):
            self._watcher.check_statement(args[0])
            self._watcher.note_statement(args[0])
        elif method in _WRITES_WITHOUT_TEXT:
            self._watcher.note_statement("")
        elif not _is_harmless(method):
            self._watcher.mark_dirty()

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


def _is_harmless(name: str) -> bool:
    return name in _HARMLESS or name.startswith("fetch")
