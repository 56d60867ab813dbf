"""What a store of files must offer."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import IO, Any

from etlmanage.errors import EtlManageError, SourceError
from etlmanage.secrets.error_text import describe
from etlmanage.sources.files.facts import FileInfo
from etlmanage.sources.files.patterns import Entries, MissingFolder, fixed_folder, matches

COARSE_TICK = 2.0
"""Where times are whole seconds: how long a second write may leave a file's times as they were."""
_HASH_BLOCK = 1 << 20


class FollowedFile:
    """Keeps track of a file wherever it is moved. The base class is for stores that cannot."""

    def stat(self) -> FileInfo | None:
        """The file as it is now. None if it cannot be followed."""
        return None

    def has_name(self) -> bool:
        """Whether it is known to still have a name, and so was not deleted or overwritten."""
        return False

    def content_hash(self) -> str:
        raise NotImplementedError

    def close(self) -> None:
        pass


class FileStore:
    """The files of one pattern. A path is in the store's own spelling; a location is for anyone."""

    wildcard = re.compile(r"[*?[]")
    pattern: str

    def list_files(self) -> list[FileInfo]:
        """All matching files, by name. Raises MissingFolder, or SourceError for any failure."""
        by_name = {file.name: file for file in matches(self, self.pattern)}
        return [by_name[name] for name in sorted(by_name)]

    def file_at(self, location: str) -> FileInfo | None:
        """The file as it is now. None if it is gone."""
        with self.reading_errors(location):
            info = self.stat(self.path_of(location))
        return None if info is None or info.is_folder else info

    def top_folder(self) -> PurePath:
        """The path of the folder where the pattern's wildcards begin."""
        location = self.locate(fixed_folder(self, self.pattern))
        return PurePath(self.path_of(location))

    def listing_errors(self, folder: str) -> AbstractContextManager[None]:
        """Turn an error in listing this folder into a SourceError, except MissingFolder."""
        return self._explained(folder, "listed", MissingFolder)

    def reading_errors(self, location: str) -> AbstractContextManager[None]:
        """Turn an error in reading this file into a SourceError, except FileNotFoundError."""
        return self._explained(self.path_of(location), "read", FileNotFoundError)

    @contextmanager
    def _explained(self, path: str, verb: str, expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (EtlManageError, expected):
            raise
        except Exception as error:  # each protocol's library has errors of its own
            if isinstance(error, PermissionError):
                advice = "Let this user read it, or move it out of the pattern's way."
            else:
                advice = "Check that it can be reached with these credentials, and run again."
            problem = f"{self.locate(path)} cannot be {verb}: {describe(error).rstrip('.')}"
            raise SourceError(f"{problem}. {advice}") from error

    # For kinds of store to fill in.

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        """List a folder. Raises FileNotFoundError if it is missing, and another error on failure.

        Two hints: only names that begin with `stem` matter, and the subfolders follow if `deep`.
        """
        raise NotImplementedError

    def stat(self, path: str) -> FileInfo | None:
        """Describe a file or folder, following links. None only if there is surely none."""
        raise NotImplementedError

    def has_folder(self, folder: str) -> bool:
        info = self.stat(folder)
        return info is not None and info.is_folder

    def name_matches(self, name: str, part: str) -> bool:
        """Whether a name matches one part of a pattern, as between two slashes."""
        return fnmatchcase(name, part)

    def locate(self, path: str) -> str:
        """The location of a path."""
        raise NotImplementedError

    def path_of(self, location: str) -> str:
        raise NotImplementedError

    def for_script(self, location: str) -> Path | str:
        """What the script gets as the file's `path`."""
        return self.locate(self.path_of(location))

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        raise NotImplementedError

    def content_hash(self, location: str) -> str:
        with self.open(location, "rb") as file:
            return hash_of(file)

    def follow(self, location: str) -> FollowedFile:
        """Begin to keep track of a file, for one attempt."""
        return FollowedFile()

    def release(self) -> None:
        """Give up the connection, if any, now that the plan has handed out its last file."""


def hash_of(file: IO[bytes], most_bytes: int = sys.maxsize) -> str:
    """The SHA-256 of an open file, or of its beginning."""
    digest = hashlib.sha256()
    left = most_bytes
    while left and (block := file.read(min(left, _HASH_BLOCK))):
        digest.update(block)
        left -= len(block)
    return digest.hexdigest()


def hash_if_there(store: FileStore, location: str) -> str | None:
    try:
        with store.reading_errors(location):
            return store.content_hash(location)
    except FileNotFoundError:
        return None
