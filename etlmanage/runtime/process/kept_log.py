"""Gives each run the lines that are logged in it, as the script's own handlers format them.

A handler of our own would miss the script's filters and formatters, which may redact, and would
switch off `basicConfig` and the last resort. So each handler's formatter is wrapped in one that
keeps what it returns. A record factory sees to that, since handlers may be added at any time.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsIndex, cast
from weakref import WeakSet

from etlmanage.ledger.runs.log_tail import Tail

FindTails = Callable[[], list[Tail]]
"""Gives the kept logs of the runs that the caller is in."""

_kept: WeakSet[logging.LogRecord] = WeakSet()
"""The records that have given a line. Further handlers give none for them."""


def collect_into(find_tails: FindTails) -> None:
    """From now on, add each line that is logged in a run to the tails that `find_tails` gives."""
    factory = logging.getLogRecordFactory()
    if not isinstance(factory, _RecordFactory):
        logging.setLogRecordFactory(_RecordFactory(factory, find_tails))


class _RecordFactory:
    """Calls the factory before it, and wraps the formatters that the new record will meet."""

    def __init__(self, make_record: Callable[..., logging.LogRecord], find_tails: FindTails):
        self._make_record = make_record
        self._find_tails = find_tails

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make_record(*args, **kwargs)
        if self._find_tails():
            name = record.name if isinstance(record.name, str) else None  # `Logger()` takes any
            for handler in _handlers_of(logging.getLogger(name)):
                if _needs_wrapping(handler):
                    keeping = _KeepingFormatter(handler, self._find_tails)
                    # Its `setFormatter` might also replace the formatters of other handlers.
                    handler.formatter = cast(logging.Formatter, keeping)
        return record


class _KeepingFormatter:
    """Stands for a handler's formatter, and keeps each line that it makes.

    To the script it is that formatter: it has the same class and attributes, and the same copies.
    """

    def __init__(self, handler: logging.Handler, find_tails: FindTails) -> None:
        wrapped = handler.formatter or logging.Formatter()
        vars(self).update(handler=handler, _wrapped=wrapped, _find_tails=find_tails)

    @property
    def format(self) -> Callable[[logging.LogRecord], str]:
        # Bound now, since the script may replace the method by one that calls this.
        return partial(self._format_and_keep, self._wrapped.format)

    def _format_and_keep(
        self, format: Callable[[logging.LogRecord], str], record: logging.LogRecord
    ) -> str:
        text = format(record)
        # Inside another formatter or method, the text may yet be redacted.
        is_outermost = self.handler.formatter is self and format == self._wrapped.format
        if is_outermost and isinstance(text, str) and record not in _kept:
            for tail in self._find_tails():
                _kept.add(record)
                tail.add(text)
        return text

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._wrapped.__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._wrapped, name)


def _needs_wrapping(handler: logging.Handler) -> bool:
    has_own_format = getattr(handler.format, "__func__", None) is not logging.Handler.format
    if has_own_format:  # it may redact what its formatter returns
        return False
    formatter: object = handler.formatter
    if formatter is None:  # another library's handler may write something else once it has one
        return type(handler).emit.__module__ in ("logging", "logging.handlers")
    return not (isinstance(formatter, _KeepingFormatter) and formatter.handler is handler)


def _handlers_of(logger: logging.Logger) -> list[logging.Handler]:
    """The handlers that may format this logger's records."""
    handlers = list(logger.handlers)
    while logger.propagate and logger.parent:
        logger = logger.parent
        handlers += logger.handlers
    if not handlers and logging.lastResort:
        return [logging.lastResort]
    targets = [getattr(handler, "target", None) for handler in handlers]  # of a MemoryHandler
    return [handler for handler in handlers + targets if isinstance(handler, logging.Handler)]
