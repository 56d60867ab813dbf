"""What a window of ids remembers of its last row, where SQLite may give that id to a new row."""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

RawRow = tuple[int, dict[str, bytes | None]]
"""A row's id, and its other values by column."""

_DIGITS = 6
"""Of each digest: enough to notice a change, and too few to give a long value away."""


class LastRow(NamedTuple):
    id: int
    digests: dict[str, str]
    """Of its values, by the column's name in lower case."""

    @classmethod
    def of(cls, id: int, values: dict[str, bytes | None]) -> LastRow:
        return cls(id, {name.lower(): _digest(id, value) for name, value in values.items()})

    @classmethod
    def parse(cls, stored: str) -> LastRow:
        return cls(*json.loads(stored))

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def differs_from_fingerprint(fingerprint: str, end: int, row: RawRow | None) -> bool:
    """Compare a window's last row with what release 0.2.0 stored of it, in `content_hash`.

    That is four numbers in hex: how far its id lies below the end, a bit for each column that
    counts, and the digests of the window's first and last row.
    """
    gap, columns, *digests = (int(part, 16) for part in fingerprint.split(".")[:4])
    if row is None or row[0] < end - gap:
        return False
    id, values = row
    chosen = (value for place, value in enumerate(values.values()) if columns >> place & 1)
    hashed = repr((id, [value and hashlib.sha256(value).digest() for value in chosen]))
    return int(hashlib.sha256(hashed.encode()).hexdigest()[:8], 16) not in digests


def _digest(id: int, value: bytes | None) -> str:
    if value is None:
        return ""
    return hashlib.sha256(b"%d " % id + value).hexdigest()[:_DIGITS]
