"""The rows of a write until its commit, since Delta has no transaction that stays open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from etlmanage.model.frozen import frozen
from etlmanage.system.temporary import SpoolFile

_IN_MEMORY = 2**24


@frozen
class _Entry:
    """What the spool knows of one batch in its file."""

    start: int
    end: int
    rows_so_far: int
    """The rows of this batch and of all earlier ones."""
    schema: Any


class Spool:
    """Record batches, in memory while they are few and then in a temporary file."""

    def __init__(self) -> None:
        self._file = SpoolFile(_IN_MEMORY)
        self._entries: list[_Entry] = []

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        """Return the number of batches."""
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        for entry in self._entries:
            self._file.seek(entry.start)
            data = self._file.read(entry.end - entry.start)
            yield pa.ipc.read_record_batch(pa.py_buffer(data), entry.schema)

    @property
    def rows(self) -> int:
        return self._entries[-1].rows_so_far if self._entries else 0

    def schemas(self) -> list[Any]:
        """List the schema of each run of batches that have the same one."""
        return list({id(entry.schema): entry.schema for entry in self._entries}.values())

    def add(self, batch: Any) -> None:
        start = 0
        schema = batch.schema
        if self._entries:
            last = self._entries[-1]
            start = last.end
            if last.schema == schema:
                schema = last.schema  # the same object, by which `schemas` knows a run
        self._file.seek(start)
        self._file.write(batch.serialize())
        rows_so_far = self.rows + len(batch)
        self._entries.append(
            _Entry(start=start, end=self._file.tell(), rows_so_far=rows_so_far, schema=schema)
        )

    def truncate(self, length: int) -> None:
        """Keep only that many batches."""
        del self._entries[length:]
        if not self._entries:
            self._file.close()
            self._file = SpoolFile(_IN_MEMORY)
