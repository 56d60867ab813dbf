"""A process that calls deltalake for another.

A forked process, such as a pool's worker, cannot call it at all, and any process would stand still
during some calls to S3. The helper ends with its caller. A commit that it finishes after that is
fenced like any other.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from etlmanage.errors import DatabaseError
from etlmanage.targets.delta.spool import Spool

_helpers: dict[int, subprocess.Popen[bytes]] = {}
_locks: dict[int, threading.Lock] = {}
"""Both by process id, since a further fork must use neither."""
_is_helper = False


def call(access: Any, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return `access.call(method, ...)`. The helper keeps its copy while `access.is_same`."""
    if _is_helper:
        return access.call(method, *args, **options)
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        helper = _helpers.pop(pid, None) or _start()
        assert helper.stdin and helper.stdout
        try:
            _send(helper.stdin, (access, method, options), args)
            result, error = pickle.load(helper.stdout)
        except BaseException as problem:  # its answer must not be taken for that of the next call
            helper.kill()
            with suppress(OSError):
                helper.communicate()
            if isinstance(problem, (EOFError, OSError, pickle.UnpicklingError)):
                raise DatabaseError(
                    "The process that uses deltalake for this one has ended. Run again."
                ) from None
            raise
        _helpers[pid] = helper
    if error:
        raise error
    return result


def serve() -> None:
    global _is_helper
    _is_helper = True
    for number in (signal.SIGINT, signal.SIGTERM):  # the caller decides when a commit is cut short
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    known = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            (access, method, options), args = _receive(sys.stdin.buffer)
            known = known if known and known.is_same(access) else access
            answer: tuple[Any, Exception | None]
            try:
                answer = known.call(method, *args, **options), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)


def _start() -> subprocess.Popen[bytes]:
    # multiprocessing would run the script's main module again, and refuses in a pool's worker.
    return subprocess.Popen(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; " + _SERVE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


_SERVE = f"from {__name__} import serve; serve()"


def _send(pipe: IO[bytes], request: object, args: tuple[Any, ...]) -> None:
    """A spool goes batch by batch, so that it is never in memory whole."""
    spools = {place: one for place, one in enumerate(args) if isinstance(one, Spool)}
    plain = [None if place in spools else one for place, one in enumerate(args)]
    pickle.dump((request, plain, {place: len(one) for place, one in spools.items()}), pipe)
    for spool in spools.values():
        for batch in spool:
            pickle.dump(batch, pipe)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> tuple[Any, list[Any]]:
    request, args, lengths = pickle.load(pipe)
    for place, length in lengths.items():
        args[place] = Spool()
        for _ in range(length):
            args[place].add(pickle.load(pipe))
    return request, args
