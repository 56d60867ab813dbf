"""Files on an FTP server."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from ftplib import FTP, error_perm, error_temp

from etlmanage.sources.files.facts import FileInfo
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.file_server import FileServer, Sink

_UNKNOWN_COMMAND = ("500", "502", "504")
_LINK = re.compile(r"l(?:\S+ +){7}\S+ (?P<name>.+?) -> (?P<target>.+)")
"""A link as LIST shows it, in the manner of `ls -l`."""
_MOST_LINKS = 40
"""How many links are followed in one path. More may be a circle."""
_IGNORED_NAMES = (".", "..", "lost+found")


class Ftp(FileServer):
    """Asks with MLSD and MLST, or a server without them, such as vsftpd, with older commands."""

    protocol = "ftp"

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._missing_commands: set[str] = set()
        self._link_targets: dict[str, str] = {}
        """The target of each link that this listing has met."""

    def list_files(self) -> list[FileInfo]:
        self._link_targets = {}
        return super().list_files()

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        return self._connection.use(lambda client: self._entries(client, folder))

    def stat(self, path: str) -> FileInfo | None:
        return self._connection.use(lambda client: self._stat(client, path))

    def _download(self, client: FTP, path: str, sink: Sink) -> None:
        with self._refusal_explained(client, path):
            client.retrbinary(f"RETR {path}", sink, 1 << 16)

    def _entries(self, client: FTP, folder: str) -> Entries:
        by_name = self._list_folder(client, folder)
        if all(by_name.values()):
            return list(by_name.items())
        # Those without facts may be links, which only LIST shows.
        for name in self._find_links(client, folder):
            by_name.pop(name, None)
            try:
                if target := self._stat(client, folder + name):
                    by_name[name] = replace(target, is_link=True)
            except PermissionError as error:  # which is also what a dangling link gives
                if "denied" in str(error).lower():
                    by_name[name] = None  # it fails again, if the pattern matches it
        return list(by_name.items())

    def _list_folder(self, client: FTP, folder: str) -> dict[str, FileInfo | None]:
        """The names in a folder, each with its facts if the server gives enough of them."""
        with self._refusal_explained(client, folder):
            if "MLSD" not in self._missing_commands:
                with self._unless_missing(client, "MLSD"):
                    return self._list_with_facts(client, folder)
            names = [posixpath.basename(line) for line in _lines(client, "NLST", folder)]
            return {name: None for name in names if name not in _IGNORED_NAMES}

    def _list_with_facts(self, client: FTP, folder: str) -> dict[str, FileInfo | None]:
        by_name = {}
        for path, facts in client.mlsd(folder.rstrip("/") or "/"):
            name = posixpath.basename(path)
            is_itself_or_parent = facts.get("type", "").lower() in ("cdir", "pdir")
            if not is_itself_or_parent and name not in _IGNORED_NAMES:
                by_name[name] = self._from_facts(folder + name, facts)
        return by_name

    def _find_links(self, client: FTP, folder: str) -> list[str]:
        """Note the targets of the links in a folder, and return their names."""
        real_folder = self._real_path(folder)
        names = []
        for line in _lines(client, "LIST", folder):
            if link := _LINK.fullmatch(line):
                path = posixpath.join(real_folder, link["name"])
                self._link_targets[path] = posixpath.join(real_folder, link["target"])
                names.append(link["name"])
        return names

    def _real_path(self, path: str) -> str:
        """The path with the links resolved that this listing has met."""
        real = "/"
        parts = path.split("/")
        links_followed = 0
        while parts:
            real = posixpath.normpath(posixpath.join(real, parts.pop(0)))
            if real in self._link_targets and links_followed < _MOST_LINKS:
                parts = self._link_targets[real].split("/") + parts
                real = "/"
                links_followed += 1
        return real

    def _stat(self, client: FTP, path: str) -> FileInfo | None:
        path = path.rstrip("/") or "/"
        with suppress(FileNotFoundError), self._refusal_explained(client, path):
            if "MLST" not in self._missing_commands:
                with self._unless_missing(client, "MLST"):
                    if info := self._from_facts(path, _facts_by_mlst(client, path)):
                        return info
            return self._from_facts(path, _facts_by_older_commands(client, path))
        return None

    def _from_facts(self, path: str, facts: Mapping[str, str]) -> FileInfo | None:
        """Describe a file or folder by the facts of MLST. None for a link, or if too few came."""
        kind = facts.get("type", "").lower()
        inode = facts.get("unique")
        real_path = self._real_path(path)
        if kind in ("dir", "cdir"):
            return self._file_info(path, is_folder=True, identity=inode or real_path)
        if kind != "file" or "size" not in facts:
            return None
        size = int(facts["size"])
        written = _unix_time(facts.get("modify", ""))
        return self._file_info(
            path,
            written=written,
            may_be_local_time=written is not None,  # RFC 3659 asks for UTC, but not all comply
            size=size,
            inode=inode,
            identity=(inode, size, written) if inode else real_path,
            aliases=(self.locate(real_path),),
        )

    @contextmanager
    def _unless_missing(self, client: FTP, command: str) -> Iterator[None]:
        """End the block quietly if the server turns out to lack the command, and remember that."""
        try:
            yield
        except error_perm as error:
            if not str(error).startswith(_UNKNOWN_COMMAND) and _offers_facts(client):
                raise
            self._missing_commands.add(command)

    @contextmanager
    def _refusal_explained(self, client: FTP, path: str) -> Iterator[None]:
        """Turn a refusal into FileNotFoundError or PermissionError. FTP has one code for both."""
        try:
            yield
        except error_perm as error:
            if "no such file" in str(error).lower() or self._is_unlisted(client, path):
                raise FileNotFoundError(path) from error
            raise PermissionError(str(error)) from error

    def _is_unlisted(self, client: FTP, path: str) -> bool:
        """Whether the folder above it has no such name."""
        parent, name = posixpath.split(path.rstrip("/"))
        if not name:
            return False
        return name not in self._list_folder(client, posixpath.join(parent, ""))


def _facts_by_mlst(client: FTP, path: str) -> dict[str, str]:
    # The answer's second line is like " type=file;size=12; /in/a.csv".
    line = client.sendcmd(f"MLST {path}").splitlines()[1].lstrip()
    facts, _, _ = line.partition(" ")
    return {name.lower(): value for name, value in re.findall(r"([^=;]+)=([^;]*);", facts)}


def _facts_by_older_commands(client: FTP, path: str) -> dict[str, str]:
    """Find out what MLST would say."""
    with suppress(error_perm):
        client.cwd(path)
        return {"type": "dir"}
    client.voidcmd("TYPE I")
    facts = {"type": "file", "size": str(client.size(path))}
    with suppress(error_perm):
        facts["modify"] = client.sendcmd(f"MDTM {path}")[4:]  # after the reply's code
    return facts


def _unix_time(text: str) -> float | None:
    """The seconds for a time as FTP writes it, taken as UTC. None if it is no such time."""
    try:
        moment = datetime.strptime(text[:14], "%Y%m%d%H%M%S")  # a fraction of a second may follow
    except ValueError:
        return None
    return moment.replace(tzinfo=timezone.utc).timestamp()


def _offers_facts(client: FTP) -> bool:
    """Whether the server says that it has MLST. It may refuse what it lacks as it does a file."""
    with suppress(error_perm):
        return "MLS" in client.sendcmd("FEAT").upper()
    return False


def _lines(client: FTP, command: str, folder: str) -> list[str]:
    """List a folder with NLST or LIST."""
    lines: list[str] = []
    client.cwd(folder)  # as an argument, a server may take it for a pattern
    try:
        answer = client.retrlines(command, lines.append)
    except (error_perm, error_temp) as error:
        if "no files found" not in str(error).lower():  # how some servers call an empty folder
            raise
    else:
        if "failed to open" in answer:  # which vsftpd sends with the code for success
            raise PermissionError(answer)
    return lines
