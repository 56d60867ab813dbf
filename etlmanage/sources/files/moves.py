"""Telling a file that has moved from an equal copy, which is another file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import PurePath
from typing import Generic, TypeVar

from etlmanage.model.records import Piece
from etlmanage.sources.files.facts import Listed, Stamp, restored
from etlmanage.sources.files.known import KnownFile
from etlmanage.sources.files.stores.base import COARSE_TICK, FileSystem, hash_if_there, hash_of

T = TypeVar("T")


def with_uniqueness(files: Sequence[Listed]) -> list[Listed]:
    """Mark those without an inode whose size and time no other file has, or is about to get."""
    alike = Counter((file.size, file.stamp.time) for file in files if not file.stamp.inode)
    return [
        replace(file, stamp=replace(file.stamp, is_unique=True))
        if file.stamp.time
        and not file.stamp.inode
        and (file.age or 0) > COARSE_TICK
        and alike[file.size, file.stamp.time] == 1
        else file
        for file in files
    ]


class Lookalikes(Generic[T]):
    """Finds files by what a move keeps: their size, with their time or their name."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str | None], list[T]] = defaultdict(list)

    def add(self, one: T, size: int, stamp: Stamp, locations: Iterable[str]) -> None:
        for key in self._keys(size, stamp, locations):
            self._found[key].append(one)

    def like(self, size: int, stamp: Stamp, locations: Iterable[str]) -> list[T]:
        keys = self._keys(size, stamp, locations)
        return [one for key in keys for one in self._found.get(key, ())]

    @staticmethod
    def _keys(size: int, stamp: Stamp, locations: Iterable[str]) -> list[tuple[int, str]]:
        names = [f"/{PurePath(location).name}" for location in locations]
        return [(size, mark) for mark in dict.fromkeys([stamp.time, *names]) if mark]


class Moves:
    """Decides for the files of one listing."""

    def __init__(self, system: FileSystem, listing: Iterable[Listed]) -> None:
        self._system = system
        self._top = system.top_folder()
        self._inodes = {(file.stamp.inode, file.stamp.time) for file in listing if file.stamp.inode}

    def has_moved(self, known: KnownFile, file: Listed) -> bool:
        """Whether `file` is the known one in another place, given that their content is equal."""
        before, now, place = Stamp.parse(known.stamp), file.stamp, restored(known.path)
        if before.time and now.time and before.time != now.time:
            return False
        if self._system.path_of(place) == self._system.path_of(file.location):
            return False
        if before.has_inode_of(now) or place in file.aliases:
            return True
        if (before.inode, before.time) in self._inodes:  # it is listed under yet another name
            return False
        return self._reads_as_move(place, before, file) and not self._is_there(known, before, file)

    def former_places(self, file: Listed) -> list[str]:
        """Where it may have been before it was moved down, such as in/a.csv for in/done/a.csv."""
        path = PurePath(self._system.path_of(file.location))
        if path.parent == self._top or not path.is_relative_to(self._top):
            return []
        *folders, name = path.relative_to(self._top).parts
        return [
            self._system.locate(
                self._top.joinpath(*folders[:start], *folders[end:], name).as_posix()
            )
            for start, end in combinations(range(len(folders) + 1), 2)
        ]

    def has_grown_from(self, before: Piece, file: Listed) -> bool:
        """Whether the file at one of its former places is gone, and it begins as that did."""
        size = before.file_size or 0
        if not 0 < size < file.size or self._system.look(restored(before.file_path)):
            return False
        with suppress(FileNotFoundError), self._system.reading(file.location):
            with self._system.open(file.location, "rb") as stream:
                return hash_of(stream, size) == before.content_hash
        return False

    def _reads_as_move(self, place: str, before: Stamp, file: Listed) -> bool:
        """Without an inode that matches: on SFTP or S3, or after a move to another disk."""
        old, new = (PurePath(self._system.path_of(one)) for one in (place, file.location))
        folders = iter(new.parent.parts)
        if old.name == new.name and all(one in folders for one in old.parent.parts):
            return True  # in/a.csv is now in/done/a.csv
        if not before.time or not file.stamp.time:
            return False
        if old.is_relative_to(self._top):
            return before.is_unique and old.stem in new.name
        if old.name != new.name:
            return False
        with self._system.listing(old.parent.as_posix()):  # the pattern may have moved with it
            return not self._system.has_folder(f"{old.parent.as_posix()}/")

    def _is_there(self, known: KnownFile, before: Stamp, like: Listed) -> bool:
        found = self._system.look(restored(known.path))
        if found is None or found.size != known.size:
            return False
        now = found.stamp
        if before.inode and now.inode:
            return before.inode == now.inode
        if before.time and now.time:
            # Within a second, another file of that size may have taken its name.
            content = partial(hash_if_there, self._system)
            return before.time == now.time and content(found.location) == content(like.location)
        return before.version == now.version or not before.version
