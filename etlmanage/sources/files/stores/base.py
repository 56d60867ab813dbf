"""What a store of files must offer, and the local disk."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from errno import ELOOP, ENOENT, ENOTDIR
from fnmatch import fnmatch, fnmatchcase
from pathlib import Path, PurePath
from typing import IO, Any

from etlmanage.errors import EtlManageError, SourceError, UsageError
from etlmanage.secrets.error_text import describe
from etlmanage.sources.files.facts import Listed, Stamp
from etlmanage.sources.files.patterns import Entries, MissingFolder, fixed_folder, matches

_TICK = 0.05
"""Seconds within which a second write may leave a file's times as they were."""
COARSE_TICK = 2.0
"""The same on a file system that keeps whole seconds."""
_IS_WINDOWS = os.name == "nt"


class OpenFile:
    """Keeps track of a file wherever it is moved. The base class is for stores that cannot."""

    def look(self) -> Listed | None:
        return None

    def is_kept(self) -> bool:
        """Whether it is known to still have a name."""
        return False

    def content_hash(self) -> str:
        raise NotImplementedError

    def close(self) -> None:
        pass


class FileSystem:
    """The files of one pattern. A path is in the store's own spelling; a location is for anyone."""

    wildcard = re.compile(r"[*?[]")
    pattern: str

    def list(self) -> list[Listed]:
        """All matching files, by name. Raises MissingFolder, or SourceError for any failure."""
        found = {file.name: file for file in matches(self, self.pattern)}
        return [found[name] for name in sorted(found)]

    def look(self, location: str) -> Listed | None:
        """The file as it is now; None if it is gone."""
        with self.reading(location):
            found = self.stat(self.path_of(location))
        return None if found is None or found.is_folder else found

    def top_folder(self) -> PurePath:
        """The path of the folder where the pattern's wildcards begin."""
        return PurePath(self.path_of(self.locate(fixed_folder(self, self.pattern))))

    def listing(self, folder: str) -> AbstractContextManager[None]:
        return self._explained(folder, "listed", MissingFolder)

    def reading(self, location: str) -> AbstractContextManager[None]:
        """Lets FileNotFoundError through."""
        return self._explained(self.path_of(location), "read", FileNotFoundError)

    @contextmanager
    def _explained(self, path: str, verb: str, expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (EtlManageError, expected):
            raise
        except Exception as error:  # each protocol's library has errors of its own
            if isinstance(error, PermissionError):
                move = "Let this user read it, or move it out of the pattern's way."
            else:
                move = "Check that it can be reached with these credentials, and run again."
            facts = f"{self.locate(path)} cannot be {verb}: {describe(error).rstrip('.')}"
            raise SourceError(f"{facts}. {move}") from error

    # For kinds of store to fill in.

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        """Raises FileNotFoundError for a missing folder, and any other error for a failure.

        Two hints: only names that begin with `stem` matter, and the subfolders follow if `deep`.
        """
        raise NotImplementedError

    def stat(self, path: str) -> Listed | None:
        """Follows links. None only if there is surely no file or folder."""
        raise NotImplementedError

    def has_folder(self, folder: str) -> bool:
        found = self.stat(folder)
        return bool(found and found.is_folder)

    def fits(self, name: str, part: str) -> bool:
        return fnmatchcase(name, part)

    def locate(self, path: str) -> str:
        raise NotImplementedError

    def path_of(self, location: str) -> str:
        raise NotImplementedError

    def for_script(self, location: str) -> Path | str:
        return self.locate(self.path_of(location))

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        raise NotImplementedError

    def content_hash(self, location: str) -> str:
        with self.open(location, "rb") as file:
            return hash_of(file)

    def follow(self, location: str) -> OpenFile:
        return OpenFile()

    def rest(self) -> None:
        """The plan has handed out its last file, so no connection need be kept."""


def hash_of(file: IO[bytes], most: int = sys.maxsize) -> str:
    found = hashlib.sha256()
    while most and (block := file.read(min(most, 1 << 20))):
        found.update(block)
        most -= len(block)
    return found.hexdigest()


def hash_if_there(system: FileSystem, location: str) -> str | None:
    try:
        with system.reading(location):
            return system.content_hash(location)
    except FileNotFoundError:
        return None


class Local(FileSystem):
    """A disk. A relative pattern keeps to the working directory in which it was given."""

    def __init__(self, pattern: str) -> None:
        self.pattern = os.path.expanduser(pattern).replace(os.sep, "/")
        self._start = os.getcwd()
        self._real_folders: dict[str, str] = {}
        if os.path.isdir(self.pattern):
            example = os.path.join(pattern, "*.csv")
            raise UsageError(f"{pattern} is a folder. Say which of its files to load: {example}")

    def list(self) -> list[Listed]:
        self._real_folders.clear()
        return super().list()

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        # Each ext4 volume has a lost+found, which only root may read.
        names = os.listdir(os.path.join(self._start, folder))
        return [(name, None) for name in names if name != "lost+found"]

    def stat(self, path: str) -> Listed | None:
        location = self.locate(path)
        try:
            found = os.lstat(location)
            if is_link := stat.S_ISLNK(found.st_mode):
                found = os.stat(location)
        except OSError as error:
            if error.errno in (ENOENT, ENOTDIR, ELOOP):
                return None
            raise
        listed = _listed(os.path.normpath(path), location, found)
        if listed and is_link:
            return replace(listed, is_link=True, aliases=(os.path.realpath(location),))
        return listed

    def fits(self, name: str, part: str) -> bool:
        return fnmatch(name, part) and (part.startswith(".") or not name.startswith("."))

    def locate(self, path: str) -> str:
        folder, base = os.path.split(os.path.join(self._start, path))
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], base)

    def path_of(self, location: str) -> str:
        return location

    def for_script(self, location: str) -> Path:
        return Path(location)

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        return open(location, mode, **options)

    def follow(self, location: str) -> OpenFile:
        # Windows would not let the script move a file that is open.
        return OpenFile() if _IS_WINDOWS else _OpenLocalFile(location)

    def nearest_folder(self, folder: str) -> Path | None:
        """A folder that exists, and of which the missing one may be a misspelling."""
        nearest, is_other = Path(), False
        for part in Path(self._start, folder).parts:
            if not os.path.isdir(nearest / part):
                names = {}
                with suppress(OSError):
                    names = {one.name.lower(): one for one in nearest.iterdir() if one.is_dir()}
                if not (close := get_close_matches(part.lower(), names, n=1)):
                    break
                part, is_other = names[close[0]].name, True
            nearest /= part
        return nearest if is_other else None


class _OpenLocalFile(OpenFile):
    def __init__(self, location: str) -> None:
        self._location = location
        self._file = open(location, "rb", buffering=0)  # noqa: SIM115

    def look(self) -> Listed | None:
        try:
            return _listed(self._location, self._location, os.fstat(self._file.fileno()))
        except OSError:  # on a network disk, another machine has deleted it
            return None

    def is_kept(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink > 0

    def content_hash(self) -> str:
        self._file.seek(0)
        return hash_of(self._file)

    def close(self) -> None:
        self._file.close()


def _listed(name: str, location: str, found: os.stat_result) -> Listed | None:
    is_folder = stat.S_ISDIR(found.st_mode)
    if not is_folder and not stat.S_ISREG(found.st_mode):
        return None
    now = time.time()
    age: float | None = now - found.st_mtime
    if found.st_mtime > now:  # set by hand; ctime cannot be, but on Windows it is the creation time
        age = None if _IS_WINDOWS else now - found.st_ctime
    tick = _TICK if found.st_ctime_ns % 10**9 else COARSE_TICK
    shows_next_write = now - found.st_ctime > tick and (age is None or age > tick)
    version = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
    inode = str(found.st_ino) if found.st_ino else None
    return Listed(
        name=name,
        location=location,
        is_folder=is_folder,
        size=found.st_size,
        # Without the device, whose number may change with each mount.
        stamp=Stamp(
            version=version if shows_next_write else None, inode=inode, time=str(found.st_mtime_ns)
        ),
        age=age,
        # With size and time, because some network disks give one inode to several files.
        identity=(found.st_dev, inode, found.st_size, found.st_mtime_ns) if inode else None,
    )
