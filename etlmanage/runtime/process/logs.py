"""Gives each run the lines that are logged in it, or that its program writes to standard error."""

from __future__ import annotations

import codecs
import logging
import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from weakref import WeakSet

from etlmanage.ledger.runs.log_tail import HELD_WIDTH, Tail


@cache
def listen(tails: Callable[[], list[Tail]]) -> None:
    """`tails` gives those of the runs that the caller is in.

    It looks on as handlers format, and so gets what the script's filters and formatters let out.
    A handler of its own would miss those, and switch off `basicConfig` and the last resort.
    """
    plain, seen = logging.Handler.format, WeakSet[logging.LogRecord]()

    @wraps(plain)
    def format(handler: logging.Handler, record: logging.LogRecord) -> str:
        text = plain(handler, record)
        if (mine := tails()) and isinstance(text, str) and record not in seen:
            seen.add(record)
            for tail in mine:
                tail.add(text)
        return text

    logging.Handler.format = format  # type: ignore[method-assign,assignment]


@contextmanager
def passed_on(tail: Tail) -> Iterator[dict[str, int]]:
    """Arguments for `Popen`, by which its standard error goes to ours and into `tail`."""
    (out, into), (wake, wakes) = os.pipe(), os.pipe()
    pump = threading.Thread(target=_pump, args=(out, wake, tail), daemon=True)
    pump.start()
    streams, patience = {"stderr": into}, None
    with suppress(OSError):
        if os.path.sameopenfile(1, 2) and not os.isatty(1):  # so that 2>&1 keeps its order
            streams["stdout"] = into
    try:
        yield streams
    except BaseException:
        patience = 1  # a stop must not wait for a reader that has stalled
        raise
    finally:
        os.close(into)
        os.close(wakes)
        pump.join(patience)


def _pump(out: int, wake: int, tail: Tail) -> None:
    decode, rest, is_last = codecs.getincrementaldecoder("utf-8")("replace").decode, "", False
    while True:
        ready = select.select([out, wake], [], [])[0]
        data = os.read(out, 1 << 20) if out in ready else None
        lines, newline, rest = (rest + decode(data or b"")).rpartition("\n")
        if newline:
            tail.add(lines + newline)
        rest = rest[rest.rfind("\r", 0, -1) + 1 :][:HELD_WIDTH]
        if data and not _write(data):
            data = b""  # so that the program sees the broken pipe too
        if is_last or data == b"":
            break
        is_last = wake in ready
    if rest:
        tail.add(rest)
    if data != b"":  # the program has left a process behind, which a closed pipe would kill
        joined = [(os.POSIX_SPAWN_DUP2, out, 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
        with suppress(OSError):
            os.posix_spawnp("cat", ["cat"], os.environ, file_actions=joined)
    os.close(out)
    os.close(wake)


def _write(data: bytes) -> bool:
    """False if the reader has gone."""
    try:
        while data:
            data = data[os.write(2, data) :]
    except OSError as error:
        return not isinstance(error, BrokenPipeError)
    return True
