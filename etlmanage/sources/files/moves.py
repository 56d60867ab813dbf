"""Telling a file that has moved from an equal copy, which is another file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import PurePath
from typing import Generic, TypeVar

from etlmanage.model.records import Piece
from etlmanage.sources.files.facts import FileInfo, Stamp, decode_path
from etlmanage.sources.files.known import KnownFile
from etlmanage.sources.files.stores.base import COARSE_TICK, FileStore, hash_if_there, hash_of

T = TypeVar("T")


def with_uniqueness(files: Sequence[FileInfo]) -> list[FileInfo]:
    """Mark the files without an inode whose size and time no other has, or is about to get."""
    counts = Counter((file.size, file.stamp.time) for file in files if not file.stamp.inode)

    def is_unique(file: FileInfo) -> bool:
        if file.stamp.inode or not file.stamp.time:
            return False
        time_has_passed = (file.age or 0) > COARSE_TICK
        return time_has_passed and counts[file.size, file.stamp.time] == 1

    return [
        replace(file, stamp=replace(file.stamp, is_unique=True)) if is_unique(file) else file
        for file in files
    ]


class SimilarFiles(Generic[T]):
    """An index of files by what a move keeps: their size, with their time or their name."""

    def __init__(self) -> None:
        self._files: dict[tuple[int, str], list[T]] = defaultdict(list)

    def add(self, file: T, size: int, stamp: Stamp, locations: Iterable[str]) -> None:
        for key in self._keys(size, stamp, locations):
            self._files[key].append(file)

    def like(self, size: int, stamp: Stamp, locations: Iterable[str]) -> list[T]:
        """The files of this size that have this time, and then those that have such a name."""
        keys = self._keys(size, stamp, locations)
        return [file for key in keys for file in self._files.get(key, ())]

    @staticmethod
    def _keys(size: int, stamp: Stamp, locations: Iterable[str]) -> list[tuple[int, str]]:
        keys = [(size, stamp.time)] if stamp.time else []
        for location in locations:
            key = (size, f"/{PurePath(location).name}")  # the slash tells a name from a time
            if key not in keys:
                keys.append(key)
        return keys


class Moves:
    """Decides whether the files of one listing are known files that have moved."""

    def __init__(self, store: FileStore, listing: Iterable[FileInfo]) -> None:
        self._store = store
        self._top_folder = store.top_folder()
        self._listed_inodes = {
            (file.stamp.inode, file.stamp.time) for file in listing if file.stamp.inode
        }

    def has_moved(self, known: KnownFile, file: FileInfo) -> bool:
        """Whether `file` is the known one in another place, given that their content is equal."""
        old_stamp = Stamp.parse(known.stamp)
        old_location = decode_path(known.path)
        if old_stamp.time and file.stamp.time and old_stamp.time != file.stamp.time:
            return False
        if self._store.path_of(old_location) == self._store.path_of(file.location):
            return False
        if old_stamp.has_inode_of(file.stamp) or old_location in file.aliases:
            return True
        if (old_stamp.inode, old_stamp.time) in self._listed_inodes:
            return False  # the known file is listed under yet another name
        if not self._paths_suggest_move(old_location, old_stamp, file):
            return False
        return not self._is_still_there(known, old_stamp, equal_file=file)

    def former_locations(self, file: FileInfo) -> list[str]:
        """Where it may have been before it was moved down, such as in/a.csv for in/done/a.csv."""
        top = self._top_folder
        path = PurePath(self._store.path_of(file.location))
        if path.parent == top or not path.is_relative_to(top):
            return []
        *folders, name = path.relative_to(top).parts
        locations = []
        for start, end in combinations(range(len(folders) + 1), 2):
            without_some_folders = top.joinpath(*folders[:start], *folders[end:], name)
            locations.append(self._store.locate(without_some_folders.as_posix()))
        return locations

    def has_grown_from(self, loaded: Piece, file: FileInfo) -> bool:
        """Whether the loaded file is gone, and this longer one begins with its content."""
        old_size = loaded.file_size or 0
        if not 0 < old_size < file.size or self._store.file_at(decode_path(loaded.file_path)):
            return False
        with suppress(FileNotFoundError), self._store.reading_errors(file.location):
            with self._store.open(file.location, "rb") as stream:
                return hash_of(stream, old_size) == loaded.content_hash
        return False

    def _paths_suggest_move(self, old_location: str, old_stamp: Stamp, file: FileInfo) -> bool:
        """Judge a move where no inode matches: on SFTP or S3, or after a move to another disk."""
        old = PurePath(self._store.path_of(old_location))
        new = PurePath(self._store.path_of(file.location))
        if old.name == new.name and _is_subsequence(old.parent.parts, new.parent.parts):
            return True  # in/a.csv is now in/done/a.csv
        if not old_stamp.time or not file.stamp.time:
            return False
        if old.is_relative_to(self._top_folder):
            return old_stamp.is_unique and old.stem in new.name
        if old.name != new.name:
            return False
        # The whole folder may have moved, and the pattern with it.
        old_folder = old.parent.as_posix()
        with self._store.listing_errors(old_folder):
            return not self._store.has_folder(f"{old_folder}/")

    def _is_still_there(self, known: KnownFile, old_stamp: Stamp, equal_file: FileInfo) -> bool:
        """Whether the known file is still at its location. `equal_file` has its content."""
        present = self._store.file_at(decode_path(known.path))
        if present is None or present.size != known.size:
            return False
        if old_stamp.inode and present.stamp.inode:
            return old_stamp.inode == present.stamp.inode
        if old_stamp.time and present.stamp.time:
            if old_stamp.time != present.stamp.time:
                return False
            # Within a second, another file of that size may have taken its name.
            present_hash = hash_if_there(self._store, present.location)
            return present_hash == hash_if_there(self._store, equal_file.location)
        return not old_stamp.version or old_stamp.version == present.stamp.version


def _is_subsequence(shorter: Sequence[str], longer: Sequence[str]) -> bool:
    """Whether `longer` has all items of `shorter` in their order, perhaps with others between."""
    remaining = iter(longer)
    return all(item in remaining for item in shorter)  # `in` uses the iterator up to the match
