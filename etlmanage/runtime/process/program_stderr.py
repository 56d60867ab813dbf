"""Passes a program's standard error on to ours, and keeps its lines as the run's log."""

from __future__ import annotations

import codecs
import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from etlmanage.ledger.runs.log_tail import HELD_WIDTH, Tail

_STDIN, _STDOUT, _STDERR = range(3)
_READ_SIZE = 1 << 20


@contextmanager
def tee_stderr(tail: Tail) -> Iterator[dict[str, int]]:
    """Yield arguments for `Popen`, by which its standard error goes to ours and into `tail`."""
    output_reader, output_writer = os.pipe()
    end_reader, end_writer = os.pipe()  # closed to say that the program has ended
    pump = threading.Thread(target=_pump, args=(output_reader, end_reader, tail), daemon=True)
    pump.start()
    streams = {"stderr": output_writer}
    with suppress(OSError):
        if os.path.sameopenfile(_STDOUT, _STDERR) and not os.isatty(_STDOUT):
            streams["stdout"] = output_writer  # so that 2>&1 keeps its order
    timeout = None
    try:
        yield streams
    except BaseException:
        timeout = 1  # a stop must not wait for a reader that has stalled
        raise
    finally:
        os.close(output_writer)
        os.close(end_writer)
        pump.join(timeout)


class _Lines:
    """Gathers bytes into lines, and adds those to a tail."""

    def __init__(self, tail: Tail) -> None:
        self._tail = tail
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def add(self, data: bytes) -> None:
        lines, newline, rest = (self._unfinished + self._decoder.decode(data)).rpartition("\n")
        if newline:
            self._tail.add(lines + newline)
        # Of a progress bar, only the latest state is held.
        latest_start = rest.rfind("\r", 0, -1) + 1
        self._unfinished = rest[latest_start:][:HELD_WIDTH]

    def flush(self) -> None:
        if self._unfinished:
            self._tail.add(self._unfinished)


def _pump(output_reader: int, end_reader: int, tail: Tail) -> None:
    lines = _Lines(tail)
    is_still_in_use = _copy_until_end(output_reader, end_reader, lines)
    lines.flush()
    if is_still_in_use:  # the program has left a process behind, which a closed pipe would kill
        redirections = [
            (os.POSIX_SPAWN_DUP2, output_reader, _STDIN),
            (os.POSIX_SPAWN_DUP2, _STDERR, _STDOUT),
        ]
        with suppress(OSError):
            os.posix_spawnp("cat", ["cat"], os.environ, file_actions=redirections)
    os.close(output_reader)
    os.close(end_reader)


def _copy_until_end(output_reader: int, end_reader: int, lines: _Lines) -> bool:
    """Copy the output until the program has ended. Returns whether more may yet come."""
    has_ended = False
    while True:
        ready, _, _ = select.select([output_reader, end_reader], [], [])
        if output_reader in ready:
            data = os.read(output_reader, _READ_SIZE)
            lines.add(data)
            # If our own reader has gone, the program is to see a broken pipe too.
            if not data or not _write_to_stderr(data):
                return False
        if has_ended:
            return True
        has_ended = end_reader in ready  # one more round then shows whether the pipe has ended


def _write_to_stderr(data: bytes) -> bool:
    """Write all of the data. Returns False if the reader has gone."""
    try:
        while data:
            written = os.write(_STDERR, data)
            data = data[written:]
    except OSError as error:
        return not isinstance(error, BrokenPipeError)
    return True
