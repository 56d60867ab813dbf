"""Turns SIGTERM and Ctrl-C into an orderly stop, which waits while a commit is being recorded."""

from __future__ import annotations

import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from etlmanage.errors import Stopped

Listener = Callable[[int], None]
_NUMBERS = (signal.SIGTERM, signal.SIGINT)

_listeners: list[Listener] = []
_on_main: list[Listener] = []  # the handlers are ours while there is one
_previous: dict[int, Any] = {}
_handlers_lock = threading.Lock()
_shields = 0
_waiting: tuple[int, FrameType | None] | None = None
_own_signal = False
_terminated = False


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def listen(listener: Listener) -> bool:
    """Call `listener` with the exit code when a signal stops the process.

    Only the main thread can set handlers. Another gets False, and hears only while that listens.
    """
    _listeners.append(listener)
    if not on_main_thread():
        return False
    if not _on_main:
        for number in _NUMBERS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None, _handle):
                _previous[number] = signal.signal(number, _handle)
    _on_main.append(listener)
    return True


def unlisten(listener: Listener) -> None:
    for listeners in (_listeners, _on_main):
        if listener in listeners:
            listeners.remove(listener)
    if not _on_main and on_main_thread():
        with _handlers_lock:
            _restore()


def interrupt() -> None:
    """Raise Stopped in the main thread, wherever it is. Listeners are not told."""
    global _own_signal
    with _handlers_lock:  # without our handler, the signal would end the process
        if signal.getsignal(signal.SIGTERM) is _handle and hasattr(signal, "pthread_kill"):
            _own_signal = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def stop_code_behind(error: BaseException) -> int | None:
    """The exit code, if `error` came out of a handler that the script has set in place of ours."""
    passed = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for number in _NUMBERS:
        handler = signal.getsignal(number)
        if handler is not _handle and getattr(handler, "__code__", None) in passed:
            return 128 + number
    return None


def exit_if_terminated() -> None:
    """For a pool's worker, which would swallow the stop and leave its pool waiting for it."""
    if _terminated and not _on_main:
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
            waiting, _waiting = _waiting, None
            _stop(*waiting)


def _handle(number: int, frame: FrameType | None) -> None:
    global _waiting, _own_signal, _terminated
    if _own_signal and number == signal.SIGTERM:
        _own_signal = False
    else:
        _terminated = number == signal.SIGTERM
        for listener in _listeners[:]:
            listener(128 + number)
    if _shields:
        _waiting = number, frame
    else:
        _stop(number, frame)


def _stop(number: int, frame: FrameType | None) -> None:
    if callable(theirs := _previous.get(number)):
        theirs(number, frame)
    raise KeyboardInterrupt if number == signal.SIGINT else Stopped(128 + number)


def _restore() -> None:
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:  # else the script has set its own since
            signal.signal(number, handler)


def _in_child() -> None:
    global _handlers_lock, _shields, _waiting, _own_signal, _terminated
    _listeners.clear()
    _on_main.clear()
    _handlers_lock = threading.Lock()
    _shields, _waiting, _own_signal, _terminated = 0, None, False, False
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
