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

# A shell's exit code for a signal is 128 plus its number.
CTRL_C_CODE = 130
SIGTERM_CODE = 143

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_listeners: list[Stop] = []
_main_thread_listeners: list[Stop] = []
"""The signal handlers are ours while this has any."""
_previous_handlers: dict[int, Any] = {}
_handlers_lock = threading.Lock()
_shield_depth = 0
_postponed_signal: tuple[int, FrameType | None] | None = None
"""One that came inside `shielded`."""
_expects_own_sigterm = False
"""Whether `Stop.request` has sent a SIGTERM, which is meant for its own run alone."""
_was_terminated = False
"""Whether the last signal from outside was a SIGTERM."""


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Stop:
    """Whether a run, or the one that it is `within`, has begun to stop."""

    def __init__(self, within: Stop | None = None) -> None:
        self._within = within
        self._code: int | None = None

    @property
    def code(self) -> int | None:
        """The exit code, once a stop has begun."""
        return self._code or (self._within.code if self._within else None)

    def begin(self, code: int) -> None:
        self._code = self._code or code

    def check(self) -> None:
        """Raise KeyboardInterrupt or Stopped, if a stop has begun."""
        if code := self.code:
            raise KeyboardInterrupt if code == CTRL_C_CODE else Stopped(code)

    def request(self) -> None:
        """Begin a stop from another thread. A run on the main thread is interrupted at once."""
        global _expects_own_sigterm
        if self.code is not None:  # a second interruption would cut the cleanup short
            return
        self._code = SIGTERM_CODE
        with _handlers_lock:  # without our handler, the signal would end the process
            has_our_handler = signal.getsignal(signal.SIGTERM) is _handle
            can_interrupt = has_our_handler and hasattr(signal, "pthread_kill")
            if can_interrupt and self in _main_thread_listeners:
                _expects_own_sigterm = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def listen(self) -> None:
        """Have a signal begin this stop.

        Only the main thread can set handlers, so another gets signals only while that listens.
        """
        _listeners.append(self)
        if on_main_thread():
            if not _main_thread_listeners:
                _install_handlers()
            _main_thread_listeners.append(self)

    def unlisten(self) -> None:
        for listeners in (_listeners, _main_thread_listeners):
            if self in listeners:
                listeners.remove(self)
        if not _main_thread_listeners and on_main_thread():
            with _handlers_lock:
                _restore_handlers()


def stop_code_behind(error: BaseException) -> int | None:
    """The exit code, if `error` came out of a handler that the script has set in place of ours."""
    code_in_traceback = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for number in _STOP_SIGNALS:
        handler = signal.getsignal(number)
        if handler is not _handle and getattr(handler, "__code__", None) in code_in_traceback:
            return 128 + number
    return None


def exit_if_terminated() -> None:
    """End a pool's worker that got SIGTERM. It would swallow the stop, and its pool would wait."""
    if _was_terminated and not _main_thread_listeners:
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def shielded() -> Iterator[None]:
    """Put a stop off until the block has ended, so that what it commits is also noted."""
    global _shield_depth, _postponed_signal
    if not on_main_thread():
        yield
        return
    _shield_depth += 1
    try:
        yield
    finally:
        _shield_depth -= 1
        if not _shield_depth and _postponed_signal:
            number, frame = _postponed_signal
            _postponed_signal = None
            _raise_stop(number, frame)


def after_fork_in_child() -> None:
    """Forget the parent's runs and signals, and put the previous handlers back."""
    global _handlers_lock, _shield_depth, _postponed_signal, _expects_own_sigterm, _was_terminated
    _listeners.clear()
    _main_thread_listeners.clear()
    _handlers_lock = threading.Lock()
    _shield_depth = 0
    _postponed_signal = None
    _expects_own_sigterm = False
    _was_terminated = False
    _restore_handlers()


def _handle(number: int, frame: FrameType | None) -> None:
    global _postponed_signal, _expects_own_sigterm, _was_terminated
    if _expects_own_sigterm and number == signal.SIGTERM:
        _expects_own_sigterm = False
    else:
        _was_terminated = number == signal.SIGTERM
        for listener in list(_listeners):
            listener.begin(128 + number)
    if _shield_depth:
        _postponed_signal = (number, frame)
    else:
        _raise_stop(number, frame)


def _raise_stop(number: int, frame: FrameType | None) -> None:
    previous_handler = _previous_handlers.get(number)
    if callable(previous_handler):
        previous_handler(number, frame)
    raise KeyboardInterrupt if number == signal.SIGINT else Stopped(128 + number)


def _install_handlers() -> None:
    for number in _STOP_SIGNALS:
        # None is a handler that was not set from Python, and could not be put back.
        if signal.getsignal(number) not in (signal.SIG_IGN, None, _handle):
            _previous_handlers[number] = signal.signal(number, _handle)


def _restore_handlers() -> None:
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        if signal.getsignal(number) is _handle:  # else the script has set its own since
            signal.signal(number, handler)
