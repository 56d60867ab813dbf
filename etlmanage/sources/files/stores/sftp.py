"""Files on an SFTP server."""

from __future__ import annotations

import posixpath
import re
import stat
from contextlib import suppress
from typing import Any

from etlmanage.sources.files.facts import FileInfo
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.base import FollowedFile, hash_of
from etlmanage.sources.files.stores.connection import SharedConnection
from etlmanage.sources.files.stores.file_server import FileServer, KeptConnection, Sink

_TIMEOUT = 300
"""Seconds after which an SFTP server that does not answer is given up."""
_MOVES_OPEN_FILES = re.compile(r"OpenSSH(?!_for_Windows)|AsyncSSH|mod_sftp|dropbear|paramiko")
"""The servers that can move a file while it is open.

Those on Windows cannot, and a script must be able to archive its file.
"""


class Sftp(FileServer):
    protocol = "sftp"

    @staticmethod
    def connect(filesystem_class: Any, options: dict[str, Any]) -> Any:
        filesystem = FileServer.connect(filesystem_class, options)
        filesystem.ftp.get_channel().settimeout(_TIMEOUT)
        filesystem.client.get_transport().set_keepalive(30)
        return filesystem

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        def list_folder(client: Any) -> Entries:
            listing = client.listdir_attr(folder.rstrip("/") or "/")
            real_folder = _real_path(client, folder)
            entries: Entries = []
            for attributes in listing:
                name = attributes.filename
                if name != "lost+found":
                    real_path = posixpath.join(real_folder, name)
                    info = self.from_attributes(folder + name, attributes, real_path)
                    entries.append((name, info))
            return entries

        return self._connection.use(list_folder)

    def stat(self, path: str) -> FileInfo | None:
        def stat_path(client: Any) -> FileInfo | None:
            try:
                attributes = client.stat(path)
            except FileNotFoundError:
                return None
            return self.from_attributes(path, attributes, _real_path(client, path))

        return self._connection.use(stat_path)

    def from_attributes(self, path: str, attributes: Any, real_path: str) -> FileInfo | None:
        """Describe a file or folder. None for a link, which takes another request, or a device."""
        kind = stat.S_IFMT(attributes.st_mode or 0)
        if kind not in (0, stat.S_IFREG, stat.S_IFDIR):
            return None
        return self._file_info(
            path,
            written=attributes.st_mtime,
            is_folder=kind == stat.S_IFDIR,
            size=attributes.st_size or 0,
            identity=real_path,
            is_link=real_path != path,
            aliases=(self.locate(real_path),),
        )

    def _download(self, client: Any, path: str, sink: Sink) -> None:
        with client.open(path, "rb") as file:
            file.prefetch()
            while block := file.read(1 << 16):
                sink(block)
        client.normalize("/")  # paramiko may take the end of the connection for that of the file

    def follow(self, location: str) -> FollowedFile:
        return _FollowedSftpFile(self, self._connection, self.path_of(location))


def _real_path(client: Any, path: str) -> str:
    """The path with its links resolved, as far as the server lets this user see."""
    try:
        return str(client.normalize(path))
    except (FileNotFoundError, PermissionError):  # a link may lead out of the user's tree
        return path


class _FollowedSftpFile(KeptConnection):
    """Follows a file by keeping it open on the server, until that connection is lost."""

    def __init__(self, store: Sftp, connection: SharedConnection, path: str) -> None:
        def open_if_movable(client: Any) -> Any:
            software = client.get_channel().get_transport().remote_version
            return client.open(path, "rb") if _MOVES_OPEN_FILES.search(software) else None

        self._file = connection.use(open_if_movable)
        self._store = store
        self._connection = connection
        self._path = path
        super().__init__(connection)

    def stat(self) -> FileInfo | None:
        def stat_open_file(client: Any) -> FileInfo | None:
            if self._file is None or self._file.sftp is not client:
                return None
            try:
                return self._store.from_attributes(self._path, self._file.stat(), self._path)
            except OSError:  # a server that knows open files by their names alone
                return None

        return self._connection.use(stat_open_file)

    def content_hash(self) -> str:
        def hash_open_file(_client: Any) -> str:
            self._file.seek(0)
            return hash_of(self._file)

        return self._connection.use(hash_open_file)

    def close(self) -> None:
        with self._connection.locked(), suppress(Exception):
            if self._file:
                self._file.close()
        super().close()
