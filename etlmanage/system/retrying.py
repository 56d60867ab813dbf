"""Calling again after an error."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

T = TypeVar("T")


def retrying(call: Callable[[], T], pause_after: Callable[[Exception, int], float | None]) -> T:
    """`pause_after` gets the error and the number of failures. Its None lets the error out."""
    failures = count(1)
    while True:
        try:
            return call()
        except Exception as error:
            if (pause := pause_after(error, next(failures))) is None:
                raise
        time.sleep(pause)
