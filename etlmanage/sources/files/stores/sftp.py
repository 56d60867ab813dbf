"""Files on an SFTP server."""

from __future__ import annotations

import posixpath
import re
import stat
from contextlib import suppress
from functools import partial
from typing import Any

from etlmanage.sources.files.facts import Listed
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.base import OpenFile, hash_of
from etlmanage.sources.files.stores.servers import Connection, FileServer, KeptConnection, Sink

_SILENCE = 300
"""Seconds after which an SFTP server that does not answer is given up."""
_MOVES_OPEN_FILES = re.compile(r"OpenSSH(?!_for_Windows)|AsyncSSH|mod_sftp|dropbear|paramiko")
"""Servers on Windows refuse that, and a script must be able to archive its file."""


class Sftp(FileServer):
    protocol = "sftp"

    @staticmethod
    def connect(kind: Any, options: dict[str, Any]) -> Any:
        system = FileServer.connect(kind, options)
        system.ftp.get_channel().settimeout(_SILENCE)
        system.client.get_transport().set_keepalive(30)
        return system

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        def work(client: Any) -> Entries:
            found = client.listdir_attr(folder.rstrip("/") or "/")
            real = self._real(client, folder)
            return [
                (name, self.described(folder + name, one, posixpath.join(real, name)))
                for one in found
                if (name := one.filename) != "lost+found"
            ]

        return self._connection.use(work)

    def stat(self, path: str) -> Listed | None:
        def work(client: Any) -> Listed | None:
            try:
                found = client.stat(path)
            except FileNotFoundError:
                return None
            return self.described(path, found, self._real(client, path))

        return self._connection.use(work)

    @staticmethod
    def _real(client: Any, path: str) -> str:
        try:
            return str(client.normalize(path))
        except (FileNotFoundError, PermissionError):  # a link may lead out of the user's tree
            return path

    def described(self, path: str, found: Any, real: str) -> Listed | None:
        """None for a link, which takes another request, and for a device or the like."""
        kind = stat.S_IFMT(found.st_mode or 0)
        if kind not in (0, stat.S_IFREG, stat.S_IFDIR):
            return None
        return self._listed(
            path,
            found.st_mtime,
            is_folder=kind == stat.S_IFDIR,
            size=found.st_size or 0,
            identity=real,
            is_link=real != path,
            aliases=(self.locate(real),),
        )

    def _fetch(self, client: Any, path: str, sink: Sink) -> None:
        with client.open(path, "rb") as file:
            file.prefetch()
            while block := file.read(1 << 16):
                sink(block)
        client.normalize("/")  # paramiko may take the end of the connection for that of the file

    def follow(self, location: str) -> OpenFile:
        return _OpenSftpFile(self, self._connection, self.path_of(location))


class _OpenSftpFile(KeptConnection):
    """It knows nothing more once its connection is lost."""

    def __init__(self, system: Sftp, connection: Connection, path: str) -> None:
        def open(client: Any) -> Any:
            software = client.get_channel().get_transport().remote_version
            return client.open(path, "rb") if _MOVES_OPEN_FILES.search(software) else None

        self._file = connection.use(open)
        self._describe = partial(system.described, path, real=path)
        self._connection = connection
        super().__init__(connection)

    def look(self) -> Listed | None:
        def work(client: Any) -> Listed | None:
            if self._file is None or self._file.sftp is not client:
                return None
            try:
                return self._describe(self._file.stat())
            except OSError:  # a server that knows open files by their names alone
                return None

        return self._connection.use(work)

    def content_hash(self) -> str:
        def work(_: Any) -> str:
            self._file.seek(0)
            return hash_of(self._file)

        return self._connection.use(work)

    def close(self) -> None:
        with self._connection.turn(), suppress(Exception):
            if self._file:
                self._file.close()
        super().close()
