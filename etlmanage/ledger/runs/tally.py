"""Counts that are being made."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from numbers import Integral

from etlmanage.errors import UsageError
from etlmanage.model.limits import MAX_INTEGER, checked_name
from etlmanage.model.records import Counts, subtract_counts
from etlmanage.secrets.masking import shown


class Tally:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, counts: Mapping[str, object]) -> None:
        """All of `counts` or, with UsageError, none."""
        with self._lock:
            sums = {}
            for name, value in counts.items():
                if not isinstance(value, (int, Integral)):
                    raise UsageError(f"The count {name} must be a whole number, not {value!r}.")
                if name not in self._counts:
                    name = shown(checked_name(name, "The name of a count", 128))[:128]
                sums[name] = self._counts.get(name, 0) + int(value)
                if abs(sums[name]) > MAX_INTEGER:
                    raise UsageError(f"The count {name} would pass 64 bits. Use a larger unit.")
            self._counts.update(sums)

    def add_input(self, rows: int) -> None:
        """Without the checks, since it is called for each row."""
        with self._lock:
            self._counts["input"] = self._counts.get("input", 0) + rows

    def peek(self) -> Counts:
        with self._lock:
            return dict(self._counts)

    def remove(self, counts: Counts) -> None:
        with self._lock:
            self._counts = subtract_counts(self._counts, counts)

    def reset(self, to: Counts | None = None) -> None:
        with self._lock:
            self._counts = dict(to or {})
