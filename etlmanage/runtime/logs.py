"""Gives each run the lines that are logged in it, or that its program writes to standard error.

It takes no handler: one on the root logger would switch off `basicConfig` and the last resort.
"""

from __future__ import annotations

import codecs
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from etlmanage.log_tail import HELD_WIDTH, Tail

_newest: dict[int, tuple[logging.LogRecord, list[Tail]]] = {}
"""By thread. A record is read after its handlers, since a filter may redact or drop it."""


@cache
def listen(tails: Callable[[], list[Tail]]) -> None:
    """`tails` gives those of the runs that the caller is in."""
    make = logging.getLogRecordFactory()

    def make_and_keep(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record, thread = make(*args, **kwargs), threading.get_ident()
        _read(thread)
        if mine := tails():
            _newest[thread] = (record, mine)
        return record

    logging.setLogRecordFactory(make_and_keep)


def settle(*, is_over: bool = True) -> None:
    """Hand the newest records over. Unless a run `is_over`, only those that are a second old."""
    for thread, (record, _) in sorted(_newest.copy().items(), key=lambda one: one[1][0].created):
        if is_over or time.time() - record.created > 1:
            _read(thread)


def _read(thread: int) -> None:
    record, tails = _newest.pop(thread, (None, []))
    if record and hasattr(record, "message"):  # a handler has formatted it
        with suppress(Exception):
            when = time.strftime("%H:%M:%S", time.gmtime(record.created))
            line = f"{when} {record.levelname} {record.name}: {record.message}\n"
            for tail in tails:
                tail.add(line + (record.exc_text or ""))


@contextmanager
def passed_on(tail: Tail) -> Iterator[int]:
    """A pipe for a program's standard error, which goes on to ours and into `tail`."""
    (out, into), (wake, wakes) = os.pipe(), os.pipe()
    pump = threading.Thread(target=_pump, args=(out, wake, tail), daemon=True)
    pump.start()
    try:
        yield into
    finally:
        os.close(into)
        os.write(wakes, b".")
        pump.join()
        for one in (out, wake, wakes):
            os.close(one)


def _pump(out: int, wake: int, tail: Tail) -> None:
    decode, rest, is_last = codecs.getincrementaldecoder("utf-8")("replace").decode, "", False
    while True:
        ready = select.select([out, wake], [], [])[0]
        data = os.read(out, 1 << 20) if out in ready else None
        lines, newline, rest = (rest + decode(data or b"")).rpartition("\n")
        if newline:
            tail.add(lines + newline)
        rest = rest[rest.rfind("\r", 0, -1) + 1 :][:HELD_WIDTH]
        with suppress(OSError), open(2, "wb", closefd=False) as ours:
            ours.write(data or b"")
        if is_last or data == b"":
            break
        is_last = wake in ready
    if rest:
        tail.add(rest)
    if data != b"":  # the program has left a process behind, which a closed pipe would kill
        os.posix_spawnp(
            "cat",
            ["cat"],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, out, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
        )
