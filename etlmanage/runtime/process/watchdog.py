"""Kills a program and all that it started once the process that watched over it is gone.

Run as a script, by its path, so that it is ready at once. It reads pids from a pipe,
and acts when that pipe ends. A watcher that ends in good order kills the watchdog first.
"""

from __future__ import annotations

import sys
from contextlib import suppress

import psutil


def family(head: psutil.Process) -> list[psutil.Process]:
    try:
        return [head, *head.children(recursive=True)]
    except psutil.Error:
        return []


def _kill(heads: list[psutil.Process]) -> None:
    # Frozen first: one that is killed can no longer show which children it had.
    frozen: set[psutil.Process] = set()
    while found := {one for head in heads for one in family(head)} - frozen:
        frozen |= found
        for one in found:
            with suppress(psutil.Error):
                one.suspend()
    for one in frozen:
        with suppress(psutil.Error):
            one.kill()


if __name__ == "__main__":
    watched = []
    for pid in sys.stdin:
        with suppress(psutil.Error):  # it has ended already
            watched.append(psutil.Process(int(pid)))
    _kill(watched)
