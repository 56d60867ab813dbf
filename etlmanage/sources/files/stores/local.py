"""Files on a disk of this machine, or one that it has mounted."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from errno import ELOOP, ENOENT, ENOTDIR
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

from etlmanage.errors import UsageError
from etlmanage.sources.files.facts import FileInfo, Stamp
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.base import COARSE_TICK, FileStore, FollowedFile, hash_of

_TICK = 0.05
"""Seconds within which a second write may leave a file's times as they were."""
_IS_WINDOWS = os.name == "nt"


class Local(FileStore):
    """A disk. A relative pattern keeps to the working directory in which it was given."""

    def __init__(self, pattern: str) -> None:
        self.pattern = os.path.expanduser(pattern).replace(os.sep, "/")
        self._working_directory = os.getcwd()
        self._real_folders: dict[str, str] = {}
        """For each folder met since the last listing began, its path without links."""
        if os.path.isdir(self.pattern):
            example = os.path.join(pattern, "*.csv")
            raise UsageError(f"{pattern} is a folder. Say which of its files to load: {example}")

    def list_files(self) -> list[FileInfo]:
        self._real_folders.clear()
        return super().list_files()

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        # Each ext4 volume has a lost+found, which only root may read.
        names = os.listdir(os.path.join(self._working_directory, folder))
        return [(name, None) for name in names if name != "lost+found"]

    def stat(self, path: str) -> FileInfo | None:
        location = self.locate(path)
        try:
            status = os.lstat(location)
            is_link = stat.S_ISLNK(status.st_mode)
            if is_link:
                status = os.stat(location)
        except OSError as error:
            if error.errno in (ENOENT, ENOTDIR, ELOOP):
                return None
            raise
        info = _file_info(os.path.normpath(path), location, status)
        if info and is_link:
            return replace(info, is_link=True, aliases=(os.path.realpath(location),))
        return info

    def name_matches(self, name: str, part: str) -> bool:
        if name.startswith(".") and not part.startswith("."):
            return False  # a wildcard passes over hidden files
        return fnmatch(name, part)

    def locate(self, path: str) -> str:
        folder, name = os.path.split(os.path.join(self._working_directory, path))
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def path_of(self, location: str) -> str:
        return location

    def for_script(self, location: str) -> Path:
        return Path(location)

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        return open(location, mode, **options)

    def follow(self, location: str) -> FollowedFile:
        # Windows would not let the script move a file that is open.
        return FollowedFile() if _IS_WINDOWS else _FollowedLocalFile(location)

    def nearest_folder(self, folder: str) -> Path | None:
        """A folder that exists, and of which the missing one may be a misspelling."""
        nearest = Path()
        is_corrected = False
        for part in Path(self._working_directory, folder).parts:
            if os.path.isdir(nearest / part):
                nearest /= part
            elif similar := _similar_subfolder(nearest, part):
                nearest /= similar
                is_corrected = True
            else:
                break
        return nearest if is_corrected else None


def _similar_subfolder(parent: Path, name: str) -> str | None:
    """The name of the subfolder that is most like this one, if any is."""
    names = {}
    with suppress(OSError):
        names = {path.name.lower(): path.name for path in parent.iterdir() if path.is_dir()}
    closest = get_close_matches(name.lower(), names, n=1)
    return names[closest[0]] if closest else None


class _FollowedLocalFile(FollowedFile):
    """Follows a file by keeping it open."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._file = open(location, "rb", buffering=0)  # noqa: SIM115

    def stat(self) -> FileInfo | None:
        try:
            return _file_info(self._location, self._location, os.fstat(self._file.fileno()))
        except OSError:  # on a network disk, another machine has deleted it
            return None

    def has_name(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink > 0

    def content_hash(self) -> str:
        self._file.seek(0)
        return hash_of(self._file)

    def close(self) -> None:
        self._file.close()


def _file_info(name: str, location: str, status: os.stat_result) -> FileInfo | None:
    """Describe a file or folder. None for a device, a pipe or the like."""
    is_folder = stat.S_ISDIR(status.st_mode)
    if not is_folder and not stat.S_ISREG(status.st_mode):
        return None
    now = time.time()
    age = _age(status, now)

    tick = _TICK if status.st_ctime_ns % 10**9 else COARSE_TICK
    next_write_would_show = now - status.st_ctime > tick and (age is None or age > tick)
    version = None
    if next_write_would_show:
        version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    inode = None
    identity = None
    if status.st_ino:
        # Without the device, whose number may change with each mount.
        inode = str(status.st_ino)
        # With size and time, because some network disks give one inode to several files.
        identity = (status.st_dev, inode, status.st_size, status.st_mtime_ns)

    return FileInfo(
        name=name,
        location=location,
        is_folder=is_folder,
        size=status.st_size,
        stamp=Stamp(version=version, inode=inode, time=str(status.st_mtime_ns)),
        age=age,
        identity=identity,
    )


def _age(status: os.stat_result, now: float) -> float | None:
    """The seconds since the last write, if they can be told."""
    if status.st_mtime <= now:
        return now - status.st_mtime
    # That time was set by hand. ctime cannot be, but on Windows it is the time of creation.
    return None if _IS_WINDOWS else now - status.st_ctime
