"""Listing and reading files, on the local disk or behind any fsspec URL."""

from __future__ import annotations

import glob
import hashlib
import logging
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from etlmanage.errors import UsageError
from etlmanage.masking import mask

log = logging.getLogger("etlmanage")

_BLURRED = 0.05
"""Seconds within which a second write may leave a file's times as they were."""
_BLURRED_SECONDS = 2.0
"""The same on a file system that keeps whole seconds."""
_SKEW = 24 * 3600
"""A time further ahead than this was set by hand, and says nothing of when a file was written."""


@dataclass(frozen=True, kw_only=True)
class Listed:
    name: str
    """The path as the pattern spells it."""
    location: str
    """The path from anywhere."""
    size: int
    stamp: str | None
    """Changes whenever the content may have; None where nothing is known to."""
    age: float | None


class Local:
    def __init__(self, pattern: str) -> None:
        self._pattern = os.path.expanduser(pattern)
        self._folder = os.getcwd()
        if os.path.isdir(self._pattern):
            example = os.path.join(pattern, "*.csv")
            raise UsageError(f"{pattern} is a folder. Say which of its files to load: {example}")

    def list(self) -> Iterator[Listed]:
        folders: dict[str, str] = {}
        seen: set[str] = set()  # a linked folder offers its files under two names
        for name in sorted(glob.glob(self._pattern, root_dir=self._folder, recursive=True)):
            folder, base = os.path.split(os.path.join(self._folder, name))
            if folder not in folders:
                folders[folder] = os.path.realpath(folder)
            location = os.path.join(folders[folder], base)
            if location not in seen and (found := self.look(os.path.normpath(name), location)):
                seen.add(location)
                yield found
        if not seen:
            self._explain_nothing()

    def _explain_nothing(self) -> None:
        """To glob, a folder that is missing or closed looks like an empty one."""
        fixed = os.path.dirname(re.split(r"[*?[]", self._pattern)[0])
        folder = os.path.join(self._folder, fixed)
        if not os.access(folder, os.R_OK | os.X_OK):
            log.warning("No file matches %s: %s is missing or closed.", self._pattern, folder)

    def look(self, name: str, location: str) -> Listed | None:
        try:
            found = os.stat(location)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        now = time.time()
        blurred = _BLURRED if found.st_ctime_ns % 10**9 else _BLURRED_SECONDS
        stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        return Listed(
            name=name,
            location=location,
            size=found.st_size,
            stamp=stamp if now - found.st_ctime > blurred else None,
            age=now - min(found.st_mtime, found.st_ctime),  # mtime may be set to the future
        )

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        return open(location, mode, **options)

    def path(self, location: str) -> Path | str:
        return Path(location)


class Remote:
    def __init__(self, pattern: str) -> None:
        try:
            from fsspec.core import url_to_fs

            self._system, self._pattern = url_to_fs(pattern)
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"{mask(pattern)} cannot be listed: {mask(str(error))}. Install etlmanage with its "
                "extra (pip install '.[fsspec]') and the package for that kind of URL."
            ) from None
        if "://" in self._pattern and mask(self._pattern) != self._pattern:  # HTTP keeps it all
            raise UsageError(
                f"{mask(pattern)} holds a secret, and a file's URL is stored and shown as it is. "
                "Pass the secret through fsspec's configuration instead."
            )

    def list(self) -> Iterator[Listed]:
        self._system.invalidate_cache()
        for path, info in sorted(self._system.glob(self._pattern, detail=True).items()):
            if info["type"] == "file":
                yield self._listed(self._system.unstrip_protocol(path), info)

    def look(self, name: str, location: str) -> Listed | None:
        self._system.invalidate_cache()
        try:
            return self._listed(location, self._system.info(location))
        except FileNotFoundError:
            return None

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        opened: IO[Any] = self._system.open(location, mode, **options)
        return opened

    def path(self, location: str) -> Path | str:
        return location

    @staticmethod
    def _listed(location: str, info: dict[str, Any]) -> Listed:
        said = {name.lower().replace("_", ""): value for name, value in info.items()}
        tag = next(
            (said[name] for name in ("etag", "md5hash", "generation") if said.get(name)), None
        )
        changed = next(
            (said[name] for name in ("lastmodified", "mtime", "created") if said.get(name)), None
        )
        if isinstance(changed, datetime):
            changed = changed.timestamp()
        age = time.time() - changed if isinstance(changed, (int, float)) else None
        return Listed(
            name=location,
            location=location,
            size=info["size"] or 0,
            stamp=tag and f"{info['size']} {tag}",
            age=None if age is None or age < -_SKEW else age,
        )


FileSystem = Local | Remote


def file_system(pattern: str) -> FileSystem:
    """A file is the same file with or without `file://`."""
    path = re.sub("^(file|local)://", "", pattern)
    return Remote(path) if "://" in path else Local(path)


def content_hash(system: FileSystem, location: str) -> str:
    found = hashlib.sha256()
    with system.open(location, "rb") as file:
        while block := file.read(1 << 20):
            found.update(block)
    return found.hexdigest()
