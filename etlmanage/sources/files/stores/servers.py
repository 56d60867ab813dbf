"""What SFTP and FTP have in common.

fsspec connects, so that its configuration applies. The rest goes through its client, because its
own listing hides failures and skips links.
"""

from __future__ import annotations

import ftplib
import hashlib
import io
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

from etlmanage.errors import UsageError
from etlmanage.sources.files.facts import Listed, Stamp, age_of
from etlmanage.sources.files.stores.base import FileSystem, OpenFile
from etlmanage.sources.files.stores.urls import URL, without_password, without_server
from etlmanage.system.temporary import folder_error

T = TypeVar("T")
Sink = Callable[[bytes], object]

_ANSWERS = (FileNotFoundError, PermissionError, ftplib.error_perm)
"""Errors after which the connection is as good as before."""


class Connection:
    """One connection, which threads take turns at: servers limit how many a user may have."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._system: Any = None
        self._close: Callable[[], object] = lambda: None
        self._users = 0
        self._is_listing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._connect,)

    def use(self, work: Callable[[Any], T]) -> T:
        """Tries again on a new connection if the server has closed one that lay idle."""
        if self._pid != os.getpid():
            Connection.__init__(self, self._connect)  # the socket is the parent's
        with self._lock:
            if self._system is not None and not self._is_listing:
                try:
                    return self._try(work)
                except Exception:
                    if self._system is not None:
                        raise
            return self._try(work)

    def _try(self, work: Callable[[Any], T]) -> T:
        if self._system is None:
            self._system = self._connect()
            client = getattr(self._system, "client", self._system.ftp)
            self._close = weakref.finalize(self, _close, client, self._pid)
        try:
            return work(self._system.ftp)
        except _ANSWERS:
            raise
        except BaseException:
            self._disconnect()
            raise

    def turn(self) -> AbstractContextManager[object]:
        return self._lock

    @contextmanager
    def listing(self) -> Iterator[None]:
        """Around a listing. On a new connection no call is tried again, since none lay idle."""
        with self._lock:
            self._disconnect_if_unused()
            self._is_listing = self._system is None
            try:
                yield
            finally:
                self._is_listing = False

    def keep(self) -> Callable[[], None]:
        """Returns a function to call when done. The last user's call closes the connection."""
        with self._lock:
            self._users += 1

        def done() -> None:
            with self._lock:
                self._users -= 1
                self._disconnect_if_unused()

        return done

    def _disconnect_if_unused(self) -> None:
        if not self._users:
            self._disconnect()

    def _disconnect(self) -> None:
        self._system = None
        self._close()


def _close(client: Any, pid: int) -> None:
    if pid == os.getpid():
        with suppress(Exception):
            client.close()


@contextmanager
def _in_temporary_folder() -> Iterator[None]:
    """Around work on a temporary file, whose errors are not the server's."""
    try:
        yield
    except OSError as error:
        raise folder_error(error) from None


class FileServer(FileSystem):
    """A store on one `Connection`, which lasts while a plan or an attempt needs it."""

    protocol: str

    def __init__(self, url: str) -> None:
        from fsspec import get_filesystem_class
        from fsspec.config import apply_config

        shown, parts = without_password(url), URL.fullmatch(url)
        address = parts and re.fullmatch(r"\[?(.*?)\]?(?::(\d+))?", parts["server"])
        if not parts or not address:
            raise UsageError(f"Write the pattern as {self.protocol}://user@host/folder/*.csv.")
        given = {
            "host": address[1],
            "port": address[2] and int(address[2]),
            "username": parts["user"],
            "password": parts["password"],
        }
        kind = get_filesystem_class(self.protocol)
        # With the configuration, so that a worker process need not have it.
        options = apply_config(kind, {name: value for name, value in given.items() if value})
        self._connection = Connection(partial(self.connect, kind, options))
        self._server = shown.removesuffix(parts["path"] or "")
        self._end_of_plan: Callable[[], None] | None = None
        self.pattern = "/" + (parts["path"] or "").lstrip("/")

    @staticmethod
    def connect(kind: Any, options: dict[str, Any]) -> Any:
        return kind(**{**options, "skip_instance_cache": True})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_end_of_plan": None}

    def list(self) -> list[Listed]:
        self.rest()
        with self._connection.listing():
            self._end_of_plan = self._connection.keep()
            try:
                return super().list()
            except BaseException:
                self.rest()
                raise

    def rest(self) -> None:
        done, self._end_of_plan = self._end_of_plan, None
        if done:
            done()

    def locate(self, path: str) -> str:
        return self._server + path

    def path_of(self, location: str) -> str:
        return without_server(location)

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        """From a temporary copy, so that the connection is free while the script reads."""
        from fsspec.compression import compr
        from fsspec.core import get_compression

        path = self.path_of(location)
        compression = get_compression(path, options.get("compression"))
        with _in_temporary_folder():
            copy = TemporaryFile()  # noqa: SIM115

        def keep(block: bytes) -> None:
            with _in_temporary_folder():
                copy.write(block)
                copy.flush()  # or the error would come from a later call

        def fetch(client: Any) -> None:
            with _in_temporary_folder():
                copy.seek(0)
                copy.truncate()
            self._fetch(client, path, keep)
            copy.seek(0)

        try:
            with self.reading(location):
                self._connection.use(fetch)
        except BaseException:
            with suppress(OSError):  # it tries again to write what did not fit
                copy.close()
            raise
        stream: IO[bytes] = compr[compression](copy, mode="r") if compression else copy
        text = {
            name: options[name] for name in ("encoding", "errors", "newline") if name in options
        }
        return stream if "b" in mode else io.TextIOWrapper(stream, **text)

    def content_hash(self, location: str) -> str:
        def fetch(client: Any) -> str:
            found = hashlib.sha256()
            self._fetch(client, self.path_of(location), found.update)
            return found.hexdigest()

        return self._connection.use(fetch)

    def follow(self, location: str) -> OpenFile:
        return KeptConnection(self._connection)

    def _fetch(self, client: Any, path: str, sink: Sink) -> None:
        raise NotImplementedError

    def _listed(self, path: str, written: float | None = None, **facts: Any) -> Listed:
        stamp = Stamp(
            inode=facts.pop("inode", None), time=None if written is None else str(written)
        )
        name = f"{self.protocol}://{path}"
        return Listed(
            name=name, location=self.locate(path), stamp=stamp, age=age_of(written), **facts
        )


class KeptConnection(OpenFile):
    """Follows no file, but keeps the connection open for the attempt."""

    def __init__(self, connection: Connection) -> None:
        self._done = connection.keep()

    def close(self) -> None:
        self._done()
