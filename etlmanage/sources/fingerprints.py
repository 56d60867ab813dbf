"""What a window of ids remembers of its rows, to tell later whether its last row was replaced.

An update and a replacement look alike. So a row is known by the values that a new row is unlikely
to have too, and if it has none, by all its values.
"""

from __future__ import annotations

import hashlib
import re

from etlmanage.frozen import frozen
from etlmanage.servers.sqlite.rowids import Row, Rows

_MOST_COLUMNS = 64  # so that it fits in content_hash
_VARIED = 0.9
_ENOUGH_ROWS = 20
_TIME_OR_CODE = re.compile(rb"(?=.*\d).{16}", re.DOTALL)
_TIME_OF_UPDATE = re.compile("updated|modified", re.IGNORECASE)


@frozen
class Fingerprint:
    gap: int
    """How far the last row's id lies below the window's end."""
    columns: int
    """A bit for each column in the digests. By position, so that one may be renamed or added."""
    first: int
    last: int
    stop_request: int = 0
    """The id of the request with which a run has stopped at this window."""

    @classmethod
    def take(cls, table: Rows, start: int, end: int) -> Fingerprint | None:
        first, last = table.first(start, end), table.last(start, end)
        if not first or not last:
            return None
        values = last[1][:_MOST_COLUMNS]
        sample, variety = table.variety()
        telling = [
            n
            for n, value in enumerate(values)
            if value
            and variety[n] >= max(2, sample * _VARIED)
            and (sample >= _ENOUGH_ROWS or _TIME_OR_CODE.match(value))
            and not _TIME_OF_UPDATE.search(table.names[n])
        ]
        columns = sum(1 << n for n in telling or range(len(values)))
        return cls(
            gap=end - last[0],
            columns=columns,
            first=_digest(first, columns),
            last=_digest(last, columns),
        )

    @classmethod
    def parse(cls, text: str | None) -> Fingerprint | None:
        if not text:
            return None
        numbers = (int(one, 16) for one in text.split("."))
        return cls(**dict(zip(cls.__dataclass_fields__, numbers, strict=True)))

    def __str__(self) -> str:
        return ".".join(f"{one:x}" for one in vars(self).values())

    def matches(self, row: tuple[int, Row] | None) -> bool:
        """Whether it is still the window's first or last row."""
        return row is not None and _digest(row, self.columns) in (self.first, self.last)


def _digest(row: tuple[int, Row], columns: int) -> int:
    id, values = row
    chosen = [
        one and hashlib.sha256(one).digest() for n, one in enumerate(values) if columns >> n & 1
    ]
    return int(hashlib.sha256(repr((id, chosen)).encode()).hexdigest()[:8], 16)
