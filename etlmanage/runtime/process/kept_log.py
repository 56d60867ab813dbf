"""Gives each run the lines that are logged in it, as the script's own handlers format them.

A handler of our own would miss the script's filters and formatters, which may redact, and would
switch off `basicConfig` and the last resort. So the lines are taken by a filter that stands last
on the script's handlers. A record factory puts it there just before each record is handled, since
the script may add handlers and filters at any time.
"""

from __future__ import annotations

import copy
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from etlmanage.ledger.runs.log_tail import Tail

FindTails = Callable[[], list[Tail]]
"""Gives the kept logs of the runs that the caller is in."""

# Classes go by name, so that they need not be imported.
_PLAIN_HANDLERS = {
    "logging.FileHandler",
    "logging.StreamHandler",
    "logging.handlers.BaseRotatingHandler",
    "logging.handlers.QueueHandler",
    "logging.handlers.SMTPHandler",
    "logging.handlers.SysLogHandler",
    "logging.handlers.WatchedFileHandler",
    "rich.logging.RichHandler",
}
"""These write what their formatter makes of the records that their filters let through."""
_MAY_REDACT = {"emit", "filter", "handle", "prepare"}
"""Any other class with one of these methods may redact there, or pass the record on."""
_MEMORY_HANDLER = "logging.handlers.MemoryHandler"

_accepted: WeakSet[logging.LogRecord] = WeakSet()
"""The records that a handler has accepted. Only the first to do so gives the line."""


def collect_into(find_tails: FindTails) -> None:
    """From now on, add each line that is logged in a run to the tails that this gives."""
    factory = logging.getLogRecordFactory()
    if not isinstance(factory, _TappingFactory):
        logging.setLogRecordFactory(_TappingFactory(factory, find_tails))


class _TappingFactory:
    """A record factory that calls the one before it, and taps the handlers of each record."""

    def __init__(self, make_record: Callable[..., logging.LogRecord], find_tails: FindTails):
        self._make_record = make_record
        self._find_tails = find_tails

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make_record(*args, **kwargs)
        if self._find_tails():
            with suppress(Exception):  # an odd handler must not make the script's logging fail
                for handler in _handlers_of(logging.getLogger(record.name)):
                    self._tap(handler)
        return record

    def _tap(self, handler: logging.Handler) -> None:
        if _is_tapped(handler):
            return
        tap = _Tap(handler, self._find_tails)
        with _locked(handler):
            # A new list: a change to the old one could make a thread that is going through it
            # skip one of the script's filters.
            old_filters = handler.filters
            handler.filters = [tap.arrivals, *_without_taps(old_filters), tap]
            # Another thread may have added one to the old list meanwhile.
            for script_filter in _without_taps(old_filters):
                handler.addFilter(script_filter)


class _Arrivals(logging.Filter):
    """A handler's first filter. It notes which record each thread has brought.

    From Python 3.12 on, a filter may put another record in its place, which only this handler sees.
    """

    def __init__(self) -> None:
        super().__init__()
        self._by_thread: WeakValueDictionary[int, logging.LogRecord] = WeakValueDictionary()

    def filter(self, record: logging.LogRecord) -> bool:
        self._by_thread[threading.get_ident()] = record
        return True

    def original_of(self, record: logging.LogRecord) -> logging.LogRecord:
        return self._by_thread.pop(threading.get_ident(), record)


class _Tap(logging.Filter):
    """A handler's last filter. It lets every record pass, and keeps the line that it makes."""

    def __init__(self, handler: logging.Handler, find_tails: FindTails) -> None:
        super().__init__()
        self.handler = handler
        self.arrivals = _Arrivals()
        self._find_tails = find_tails

    def filter(self, record: logging.LogRecord) -> bool:
        original = self.arrivals.original_of(record)
        tails = self._find_tails()
        if not tails or original in _accepted or record in _accepted:
            return True
        _accepted.update((original, record))
        has_passed_all_filters = self.handler.filters[-1:] == [self]
        if has_passed_all_filters and _is_plain(self.handler):
            with suppress(Exception):  # if the formatter raises, the handler will report that
                text = self._format(record)
                for tail in tails:
                    tail.add(text)
        return True

    def _format(self, record: logging.LogRecord) -> str:
        # A formatter may change the record, and may rely on its handler's lock.
        with _locked(self.handler):
            return self.handler.format(copy.copy(record))


def _handlers_of(logger: logging.Logger) -> list[logging.Handler]:
    """The handlers that may write this logger's records."""
    handlers = list(logger.handlers)
    while logger.propagate and logger.parent:
        logger = logger.parent
        handlers += logger.handlers
    if not handlers and logging.lastResort:
        return [logging.lastResort]
    return [writer for writer in map(_behind_buffers, handlers) if writer]


def _behind_buffers(handler: logging.Handler | None) -> logging.Handler | None:
    """The handler itself or, for a MemoryHandler, the target that it passes its records on to."""
    while _is_buffer(handler):
        handler = getattr(handler, "target", None)
    return handler


def _is_tapped(handler: logging.Handler) -> bool:
    last = handler.filters[-1] if handler.filters else None
    return isinstance(last, _Tap) and last.handler is handler


def _without_taps(filters: list[Any]) -> list[Any]:
    return [entry for entry in filters if not isinstance(entry, (_Arrivals, _Tap))]


def _is_plain(handler: logging.Handler) -> bool:
    """Whether the handler is known to redact by its filters and its formatter alone."""
    for base in type(handler).__mro__:
        if _full_name(base) in _PLAIN_HANDLERS:
            return True
        if _MAY_REDACT.intersection(vars(base)):
            return False
    return False


def _is_buffer(handler: logging.Handler | None) -> bool:
    return _MEMORY_HANDLER in map(_full_name, type(handler).__mro__)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@contextmanager
def _locked(handler: logging.Handler) -> Iterator[None]:
    handler.acquire()
    try:
        yield
    finally:
        handler.release()
