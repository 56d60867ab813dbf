"""Files on an FTP server."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from ftplib import FTP, error_perm, error_temp

from etlmanage.sources.files.facts import Listed
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.servers import FileServer, Sink

_UNKNOWN_COMMAND = ("500", "502", "504")
_LINK = re.compile(r"l(?:\S+ +){7}\S+ (?P<name>.+?) -> (?P<target>.+)")
"""A link as LIST shows it, in the manner of `ls -l`."""
_MOST_LINKS = 40


class Ftp(FileServer):
    """Asks with MLSD and MLST, or a server without them, such as vsftpd, with older commands."""

    protocol = "ftp"

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._lacks: set[str] = set()
        self._links: dict[str, str] = {}
        """The target of each link that this listing has met."""

    def list(self) -> list[Listed]:
        self._links = {}
        return super().list()

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        def work(client: FTP) -> Entries:
            found = self._names(client, folder)
            for name in [] if all(found.values()) else self._note_links(client, folder):
                found.pop(name, None)
                try:
                    if target := self._stat(client, folder + name):
                        found[name] = replace(target, is_link=True)
                except PermissionError as error:  # which is also what a dangling link gives
                    if "denied" in str(error).lower():
                        found[name] = None  # it fails again, if the pattern matches it
            return list(found.items())

        return self._connection.use(work)

    def stat(self, path: str) -> Listed | None:
        return self._connection.use(lambda client: self._stat(client, path))

    def _fetch(self, client: FTP, path: str, sink: Sink) -> None:
        with self._refusal_explained(client, path):
            client.retrbinary(f"RETR {path}", sink, 1 << 16)

    def _names(self, client: FTP, folder: str) -> dict[str, Listed | None]:
        with self._refusal_explained(client, folder):
            with self._if_known(client, "MLSD") as is_known:
                if is_known:
                    return {
                        name: self._described(folder + name, facts)
                        for line, facts in client.mlsd(folder.rstrip("/") or "/")
                        if facts.get("type", "").lower() not in ("cdir", "pdir")
                        and (name := posixpath.basename(line)) not in (".", "..", "lost+found")
                    }
            names = map(posixpath.basename, _lines(client, "NLST", folder))
            return {name: None for name in names if name not in (".", "..", "lost+found")}

    def _note_links(self, client: FTP, folder: str) -> Iterator[str]:
        real = self._real(folder)
        links = [link for line in _lines(client, "LIST", folder) if (link := _LINK.fullmatch(line))]
        for link in links:
            self._links[posixpath.join(real, link["name"])] = posixpath.join(real, link["target"])
        return (link["name"] for link in links)

    def _real(self, path: str) -> str:
        real, left, followed = "/", path.split("/"), 0
        while left:
            real = posixpath.normpath(posixpath.join(real, left.pop(0)))
            if real in self._links and followed < _MOST_LINKS:
                real, left, followed = "/", self._links[real].split("/") + left, followed + 1
        return real

    def _stat(self, client: FTP, path: str) -> Listed | None:
        path = path.rstrip("/") or "/"
        with suppress(FileNotFoundError), self._refusal_explained(client, path):
            with self._if_known(client, "MLST") as is_known:
                if is_known:
                    line = client.sendcmd(f"MLST {path}").splitlines()[1].lstrip()
                    facts = re.findall(r"([^=;]+)=([^;]*);", line.partition(" ")[0])
                    if found := self._described(path, {key.lower(): v for key, v in facts}):
                        return found
            return self._described(path, self._probe(client, path))
        return None

    def _probe(self, client: FTP, path: str) -> dict[str, str]:
        """What MLST would say."""
        with suppress(error_perm):
            client.cwd(path)
            return {"type": "dir"}
        client.voidcmd("TYPE I")
        facts = {"type": "file", "size": str(client.size(path))}
        with suppress(error_perm):
            facts["modify"] = client.sendcmd(f"MDTM {path}")[4:]
        return facts

    def _described(self, path: str, facts: Mapping[str, str]) -> Listed | None:
        """None for a link, or if the facts are too few."""
        kind, inode, real = facts.get("type", "").lower(), facts.get("unique"), self._real(path)
        if kind in ("dir", "cdir"):
            return self._listed(path, is_folder=True, identity=inode or real)
        if kind != "file" or "size" not in facts:
            return None
        size, written = int(facts["size"]), None
        with suppress(ValueError):  # a fraction of a second may follow
            moment = datetime.strptime(facts.get("modify", "")[:14], "%Y%m%d%H%M%S")
            written = moment.replace(tzinfo=timezone.utc).timestamp()
        identity = (inode, size, written) if inode else real
        aliases = (self.locate(real),)
        return self._listed(
            path,
            written,
            may_be_local_time=written is not None,  # RFC 3659 asks for UTC, but not all comply
            size=size,
            inode=inode,
            identity=identity,
            aliases=aliases,
        )

    @contextmanager
    def _if_known(self, client: FTP, command: str) -> Iterator[bool]:
        """Ends quietly if the server turns out to lack the command."""
        try:
            yield command not in self._lacks
        except error_perm as error:
            if not str(error).startswith(_UNKNOWN_COMMAND) and _offers_facts(client):
                raise
            self._lacks.add(command)

    @contextmanager
    def _refusal_explained(self, client: FTP, path: str) -> Iterator[None]:
        """FTP has one code for "missing" and "forbidden", so the folder above has to tell."""
        try:
            yield
        except error_perm as error:
            above, name = posixpath.split(path.rstrip("/"))
            if "no such file" in str(error).lower() or (
                name and name not in self._names(client, posixpath.join(above, ""))
            ):
                raise FileNotFoundError(path) from error
            raise PermissionError(str(error)) from error


def _offers_facts(client: FTP) -> bool:
    """A server may refuse a command that it lacks as it refuses a file."""
    with suppress(error_perm):
        return "MLS" in client.sendcmd("FEAT").upper()
    return False


def _lines(client: FTP, command: str, folder: str) -> list[str]:
    """From within the folder, because a server may take an argument for a pattern."""
    lines: list[str] = []
    client.cwd(folder)
    try:
        answer = client.retrlines(command, lines.append)
    except (error_perm, error_temp) as error:
        if "no files found" not in str(error).lower():  # how some servers call an empty folder
            raise
    else:
        if "failed to open" in answer:  # which vsftpd sends with the code for success
            raise PermissionError(answer)
    return lines
