"""Waiting for an event that can only be polled."""

import os
import select
import time


def wait_until(predicate, *, timeout=60, interval=0.02):
    """Return the first true value of `predicate()`; raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate!r} was still {value!r} after {timeout} s")
        time.sleep(interval)
    return value


def pause(*words):
    """In a script: print `words` or "paused", and wait for a line or the end of the input.

    Unlike `input()` it polls. Python misses a signal that comes just before a call that blocks.
    """
    print(*words or ["paused"])
    letter = None
    while letter not in (b"\n", b""):
        if select.select([0], [], [], 0.1)[0]:
            letter = os.read(0, 1)
