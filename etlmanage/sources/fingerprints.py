"""What a window of ids remembers of its rows, to tell later whether its last row was replaced.

An update and a replacement look alike. What sets them apart is a column that tells rows apart:
one in which nearly every row has a value of its own.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from enum import Enum, auto

from etlmanage.db.probes.rowids import Row, Rows

_WIDTH = 64  # of content_hash
_VARIED = 0.9
_ENOUGH_ROWS = 20
_LONG_VALUE = 16


class Likeness(Enum):
    SAME = auto()
    """Equal, or changed only in columns that do not tell rows apart."""
    LIKELY = auto()
    """Changed in a column that does, but it has kept a value that is unlikely to come twice."""
    UNKNOWN = auto()


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    gap: int
    """How far the last row's id lies below the window's end."""
    rows: int
    first: str
    last: str
    keys: tuple[str, ...]
    """Digests of the last row's values that are unlikely to come twice."""
    hints: tuple[str, ...]
    """Of its other values that tell rows apart, perhaps only because there are few rows."""

    @classmethod
    def take(cls, table: Rows, start: int, end: int) -> Fingerprint | None:
        first, last = table.first(start, end), table.last(start, end)
        if not first or not last:
            return None
        sample, variety = table.variety()
        telling = {
            _value_digest(n, value): sample >= _ENOUGH_ROWS or len(value) >= _LONG_VALUE
            for n, value in enumerate(last[1])
            if value and sample > 1 and variety[n] >= sample * _VARIED
        }
        return cls(
            gap=end - last[0],
            rows=table.count(start, end),
            first=row_digest(*first),
            last=row_digest(*last),
            keys=tuple(one for one, is_key in telling.items() if is_key),
            hints=tuple(one for one, is_key in telling.items() if not is_key),
        )

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        gap, rows, first, last, *values = text.split(".")
        return cls(
            gap=int(gap, 16),
            rows=int(rows, 16),
            first=first,
            last=last,
            keys=tuple(one[1:] for one in values if one[0] == "k"),
            hints=tuple(one[1:] for one in values if one[0] == "h"),
        )

    def __str__(self) -> str:
        """With as many of the values as fit."""
        head = [f"{self.gap:x}", f"{self.rows:x}", self.first, self.last]
        values = [*(f"k{one}" for one in self.keys), *(f"h{one}" for one in self.hints)]
        return ".".join([*head, *values, ""])[: _WIDTH + 1].rpartition(".")[0]

    def likeness(self, id: int, row: Row) -> Likeness:
        """Of the row that now has the last row's id."""
        values = {_value_digest(n, value) for n, value in enumerate(row) if value}
        telling = {*self.keys, *self.hints}
        if row_digest(id, row) == self.last or (telling and telling <= values):
            return Likeness.SAME
        return Likeness.LIKELY if values.intersection(self.keys) else Likeness.UNKNOWN


def row_digest(id: int, row: Row) -> str:
    """By position and without NULLs, so that a renamed or an added column changes nothing."""
    values = [(n, hashlib.sha256(one).digest()) for n, one in enumerate(row) if one is not None]
    return hashlib.sha256(repr((id, values)).encode()).hexdigest()[:8]


def _value_digest(position: int, value: bytes) -> str:
    return hashlib.sha256(b"%d %b" % (position, value)).hexdigest()[:6]
