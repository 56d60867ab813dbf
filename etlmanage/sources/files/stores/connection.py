"""The one connection that a source has to its SFTP or FTP server."""

from __future__ import annotations

import ftplib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

_REFUSALS = (FileNotFoundError, PermissionError, ftplib.error_perm)
"""Errors after which the connection is as good as before."""


class SharedConnection:
    """One connection, which threads take turns at: servers limit how many a user may have.

    `connect` returns a new file system of fsspec's, whose `ftp` is the client of either protocol.
    """

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._filesystem: Any = None
        """None while there is no connection."""
        self._close: Callable[[], object] = lambda: None
        self._users = 0
        self._is_new_for_listing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedConnection, (self._connect,)

    def use(self, request: Callable[[Any], T]) -> T:
        """Call `request` with the client, and once more if a connection that lay idle is lost."""
        if self._pid != os.getpid():
            self._start_afresh()  # the socket is the parent's
        with self._lock:
            may_have_lain_idle = self._filesystem is not None and not self._is_new_for_listing
            if may_have_lain_idle:
                try:
                    return self._call(request)
                except Exception:
                    is_still_connected = self._filesystem is not None
                    if is_still_connected:
                        raise
            return self._call(request)

    def _call(self, request: Callable[[Any], T]) -> T:
        """Connect if need be, and disconnect after any error but a refusal."""
        if self._filesystem is None:
            self._filesystem = self._connect()
            outermost = getattr(self._filesystem, "client", self._filesystem.ftp)  # SSH, for SFTP
            self._close = weakref.finalize(self, _close_in_own_process, outermost, self._pid)
        try:
            return request(self._filesystem.ftp)
        except _REFUSALS:
            raise
        except BaseException:
            self._disconnect()
            raise

    def locked(self) -> AbstractContextManager[object]:
        """Keep other threads off the connection, without connecting."""
        return self._lock

    @contextmanager
    def listing(self) -> Iterator[None]:
        """Hold the connection for a whole listing, and take a new one unless it has other users.

        On a new connection no request is tried again, since it has not lain idle.
        """
        with self._lock:
            self._disconnect_if_unused()
            self._is_new_for_listing = self._filesystem is None
            try:
                yield
            finally:
                self._is_new_for_listing = False

    def keep_open(self) -> Callable[[], None]:
        """Count one more user, who calls the result when done. The last such call disconnects."""
        with self._lock:
            self._users += 1

        def release() -> None:
            with self._lock:
                self._users -= 1
                self._disconnect_if_unused()

        return release

    def _disconnect_if_unused(self) -> None:
        if not self._users:
            self._disconnect()

    def _disconnect(self) -> None:
        self._filesystem = None
        self._close()


def _close_in_own_process(client: Any, pid: int) -> None:
    if pid == os.getpid():
        with suppress(Exception):
            client.close()
