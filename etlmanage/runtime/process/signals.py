"""Turns SIGTERM and Ctrl-C into an orderly stop, which waits while a commit is being recorded."""

from __future__ import annotations

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from etlmanage.errors import Stopped

_NUMBERS = (signal.SIGTERM, signal.SIGINT)

_listeners: list[Stop] = []
_on_main: list[Stop] = []  # the handlers are ours while there is one
_previous: dict[int, Any] = {}
_handlers_lock = threading.Lock()
_shields = 0
_waiting: tuple[int, FrameType | None] | None = None
_own_signal = False
_terminated = False


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Stop:
    """Whether a run, or the one that it is `within`, has begun to stop."""

    def __init__(self, within: Stop | None = None) -> None:
        self._within = within
        self._code: int | None = None

    @property
    def code(self) -> int | None:
        """The exit code."""
        return self._code or (self._within.code if self._within else None)

    def begin(self, code: int) -> None:
        self._code = self._code or code

    def check(self) -> None:
        if code := self.code:
            raise KeyboardInterrupt if code == 130 else Stopped(code)

    def request(self) -> None:
        """From another thread. A run on the main thread is interrupted, wherever it is."""
        global _own_signal
        if self.code is not None:  # a second interruption would cut the cleanup short
            return
        self._code = 143
        with _handlers_lock:  # without our handler, the signal would end the process
            is_ours = self in _on_main and signal.getsignal(signal.SIGTERM) is _handle
            if is_ours and hasattr(signal, "pthread_kill"):
                _own_signal = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def listen(self) -> None:
        """Only the main thread can set handlers. Another hears signals only while that listens."""
        _listeners.append(self)
        if on_main_thread():
            for number in () if _on_main else _NUMBERS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None, _handle):
                    _previous[number] = signal.signal(number, _handle)
            _on_main.append(self)

    def unlisten(self) -> None:
        for listeners in (_listeners, _on_main):
            if self in listeners:
                listeners.remove(self)
        if not _on_main and on_main_thread():
            with _handlers_lock:
                _restore()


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
            listener.begin(128 + number)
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


def forget() -> None:
    """In a forked child."""
    global _handlers_lock, _shields, _waiting, _own_signal, _terminated
    _listeners.clear()
    _on_main.clear()
    _handlers_lock = threading.Lock()
    _shields, _waiting, _own_signal, _terminated = 0, None, False, False
    _restore()
