"""A step made of a reader, a processor and a writer, with skips and retries."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, TypeVar

from etlmanage.errors import EtlManageError, RowsRefused, UsageError, WorkFailed
from etlmanage.model import callbacks
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import checked_positive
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
_short_repr = reprlib.Repr()
_short_repr.maxstring = _short_repr.maxother = 500
_short_repr.maxdict = _short_repr.maxlist = _short_repr.maxtuple = 50


@frozen
class Chunked:
    """The arguments of a chunked step. `run` is the step's function."""

    read: Callable[[Any], Iterable[Any]]
    process: Callable[[Any], Any] | None
    write: Callable[[Any, list[Any]], object]
    size: int
    skip: Errors
    skip_limit: int
    retry: Errors
    retry_limit: int

    def check_arguments(self) -> None:
        callbacks.require_plain(self.read, "read=", may_yield=True)
        if self.process is not None:
            callbacks.require_plain(self.process, "process=", may_yield=True)
        callbacks.require_plain(self.write, "write=", may_yield=False)
        checked_positive(self.size, "size")
        for name, limit in (("skip_limit", self.skip_limit), ("retry_limit", self.retry_limit)):
            if limit != 0:
                checked_positive(limit, f"{name}, if not 0,")
        for name, given in (("skip", self.skip), ("retry", self.retry)):
            kinds = given if isinstance(given, tuple) else (given,)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise UsageError(
                    f"{name}= takes an exception class or a tuple of them, not {given!r}."
                )

    def run(self, step: Any, attempt: Attempt) -> dict[str, int]:
        """Load all items in the step's own increment, and return the counts over all attempts."""
        attempt.output_check.trust_counts()
        for number, items in enumerate(chunks(attempt, self.read(step), self.size, watched=False)):
            # An earlier attempt may have stored skipped items of a chunk that it did not commit.
            has_stale_skips = number == 0 and attempt.record.attempts > 1
            _Chunk(self, step, attempt).load(items, has_stale_skips=has_stale_skips)
        return {name: attempt.commits.total(name) for name in _COUNTS}


class _Chunk:
    """The work on one chunk. Items go by their place in the whole input."""

    def __init__(self, rules: Chunked, step: Any, attempt: Attempt) -> None:
        self._rules = rules
        self._step = step
        self._attempt = attempt
        self._first_place = attempt.progress.chunk_items
        self._skipped: list[stored.SkippedItem] = []
        self._places_in_write: list[int] = []
        """The items of the latest call of the script's writer."""

    def load(self, items: list[Any], *, has_stale_skips: bool) -> None:
        attempt = self._attempt
        kept = self._process(items)
        filtered = len(items) - len(kept) - len(self._skipped)
        write_calls_before = attempt.writer.calls
        self._write(kept)
        has_used_write = attempt.writer.calls != write_calls_before
        if self._skipped or has_stale_skips:
            ledger = attempt.run.ledger
            ledger.write_if_alive(
                stored.keep_skipped, attempt.record.id, ledger.id, self._first_place, self._skipped
            )
        counts = {
            "input": len(items),
            "output": 0 if has_used_write else len(kept),  # write() counts by itself
            "rejected": len(self._skipped),
            "filtered": filtered,
        }
        attempt.pending.add(counts)

    def _process(self, items: list[Any]) -> dict[int, Any]:
        """By place, what the processor makes of the items that it neither filters nor fails on."""
        process = self._rules.process
        if process is None:
            return dict(enumerate(items, self._first_place))
        kept = {}
        for place, item in enumerate(items, self._first_place):
            try:
                result = self._call_with_retries(process, item)
            except self._rules.skip as error:
                self._skip(place, item, error)
            else:
                if result is not None:
                    kept[place] = result
        return kept

    def _write(self, kept: dict[int, Any]) -> None:
        """Write the items, and drop from `kept` those that the writer fails on.

        After a failure the items go one by one, to find it. Each failure undoes the whole chunk,
        which is all that a target without savepoints can do, and the good items so far go again.
        """
        first_batch_size = len(kept)
        while kept:
            try:
                self._call_with_retries(self._write_once, kept, first_batch_size)
                return
            except self._rules.skip as error:
                if not self._places_in_write or _is_about_run(error):
                    raise
                if len(kept) > 1 and not self._attempt.run.output.target.promises.receipts:
                    raise  # what the writer had written cannot be undone, and would be repeated
                if len(self._places_in_write) > 1:
                    first_batch_size = 0
                else:
                    [place] = self._places_in_write
                    first_batch_size = list(kept).index(place)
                    self._skip(place, kept.pop(place), error)

    def _write_once(self, kept: dict[int, Any], first_batch_size: int) -> None:
        """Write that many items in one call, and the rest one by one."""
        self._places_in_write = []
        places = list(kept)
        batches = [places[:first_batch_size]] if first_batch_size else []
        batches += [[place] for place in places[first_batch_size:]]
        may_need_undoing = self._rules.retry or self._rules.skip
        with self._attempt.commits.undoable() if may_need_undoing else nullcontext():
            for batch in batches:
                self._places_in_write = batch
                result = self._rules.write(self._step, [kept[place] for place in batch])
                callbacks.refuse_lazy(result, "write=")

    def _skip(self, place: int, item: Any, error: Exception) -> None:
        if _is_about_run(error):
            raise error
        shown = safe_text(_short_repr.repr(item))
        why = describe(error)
        self._skipped.append(stored.SkippedItem(place=place, item=shown, error=why))
        limit = self._rules.skip_limit
        if self._attempt.commits.total("rejected") + len(self._skipped) > limit:
            items = "1 item was" if limit == 1 else f"{limit} items were"
            raise WorkFailed(
                f"More than {items} skipped, the last being item "
                f"{place + 1}, {shown}: {why}. Mend the input, or raise skip_limit.",
                {f"item {place + 1}": error},
            ) from error

    def _call_with_retries(self, function: Callable[..., T], *args: Any) -> T:
        return retrying(lambda: function(*args), self._pause_after)

    def _pause_after(self, error: Exception, failures: int) -> float | None:
        """The seconds until the next try, or None if there is to be none."""
        if not isinstance(error, self._rules.retry) or failures > self._rules.retry_limit:
            return None
        run = self._attempt.run
        run.check()
        doublings = min(failures - 1, 20)
        pause: float = min(FIRST_PAUSE * 2**doublings, LONGEST_PAUSE)
        log.warning("%s tries again in %g s after %s", run.ledger.job.name, pause, describe(error))
        return pause


def _is_about_run(error: Exception) -> bool:
    """Whether it is an error of etlmanage's about the run, and not one about an item."""
    return isinstance(error, EtlManageError) and not isinstance(error, RowsRefused)
