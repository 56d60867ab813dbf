"""Waiting for an event that can only be polled."""

import time


def wait_until(predicate, *, timeout=60, interval=0.02):
    """Return the first true value of `predicate()`; raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate!r} was still {value!r} after {timeout} s")
        time.sleep(interval)
    return value
