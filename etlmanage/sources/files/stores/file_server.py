"""What SFTP and FTP have in common.

fsspec connects, so that its configuration applies. The rest goes through its client, because its
own listing hides failures and skips links.
"""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any

from etlmanage.errors import UsageError
from etlmanage.sources.files.facts import FileInfo, Stamp, age_of
from etlmanage.sources.files.stores.base import FileStore, FollowedFile
from etlmanage.sources.files.stores.connection import SharedConnection
from etlmanage.sources.files.stores.urls import URL, without_password, without_server
from etlmanage.system.temporary import folder_error

Sink = Callable[[bytes], object]
"""Takes the content of a file, a block at a time."""

_HOST_AND_PORT = re.compile(r"\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?")
_TEXT_OPTIONS = ("encoding", "errors", "newline")


class FileServer(FileStore):
    """A store on one connection, which lasts while a plan or an attempt needs it."""

    protocol: str

    def __init__(self, url: str) -> None:
        from fsspec import get_filesystem_class
        from fsspec.config import apply_config

        shown_url = without_password(url)
        parts = URL.fullmatch(url)
        address = _HOST_AND_PORT.fullmatch(parts["server"]) if parts else None
        if not parts or not address:
            raise UsageError(f"Write the pattern as {self.protocol}://user@host/folder/*.csv.")
        from_url = {
            "host": address["host"],
            "port": int(address["port"]) if address["port"] else None,
            "username": parts["user"],
            "password": parts["password"],
        }
        given = {name: value for name, value in from_url.items() if value}
        filesystem_class = get_filesystem_class(self.protocol)
        # With the configuration, so that a worker process need not have it.
        options = apply_config(filesystem_class, given)
        self._connection = SharedConnection(partial(self.connect, filesystem_class, options))
        self._release_connection: Callable[[], None] | None = None
        """Set while the plan keeps the connection open."""
        path = parts["path"] or ""
        self._server = shown_url.removesuffix(path)
        self.pattern = "/" + path.lstrip("/")

    @staticmethod
    def connect(filesystem_class: Any, options: dict[str, Any]) -> Any:
        options = {**options, "skip_instance_cache": True}
        return filesystem_class(**options)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_release_connection": None}

    def list_files(self) -> list[FileInfo]:
        self.release()
        with self._connection.listing():
            self._release_connection = self._connection.keep_open()
            try:
                return super().list_files()
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        release_connection = self._release_connection
        self._release_connection = None
        if release_connection:
            release_connection()

    def locate(self, path: str) -> str:
        return self._server + path

    def path_of(self, location: str) -> str:
        return without_server(location)

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        """Open a temporary copy, so that the connection is free while the script reads."""
        from fsspec.compression import compr
        from fsspec.core import get_compression

        compression = get_compression(self.path_of(location), options.get("compression"))
        stream = self._temporary_copy(location)
        if compression:
            stream = compr[compression](stream, mode="r")
        if "b" in mode:
            return stream
        text_options = {name: options[name] for name in _TEXT_OPTIONS if name in options}
        return io.TextIOWrapper(stream, **text_options)

    def _temporary_copy(self, location: str) -> IO[bytes]:
        with _temporary_folder_errors():
            copy = TemporaryFile()  # noqa: SIM115

        def write(block: bytes) -> None:
            with _temporary_folder_errors():
                copy.write(block)
                copy.flush()  # or the error would come from a later call

        def download(client: Any) -> None:
            with _temporary_folder_errors():  # this may be the second try
                copy.seek(0)
                copy.truncate()
            self._download(client, self.path_of(location), write)
            copy.seek(0)

        try:
            with self.reading_errors(location):
                self._connection.use(download)
        except BaseException:
            with suppress(OSError):  # it tries again to write what did not fit
                copy.close()
            raise
        return copy

    def content_hash(self, location: str) -> str:
        def download(client: Any) -> str:
            digest = hashlib.sha256()
            self._download(client, self.path_of(location), digest.update)
            return digest.hexdigest()

        return self._connection.use(download)

    def follow(self, location: str) -> FollowedFile:
        return KeptConnection(self._connection)

    def _download(self, client: Any, path: str, sink: Sink) -> None:
        raise NotImplementedError

    def _file_info(
        self, path: str, *, written: float | None = None, inode: str | None = None, **facts: Any
    ) -> FileInfo:
        """Describe a file or folder. `facts` are further fields of `FileInfo`."""
        return FileInfo(
            name=f"{self.protocol}://{path}",
            location=self.locate(path),
            stamp=Stamp(inode=inode, time=None if written is None else str(written)),
            age=age_of(written),
            **facts,
        )


class KeptConnection(FollowedFile):
    """Follows no file, but keeps the connection open for the attempt."""

    def __init__(self, connection: SharedConnection) -> None:
        self._release_connection = connection.keep_open()

    def close(self) -> None:
        self._release_connection()


@contextmanager
def _temporary_folder_errors() -> Iterator[None]:
    """Report an error of a temporary file as that of its folder, and not of the server."""
    try:
        yield
    except OSError as error:
        raise folder_error(error) from None
