"""Running totals of a run or an attempt, to which several threads may add."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from numbers import Integral

from etlmanage.errors import UsageError
from etlmanage.model.limits import MAX_INTEGER, checked_name
from etlmanage.model.records import Counts, subtract_counts
from etlmanage.secrets.masking import shown

_MAX_NAME = 128


class Tally:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, counts: Mapping[str, object]) -> None:
        """Add all of `counts` or, with UsageError, none."""
        with self._lock:
            sums = {}
            for name, value in counts.items():
                if not isinstance(value, (int, Integral)):
                    raise UsageError(f"The count {name} must be a whole number, not {value!r}.")
                if name not in self._counts:
                    name = _storable_name(name)
                sums[name] = self._counts.get(name, 0) + int(value)
                if abs(sums[name]) > MAX_INTEGER:
                    raise UsageError(f"The count {name} would pass 64 bits. Use a larger unit.")
            self._counts.update(sums)

    def add_input(self, rows: int) -> None:
        """Add to the count `input`: without the checks of `add`, since this runs for each row."""
        with self._lock:
            self._counts["input"] = self._counts.get("input", 0) + rows

    def peek(self) -> Counts:
        """A copy of the counts so far."""
        with self._lock:
            return dict(self._counts)

    def remove(self, counts: Counts) -> None:
        with self._lock:
            self._counts = subtract_counts(self._counts, counts)

    def reset(self, to: Counts | None = None) -> None:
        with self._lock:
            self._counts = dict(to or {})


def _storable_name(name: str) -> str:
    checked = checked_name(name, "The name of a count", _MAX_NAME)
    return shown(checked)[:_MAX_NAME]  # a mask may be longer than its secret
