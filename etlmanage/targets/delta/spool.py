"""The rows of a write until its commit, since Delta has no transaction that stays open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from etlmanage.system.temporary import SpoolFile

_IN_MEMORY = 2**24


class _Part(NamedTuple):
    end: int
    rows: int
    """With those of all earlier parts."""
    schema: Any


class Spool:
    """Record batches, in memory while they are few and then in a temporary file."""

    def __init__(self) -> None:
        self._file = SpoolFile(_IN_MEMORY)
        self._parts: list[_Part] = []

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        start = 0
        for part in self._parts:
            self._file.seek(start)
            data, start = self._file.read(part.end - start), part.end
            yield pa.ipc.read_record_batch(pa.py_buffer(data), part.schema)

    @property
    def rows(self) -> int:
        return self._parts[-1].rows if self._parts else 0

    def schemas(self) -> list[Any]:
        return list({id(part.schema): part.schema for part in self._parts}.values())

    def add(self, batch: Any) -> None:
        last = self._parts[-1] if self._parts else _Part(0, 0, None)
        schema = last.schema if last.schema and last.schema == batch.schema else batch.schema
        self._file.seek(last.end)
        self._file.write(batch.serialize())
        self._parts.append(_Part(self._file.tell(), last.rows + len(batch), schema))

    def cut(self, length: int) -> None:
        """Keep only the first batches."""
        del self._parts[length:]
        if not self._parts:
            self._file.close()
            self._file = SpoolFile(_IN_MEMORY)
