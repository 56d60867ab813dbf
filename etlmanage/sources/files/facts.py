"""What is known of a file without reading it, and how the ledger keeps that."""

from __future__ import annotations

import json
import re
import time
from urllib.parse import unquote

from etlmanage.model import encoding
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_KEY, checked_length
from etlmanage.model.records import Piece
from etlmanage.sources.items import key_fields

_MOST_AHEAD = 24 * 3600
"""Seconds. A time further ahead was set by hand, and does not say when a file was written."""


@frozen
class Stamp:
    """What tells that a file is unchanged, or has only moved. A store fills what it knows."""

    version: str | None = None
    """Changes whenever the content may have."""
    inode: str | None = None
    time: str | None = None
    """The time of the last write, on a store where a move keeps it."""
    is_unique: bool = False
    """No other file had this size and time, so they can stand in for an inode."""

    def __str__(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value})

    @classmethod
    def parse(cls, text: str | None) -> Stamp:
        if text and text.startswith("{"):
            return cls(**json.loads(text))
        # Release 0.1 kept the version alone, which on a local disk is the size, mtime and ctime.
        local_version = re.fullmatch(r"\d+ (?P<mtime>-?\d+) -?\d+", text or "")
        if not local_version:
            return cls(version=text)
        mtime_ns = local_version["mtime"]
        has_fraction_of_second = int(mtime_ns) % 10**9 != 0
        return cls(version=text, time=mtime_ns, is_unique=has_fraction_of_second)

    def has_version_of(self, other: Stamp) -> bool:
        return self.version is not None and self.version == other.version

    def has_inode_of(self, other: Stamp) -> bool:
        return self.inode is not None and self.inode == other.inode


@frozen
class FileInfo:
    """A file or a folder, as it was a moment ago."""

    name: str
    """The path as the pattern spells it. A URL is without its server, which may be renamed."""
    location: str
    """The path from anywhere."""
    is_folder: bool = False
    size: int = 0
    stamp: Stamp = Stamp()
    age: float | None = None
    """Seconds since the last write; None if the store does not say."""
    may_be_local_time: bool = False
    """The time behind `age` was taken for UTC, and may be that of the server's zone."""
    identity: object = None
    """Within one listing, equal for all names of one file. None if the store does not say."""
    is_link: bool = False
    """It is a link, or lies behind one."""
    aliases: tuple[str, ...] = ()
    """Other locations of the same file."""

    def piece(self, key_version: int = 0, content_hash: str | None = None) -> Piece:
        name = checked_length(self.name, "A file's path", MAX_KEY)
        return Piece(
            **key_fields(name, name),
            key_version=key_version,
            file_path=encode_path(self.location),
            path_hash=encoding.digest(self.location),
            file_size=self.size,
            file_stamp=str(self.stamp),
            content_hash=content_hash,
        )


def age_of(written: float | None) -> float | None:
    """The seconds since this Unix time. None if it is unknown, or lies far in the future."""
    if written is None:
        return None
    age = time.time() - written
    return None if age < -_MOST_AHEAD else age


def encode_path(location: str) -> str:
    """A location as the ledger stores it: bytes that are not UTF-8, and "%" itself, become %XX."""
    return re.sub("[%\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", location)


def decode_path(text: str | None) -> str:
    """The location that `encode_path` has turned into this text."""
    return unquote(text or "", errors="surrogateescape")
