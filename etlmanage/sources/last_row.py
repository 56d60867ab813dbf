"""What a window of ids remembers of its last row, where SQLite may give that id to a new row."""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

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


def _digest(id: int, value: bytes | None) -> str:
    if value is None:
        return ""
    return hashlib.sha256(b"%d " % id + value).hexdigest()[:_DIGITS]
