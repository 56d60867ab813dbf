"""The names of one run's steps, by which a resumed run knows which are finished."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from etlmanage.errors import UsageError


class StepNames:
    def __init__(self) -> None:
        self.any_started = False
        self.any_failed = False
        self.any_with_source = False
        self.calls = 0
        """Those that are under way."""
        self._lock = threading.Lock()
        self._used: set[str] = set()
        self._above: set[str] = set()

    @contextmanager
    def taking(self, names: Collection[str]) -> Iterator[None]:
        """For one call. If that fails, its names are free for another try."""
        # "a/b" is also the name of a step "b" inside "a", or of the partition "b" of "a".
        above = {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
        with self._lock:
            twice = {name for name in names if name in self._used or name in self._above}
            if twice := twice or above.intersection(names) or above & self._used:
                raise UsageError(
                    f"The step name {min(twice)} comes twice in this run, and a resumed run could "
                    "not tell the two apart. Give each step a name of its own."
                )
            self._used.update(names)
            self._above |= above
            self.calls += 1
            self.any_started = True
        try:
            yield
        except BaseException:
            self._used.difference_update(names)
            self.any_failed = True
            raise
        finally:
            with self._lock:
                self.calls -= 1
