"""Small files in a lake, through deltalake's own storage, so that one configuration serves both."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

# Its public wrapper, deltalake.fs.DeltaStorageHandler, cannot write with a recent pyarrow.
from deltalake._internal import DeltaFileSystemHandler

from etlmanage.errors import UsageError

OURS = "_etlmanage"
"""Readers and VACUUM pass over a folder whose name begins with an underscore."""


class Store:
    """Paths are relative to `root`."""

    def __init__(self, root: str) -> None:
        self.root, self._is_local = root, not root.startswith("s3://")
        unsafe = os.environ.get("AWS_S3_ALLOW_UNSAFE_RENAME", "").lower()
        if not self._is_local and unsafe in ("1", "true", "on", "yes", "y"):
            raise UsageError(
                "With AWS_S3_ALLOW_UNSAFE_RENAME, one Delta commit can overwrite another, and "
                "rows would be lost. Unset it."
            )

    @cached_property
    def _files(self) -> Any:
        return DeltaFileSystemHandler(self.root)

    def read(self, path: str) -> bytes | None:
        try:
            with closing(self._files.open_input_file(path)) as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def write(self, path: str, text: str) -> None:
        """The file appears whole, or not at all."""
        with closing(self._files.open_output_stream(path)) as file:
            file.write(text.encode())

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_file(path)

    def names(self, folder: str = "") -> list[str]:
        return [one.base_name for one in self._list(folder)]

    def folders(self) -> list[str]:
        return [one.base_name for one in self._list("") if not one.is_file]

    def _list(self, folder: str) -> list[Any]:
        if self._is_local and not os.path.exists(self.root):
            return []
        return list(self._files.get_file_info_selector(folder, allow_not_found=True))

    def descending(self, folder: str, depth: int = 3) -> Iterator[list[int]]:
        """The numbers in each name that `shelf` has placed there. It lists only as far as asked."""
        names = (name for name in self.names(folder) if name.replace("-", "").isdecimal())
        for numbers in sorted((list(map(int, name.split("-"))) for name in names), reverse=True):
            if depth == 1:
                yield numbers
            else:
                yield from self.descending(f"{folder}/{numbers[0]}", depth - 1)


def shelf(number: int) -> str:
    """A folder for each thousand, so that the highest number is found by three short listings."""
    return f"{number // 10**6}/{number // 1000 % 1000}"
