"""Calling again after an error."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def retrying(call: Callable[[], T], pause_after: Callable[[Exception, int], float | None]) -> T:
    """Call a function until it returns.

    `pause_after` gets the error and the number of failures so far. It gives the seconds until the
    next try, or None to let the error out.
    """
    failures = 0
    while True:
        try:
            return call()
        except Exception as error:
            failures += 1
            pause = pause_after(error, failures)
            if pause is None:
                raise
        time.sleep(pause)
