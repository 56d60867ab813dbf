"""A step made of a reader, a processor and a writer, with skips and retries."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Connection

from etlmanage import callbacks, values
from etlmanage.errors import EtlManageError, UsageError, WorkFailed
from etlmanage.increment.attempt import Increment
from etlmanage.instance.ending import describe, safe_text
from etlmanage.retrying import retrying
from etlmanage.store import steps as stored

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 30.0

log = logging.getLogger("etlmanage")
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 500
_short.maxdict = _short.maxlist = _short.maxtuple = 50


@dataclass(frozen=True, kw_only=True)
class Chunked:
    read: Callable[[Any], Iterable[Any]]
    process: Callable[[Any], Any] | None
    write: Callable[[Any, list[Any]], object]
    size: int
    skip: Errors
    skip_limit: int
    retry: Errors
    retry_limit: int

    def __post_init__(self) -> None:
        for name in ("read", "write") if self.process is None else ("read", "process", "write"):
            callbacks.require_plain(getattr(self, name), f"{name}=", may_yield=name != "write")
        values.positive(self.size, "size")
        for name in ("skip_limit", "retry_limit"):
            if getattr(self, name) != 0:
                values.positive(getattr(self, name), f"{name}, if not 0,")
        for name, given in (("skip", self.skip), ("retry", self.retry)):
            kinds = given if isinstance(given, tuple) else (given,)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise UsageError(
                    f"{name}= takes an exception class or a tuple of them, not {given!r}."
                )

    def run(self, step: Any, own: Increment) -> dict[str, int]:
        """Returns the counts over all attempts."""
        own._shows_output = True  # the count is made here, wherever the writer sends the items
        chunks = own._chunks(self.read(step), self.size, watched=False)
        for number, items in enumerate(chunks):
            # An earlier attempt may have kept skipped items of a chunk that it did not commit.
            _Chunk(self, step, own).load(items, tidy=number == 0 and own.attempt > 1)
        names = ("input", "output", "rejected", "filtered")
        return {name: own._commits.total(name) for name in names}


class _Chunk:
    """The work on one chunk. Items go by their place in the whole input."""

    def __init__(self, rules: Chunked, step: Any, own: Increment) -> None:
        self._rules = rules
        self._step = step
        self._own = own
        self._first = own._commits.progress.chunk_items
        self._skipped: list[tuple[int, str, str]] = []

    def load(self, items: list[Any], *, tidy: bool) -> None:
        kept = self._process(items)
        filtered = len(items) - len(kept) - len(self._skipped)
        self._write(kept)
        if self._skipped or tidy:
            self._own._run.instance.write(self._keep_skipped)
        rejected = len(self._skipped)
        self._own.count(input=len(items), output=len(kept), rejected=rejected, filtered=filtered)

    def _process(self, items: list[Any]) -> dict[int, Any]:
        process = self._rules.process
        if process is None:
            return dict(enumerate(items, self._first))
        kept = {}
        for place, item in enumerate(items, self._first):
            try:
                result = self._retrying(process, item)
            except self._rules.skip as error:
                self._skip(place, item, error)
            else:
                if result is not None:
                    kept[place] = result
        return kept

    def _write(self, kept: dict[int, Any]) -> None:
        """Drops from `kept` the items that the writer fails on.

        After a failure the items go one by one, to find it. Each failure undoes the whole chunk,
        which is all that a target without savepoints can do, and the good items so far go again.
        """
        good = len(kept)
        under_way: list[int] = []

        def write_all(places: list[int]) -> None:
            under_way.clear()
            undoes = self._rules.retry or self._rules.skip
            with self._own._commits.undoable() if undoes else nullcontext():
                for batch in filter(None, [places[:good], *([one] for one in places[good:])]):
                    under_way[:] = batch
                    result = self._rules.write(self._step, [kept[place] for place in batch])
                    callbacks.refuse_lazy(result, "write=")

        while kept:
            try:
                return self._retrying(write_all, list(kept))
            except self._rules.skip as error:
                if not under_way or isinstance(error, EtlManageError):
                    raise
                if len(kept) > 1 and self._own._run.output.target is None:
                    raise  # what the writer had written cannot be undone, and would be repeated
                if len(under_way) > 1:
                    good = 0
                else:
                    [place] = under_way
                    good = list(kept).index(place)
                    self._skip(place, kept.pop(place), error)
        return None

    def _skip(self, place: int, item: Any, error: Exception) -> None:
        if isinstance(error, EtlManageError):
            raise error
        shown, why = safe_text(_short.repr(item)), describe(error)
        self._skipped.append((place, shown, why))
        if self._own._commits.total("rejected") + len(self._skipped) > self._rules.skip_limit:
            raise WorkFailed(
                f"More than {self._rules.skip_limit} items were skipped, the last being item "
                f"{place + 1}, {shown}: {why}. Mend the input, or raise skip_limit.",
                {f"item {place + 1}": error},
            ) from error

    def _keep_skipped(self, connection: Connection) -> None:
        me = self._own._run.instance
        me.hold(connection)
        stored.keep_skipped(connection, self._own.id, me.id, self._first, self._skipped)

    def _retrying(self, call: Callable[[Any], T], argument: Any) -> T:
        def pause_after(error: Exception, failures: int) -> float | None:
            if not isinstance(error, self._rules.retry) or failures > self._rules.retry_limit:
                return None
            self._own._run.check()
            pause: float = min(FIRST_PAUSE * 2 ** min(failures - 1, 20), LONGEST_PAUSE)
            name = self._own._run.instance.job.name
            log.warning("%s tries again in %g s after %s", name, pause, describe(error))
            return pause

        return retrying(lambda: call(argument), pause_after)
