"""The names of one run's steps, by which a resumed run knows which are finished."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from etlmanage.errors import UsageError


class StepNames:
    """Keeps the names of a run's steps apart, and knows what has become of those steps."""

    def __init__(self) -> None:
        self.any_started = False
        self.any_failed = False
        self.any_with_source = False
        self.calls_under_way = 0
        self._lock = threading.Lock()
        self._used: set[str] = set()
        self._prefixes: set[str] = set()
        """Each part before a slash of the names that were used."""

    @contextmanager
    def reserving(self, names: Collection[str]) -> Iterator[None]:
        """Reserve the names of one call's steps. If that fails, they are free for another try."""
        # "a/b" is also the name of a step "b" inside "a", or of the partition "b" of "a".
        prefixes = {prefix for name in names for prefix in _prefixes_of(name)}
        with self._lock:
            if twice := self._clashes(names, prefixes):
                raise UsageError(
                    f"The step name {min(twice)} comes twice in this run, and a resumed run could "
                    "not tell the two apart. Give each step a name of its own."
                )
            self._used.update(names)
            self._prefixes |= prefixes
            self.calls_under_way += 1
            self.any_started = True
        try:
            yield
        except BaseException:
            self._used.difference_update(names)
            self.any_failed = True
            raise
        finally:
            with self._lock:
                self.calls_under_way -= 1

    def _clashes(self, names: Collection[str], prefixes: set[str]) -> set[str]:
        taken = {name for name in names if name in self._used or name in self._prefixes}
        return taken or prefixes.intersection(names) or prefixes & self._used


def _prefixes_of(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "/"]
