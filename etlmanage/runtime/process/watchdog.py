"""Kills a program and all that it started once the process that watched over it is gone.

Run as a script, by its path, so that it is ready at once. It reads pids from a pipe,
and acts when that pipe ends. A watcher that ends in good order kills the watchdog first.
"""

from __future__ import annotations

import sys
from contextlib import suppress

import psutil


def process_tree(root: psutil.Process) -> list[psutil.Process]:
    """The process and all that it has started. Empty if it has ended."""
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _kill_trees(roots: list[psutil.Process]) -> None:
    # All are suspended first: a process that is killed can no longer show which children it had.
    suspended: set[psutil.Process] = set()
    while running := {process for root in roots for process in process_tree(root)} - suspended:
        suspended |= running
        for process in running:
            with suppress(psutil.Error):
                process.suspend()
    for process in suspended:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    watched = []
    for pid in sys.stdin:
        with suppress(psutil.Error):  # it has ended already
            watched.append(psutil.Process(int(pid)))
    _kill_trees(watched)
