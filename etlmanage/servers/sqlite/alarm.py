"""Interrupting a slow statement. A progress handler would replace one of the script's."""

from __future__ import annotations

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LOOK = 0.05
"""Seconds between looks at the clock."""


class Alarm:
    """Its thread stays a moment after a statement: a new one costs more than a small count."""

    def __init__(self, driver: sqlite3.Connection) -> None:
        self._driver, self._lock = driver, threading.Lock()
        self._deadline: float | None = None
        self._is_watched, self._used_at = False, 0.0

    @contextmanager
    def after(self, seconds: float) -> Iterator[None]:
        with self._lock:
            self._deadline = time.monotonic() + seconds
            if not self._is_watched:
                threading.Thread(target=self._watch, daemon=True).start()
                self._is_watched = True
        try:
            yield
        finally:
            with self._lock:
                self._deadline, self._used_at = None, time.monotonic()

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK)
            with self._lock:
                if self._deadline is None:
                    if time.monotonic() - self._used_at > _LOOK:
                        self._is_watched = False
                        return
                elif time.monotonic() > self._deadline:
                    self._driver.interrupt()
