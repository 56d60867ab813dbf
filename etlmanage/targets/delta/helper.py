"""A process that calls deltalake for another.

A forked process, such as a pool's worker, cannot call it at all, and any process would stand still
during some calls to S3. The helper ends with its caller. A commit that it finishes after that is
checked against the receipt's epoch like any other.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any, Protocol

from etlmanage.errors import DatabaseError
from etlmanage.model.frozen import frozen
from etlmanage.targets.delta.spool import Spool

# Both are by process id, since a further fork must use neither.
_helpers: dict[int, subprocess.Popen[bytes]] = {}
_locks: dict[int, threading.Lock] = {}
_is_helper = False


class Callee(Protocol):
    """An object whose methods the helper calls. It travels there by pickle, with each request."""

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any: ...

    def is_same(self, other: object) -> bool:
        """Whether the helper may keep this copy, with all that it has open, in place of `other`."""


@frozen
class _Request:
    callee: Callee
    method: str
    args: list[Any]
    """With None in place of each spool, whose batches follow the request through the pipe."""
    kwargs: dict[str, Any]
    spool_lengths: dict[int, int]
    """The number of batches in each spool, by its place in `args`."""


# In the calling process.


def call(callee: Callee, method: str, *args: Any, **kwargs: Any) -> Any:
    """Have this process's helper run `callee.call(method, ...)`, and return or raise as it does."""
    if _is_helper:
        return callee.call(method, *args, **kwargs)
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        helper = _helpers.pop(pid, None) or _start()
        assert helper.stdin and helper.stdout
        try:
            _send_request(helper.stdin, callee, method, args=args, kwargs=kwargs)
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


def _start() -> subprocess.Popen[bytes]:
    # multiprocessing would run the script's main module again, and refuses in a pool's worker.
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
    return subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def _send_request(
    pipe: IO[bytes], callee: Callee, method: str, *, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Send a call. A spool in `args` goes batch by batch, so that it is never in memory whole."""
    spools = {place: arg for place, arg in enumerate(args) if isinstance(arg, Spool)}
    request = _Request(
        callee=callee,
        method=method,
        args=[None if isinstance(arg, Spool) else arg for arg in args],
        kwargs=kwargs,
        spool_lengths={place: len(spool) for place, spool in spools.items()},
    )
    pickle.dump(request, pipe)
    for spool in spools.values():
        for batch in spool:
            pickle.dump(batch, pipe)
    pipe.flush()


# In the helper.


def serve() -> None:
    """Answer the requests on standard input, until the caller has ended."""
    global _is_helper
    _is_helper = True
    for number in (signal.SIGINT, signal.SIGTERM):  # the caller decides when a commit is cut short
        signal.signal(number, signal.SIG_IGN)
    # Whatever else is printed goes to standard error, and not among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    callee: Callee | None = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            request = _receive_request(sys.stdin.buffer)
            if callee is None or not callee.is_same(request.callee):
                callee = request.callee
            pickle.dump(_answer(callee, request), answers)
            answers.flush()
    os._exit(0)


def _receive_request(pipe: IO[bytes]) -> _Request:
    """Read a request, and put its spools back among its arguments."""
    request: _Request = pickle.load(pipe)
    for place, length in request.spool_lengths.items():
        spool = Spool()
        for _ in range(length):
            spool.add(pickle.load(pipe))
        request.args[place] = spool
    return request


def _answer(callee: Callee, request: _Request) -> tuple[Any, Exception | None]:
    """Make the call. Returns its result and its error, of which one is None."""
    try:
        return callee.call(request.method, *request.args, **request.kwargs), None
    except Exception as error:
        return None, error
