"""Small files in a lake. While one is read or written, the process's other threads go on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

# Its public wrapper, deltalake.fs.DeltaStorageHandler, cannot write with a recent pyarrow.
from deltalake._internal import DeltaFileSystemHandler

from etlmanage.errors import UsageError
from etlmanage.targets.delta import helper

OWN_FOLDER = "_etlmanage"
"""For etlmanage's files. Readers and VACUUM pass over a folder that begins with an underscore."""


class Store:
    """The files of a lake, on a disk or on S3. Paths are relative to `root`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._files = _Bucket(root) if root.startswith("s3://") else _Disk(root)

    def read(self, path: str) -> bytes | None:
        try:
            return self._files.read(path)
        except FileNotFoundError:
            return None

    def write(self, path: str, text: str) -> None:
        """Write a file, so that it appears whole or not at all."""
        self._files.write(path, text.encode())

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete(path)

    def names(self, folder: str = "") -> list[str]:
        return list(self._files.entries(folder))

    def folders(self) -> list[str]:
        return [name for name, is_folder in self._files.entries("").items() if is_folder]

    def numbered_names(self, folder: str, depth: int = 3) -> Iterator[list[int]]:
        """Yield the numbers in each name such as `12` or `12-7`, the highest first.

        The names lie `depth` levels down, as `subfolder_for` places them. Folders are listed only
        as far as the names are asked for.
        """
        numbered = []
        for name in self.names(folder):
            if name.replace("-", "").isdecimal():
                numbered.append([int(part) for part in name.split("-")])
        for numbers in sorted(numbered, reverse=True):
            if depth == 1:
                yield numbers
            else:
                yield from self.numbered_names(f"{folder}/{numbers[0]}", depth - 1)


def subfolder_for(number: int) -> str:
    """Name a folder for each thousand, so that three short listings find the highest number."""
    millions = number // 10**6
    thousands = number // 1000 % 1000
    return f"{millions}/{thousands}"


class _Disk:
    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def read(self, path: str) -> bytes:
        return (self._root / path).read_bytes()

    def write(self, path: str, content: bytes) -> None:
        file = self._root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid4().hex}.tmp")
        draft.write_bytes(content)
        draft.replace(file)

    def delete(self, path: str) -> None:
        (self._root / path).unlink()

    def entries(self, folder: str) -> dict[str, bool]:
        """List the names in a folder, each with whether it is a folder itself."""
        try:
            with os.scandir(self._root / folder) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return {}


class _Bucket:
    """Files on S3, through deltalake's storage, so that one configuration also serves the tables.

    That holds the GIL while it waits for S3, which would stop the heartbeat. So it is called in
    the helper process.
    """

    def __init__(self, root: str) -> None:
        unsafe = os.environ.get("AWS_S3_ALLOW_UNSAFE_RENAME", "").lower()
        if unsafe in ("1", "true", "on", "yes", "y"):
            raise UsageError(
                "With AWS_S3_ALLOW_UNSAFE_RENAME, one Delta commit can overwrite another, and "
                "rows would be lost. Unset it."
            )
        self.root = root
        self.environment = dict(os.environ)
        """It is sent along: the script may have set credentials since the helper was started."""

    def read(self, path: str) -> bytes:
        return cast(bytes, helper.call(self, "_read", path))

    def write(self, path: str, content: bytes) -> None:
        helper.call(self, "_write", path, content)

    def delete(self, path: str) -> None:
        helper.call(self, "_delete", path)

    def entries(self, folder: str) -> dict[str, bool]:
        return cast(dict[str, bool], helper.call(self, "_entries", folder))

    # What follows runs in the helper.

    def is_same(self, other: object) -> bool:
        if not isinstance(other, _Bucket):
            return False
        return (self.root, self.environment) == (other.root, other.environment)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, method)(*args, **kwargs)

    @cached_property
    def _handler(self) -> Any:
        if os.environ != self.environment:
            os.environ.clear()
            os.environ.update(self.environment)
        return DeltaFileSystemHandler(self.root)

    def _read(self, path: str) -> bytes:
        with closing(self._handler.open_input_file(path)) as file:
            return bytes(file.read())

    def _write(self, path: str, content: bytes) -> None:
        with closing(self._handler.open_output_stream(path)) as file:
            file.write(content)

    def _delete(self, path: str) -> None:
        self._handler.delete_file(path)

    def _entries(self, folder: str) -> dict[str, bool]:
        entries = self._handler.get_file_info_selector(folder, allow_not_found=True)
        return {entry.base_name: not entry.is_file for entry in entries}
