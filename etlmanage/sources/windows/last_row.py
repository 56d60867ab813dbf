"""What a window of ids remembers of its last row, where SQLite may give that id to a new row."""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

RawRow = tuple[int, dict[str, bytes | None]]
"""A row's id, and its other values by column."""

_DIGITS = 6
"""The length of each digest: enough to notice a change, and too few to give a long value away."""


class LastRow(NamedTuple):
    """A window's last row. It is a tuple because it is stored as a JSON array."""

    id: int
    digests: dict[str, str]
    """A digest of each of its values, by the column's name in lower case."""

    @classmethod
    def of(cls, row_id: int, values: dict[str, bytes | None]) -> LastRow:
        digests = {name.lower(): _digest(row_id, value) for name, value in values.items()}
        return cls(id=row_id, digests=digests)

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
    gap, column_bits, *digests = [int(part, 16) for part in fingerprint.split(".")[:4]]
    if row is None:
        return False
    row_id, values = row
    if row_id < end - gap:
        return False  # the last row was deleted, and this is an earlier one
    hashed_values = []
    for position, value in enumerate(values.values()):
        if column_bits & (1 << position):
            hashed_values.append(hashlib.sha256(value).digest() if value else value)
    row_digest = hashlib.sha256(repr((row_id, hashed_values)).encode()).hexdigest()
    return int(row_digest[:8], 16) not in digests


def _digest(row_id: int, value: bytes | None) -> str:
    if value is None:
        return ""
    return hashlib.sha256(b"%d " % row_id + value).hexdigest()[:_DIGITS]
