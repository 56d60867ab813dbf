"""Temporary files, and the error for a temporary folder that is full."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from typing import Any

from etlmanage.errors import EtlManageError


def folder_error(error: OSError) -> EtlManageError:
    # gettempdir() would try to write there again.
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    return EtlManageError(
        f"Cannot write to the temporary folder {folder}: {error.strerror or error}. Make room "
        "there, or set TMPDIR to a folder that has room, then run again."
    )


class SpoolFile(tempfile.SpooledTemporaryFile[bytes]):
    """Bytes in memory up to `max_size`, and beyond that in a temporary file."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        self._require_whole()
        try:
            written = super().write(data)
            self.flush()  # or the error would come from a later call
        except OSError as error:
            self._failure = error
            raise folder_error(error) from None
        return written

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._require_whole()
        return super().seek(offset, whence)

    def close(self) -> None:
        with suppress(OSError):  # it tries again to write what did not fit
            super().close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_whole(self) -> None:
        """Raise if a write has failed: on the way from memory to the file, that loses all bytes."""
        if self._failure:
            raise folder_error(self._failure)
