"""Kills a program and all that it started once the process that watched over it is gone.

Run as a script, by its path, so that it is ready at once. It reads the program's pid from a pipe,
and acts when that pipe ends. A watcher that ends in good order kills the guard first.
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


def _kill(head: psutil.Process) -> None:
    # Frozen first: one that is killed can no longer show which children it had.
    frozen: set[psutil.Process] = set()
    while found := [one for one in family(head) if one not in frozen]:
        frozen.update(found)
        for one in found:
            with suppress(psutil.Error):
                one.suspend()
    for one in frozen:
        with suppress(psutil.Error):
            one.kill()


if __name__ == "__main__":
    with suppress(ValueError, psutil.Error):  # the program never started, or has ended
        program = psutil.Process(int(sys.stdin.readline()))
        sys.stdin.read()
        _kill(program)
