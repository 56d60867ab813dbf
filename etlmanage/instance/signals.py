"""Turns SIGTERM and Ctrl-C into an orderly stop, which waits while a commit is being recorded."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from etlmanage.errors import Stopped

_listeners: list[Callable[[int], None]] = []
_previous: dict[int, Any] = {}
_shields = 0
_waiting: int | None = None
_own_signal = False
_terminated = False


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listen(listener: Callable[[int], None]) -> bool:
    """Call `listener` with the exit code when a signal stops the process. Main thread only."""
    if not on_main_thread():
        return False
    if not _listeners:
        if signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            _previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, _handle)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _previous[signal.SIGINT] = signal.signal(signal.SIGINT, _handle)
    _listeners.append(listener)
    return True


def unlisten(listener: Callable[[int], None]) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
        if not _listeners and on_main_thread():
            _restore()


def interrupt() -> None:
    """Stop the main thread wherever it is, as SIGTERM from outside would."""
    global _own_signal
    if signal.getsignal(signal.SIGTERM) is _handle and hasattr(signal, "pthread_kill"):
        _own_signal = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def exit_if_terminated() -> None:
    """For a pool's worker, which would swallow the stop and leave its pool waiting for it."""
    if _terminated and not _listeners:
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def shielded() -> Iterator[None]:
    """Put a stop off until the block has ended, so that what it commits is also noted."""
    global _shields, _waiting
    if not on_main_thread():
        yield
        return
    _shields += 1
    try:
        yield
    finally:
        _shields -= 1
        if not _shields and _waiting:
            number, _waiting = _waiting, None
            _stop(number)


def _handle(number: int, frame: FrameType | None) -> None:
    global _waiting, _own_signal, _terminated
    _terminated, _own_signal = number == signal.SIGTERM and not _own_signal, False
    for listener in _listeners:
        listener(128 + number)
    if number == signal.SIGTERM and callable(theirs := _previous.get(number)):
        theirs(number, frame)
    if _shields:
        _waiting = number
    else:
        _stop(number)


def _stop(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else Stopped(128 + number)


def _restore() -> None:
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:  # else the script has set its own since
            signal.signal(number, handler)


def _in_child() -> None:
    global _shields, _waiting, _terminated
    _listeners.clear()
    _shields, _waiting, _terminated = 0, None, False
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
