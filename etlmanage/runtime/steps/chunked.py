"""A step made of a reader, a processor and a writer, with skips and retries."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from etlmanage.errors import EtlManageError, RowsRefused, UsageError, WorkFailed
from etlmanage.model import callbacks
from etlmanage.model.limits import positive
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.chunks import chunks
from etlmanage.runtime.steps import stored
from etlmanage.secrets.error_text import describe, safe_text
from etlmanage.system.retrying import retrying

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]

_COUNTS = ("input", "output", "rejected", "filtered")
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 30.0

log = logging.getLogger("etlmanage")
_short = reprlib.Repr()
_short.maxstring = _short.maxother = 500
_short.maxdict = _short.maxlist = _short.maxtuple = 50


@dataclass(frozen=True)
class Chunked:
    """The arguments of a chunked step, checked. `run` is the step's function."""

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
        positive(self.size, "size")
        for name in ("skip_limit", "retry_limit"):
            if getattr(self, name) != 0:
                positive(getattr(self, name), f"{name}, if not 0,")
        for name, given in (("skip", self.skip), ("retry", self.retry)):
            kinds = given if isinstance(given, tuple) else (given,)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise UsageError(
                    f"{name}= takes an exception class or a tuple of them, not {given!r}."
                )

    def run(self, step: Any, own: Attempt) -> dict[str, int]:
        """Returns the counts over all attempts."""
        own.rows.trust_counts()
        for number, items in enumerate(chunks(own, self.read(step), self.size, watched=False)):
            # An earlier attempt may have kept skipped items of a chunk that it did not commit.
            _Chunk(self, step, own).load(items, tidy=number == 0 and own.record.attempts > 1)
        return {name: own.total(name) for name in _COUNTS}


class _Chunk:
    """The work on one chunk. Items go by their place in the whole input."""

    def __init__(self, rules: Chunked, step: Any, own: Attempt) -> None:
        self._rules = rules
        self._step = step
        self._own = own
        self._first = own.progress.chunk_items
        self._skipped: list[tuple[int, str, str]] = []

    def load(self, items: list[Any], *, tidy: bool) -> None:
        kept = self._process(items)
        filtered = len(items) - len(kept) - len(self._skipped)
        calls = self._own.writer.calls
        self._write(kept)
        output = len(kept) * (self._own.writer.calls == calls)  # write() counts by itself
        if self._skipped or tidy:
            me, id = self._own.run.ledger, self._own.record.id
            me.write_if_alive(stored.keep_skipped, id, me.id, self._first, self._skipped)
        counts = (len(items), output, len(self._skipped), filtered)
        self._own.pending.add(dict(zip(_COUNTS, counts, strict=True)))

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
        good = len(kept)  # so many go in one call, and the rest one by one
        under_way: list[int] = []

        def write_all(places: list[int]) -> None:
            under_way.clear()
            undoes = self._rules.retry or self._rules.skip
            with self._own.undoable() if undoes else nullcontext():
                for batch in filter(None, [places[:good], *([one] for one in places[good:])]):
                    under_way[:] = batch
                    result = self._rules.write(self._step, [kept[place] for place in batch])
                    callbacks.refuse_lazy(result, "write=")

        while kept:
            try:
                return self._retrying(write_all, list(kept))
            except self._rules.skip as error:
                if not under_way or _is_ours(error):
                    raise
                if len(kept) > 1 and not self._own.run.output.target.promises.receipts:
                    raise  # what the writer had written cannot be undone, and would be repeated
                if len(under_way) > 1:
                    good = 0
                else:
                    [place] = under_way
                    good = list(kept).index(place)
                    self._skip(place, kept.pop(place), error)
        return None

    def _skip(self, place: int, item: Any, error: Exception) -> None:
        if _is_ours(error):
            raise error
        shown, why = safe_text(_short.repr(item)), describe(error)
        self._skipped.append((place, shown, why))
        if self._own.total("rejected") + len(self._skipped) > self._rules.skip_limit:
            raise WorkFailed(
                f"More than {self._rules.skip_limit} items were skipped, the last being item "
                f"{place + 1}, {shown}: {why}. Mend the input, or raise skip_limit.",
                {f"item {place + 1}": error},
            ) from error

    def _retrying(self, call: Callable[[Any], T], argument: Any) -> T:
        def pause_after(error: Exception, failures: int) -> float | None:
            if not isinstance(error, self._rules.retry) or failures > self._rules.retry_limit:
                return None
            self._own.run.check()
            pause: float = min(FIRST_PAUSE * 2 ** min(failures - 1, 20), LONGEST_PAUSE)
            name = self._own.run.ledger.job.name
            log.warning("%s tries again in %g s after %s", name, pause, describe(error))
            return pause

        return retrying(lambda: call(argument), pause_after)


def _is_ours(error: Exception) -> bool:
    """Whether it is about the run, and not about an item."""
    return isinstance(error, EtlManageError) and not isinstance(error, RowsRefused)
