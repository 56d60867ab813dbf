"""A step made of a reader, a processor and a writer, with skips and retries."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from etlmanage import values
from etlmanage.errors import EtlManageError, UsageError, WorkFailed
from etlmanage.increment.attempt import Increment
from etlmanage.instance.ending import describe, safe_text
from etlmanage.store import steps as stored

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]
Skipped = tuple[int, str, str]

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
        values.positive(self.size, "size")
        for name in ("skip_limit", "retry_limit"):
            if getattr(self, name) != 0:
                values.positive(getattr(self, name), name)
        for name, given in (("skip", self.skip), ("retry", self.retry)):
            kinds = given if isinstance(given, tuple) else (given,)
            if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
                raise UsageError(
                    f"{name}= takes an exception class or a tuple of them, not {given!r}."
                )

    def run(self, step: Any, own: Increment) -> dict[str, int]:
        """Returns the counts over all attempts."""
        commits, me = own._commits, own._run.instance
        stale = own.attempt > 1  # an earlier try may have kept items of a chunk that it lost
        for chunk in own.chunks(self.read(step), self.size):
            first = commits.progress.chunk_items
            skipped: list[Skipped] = []
            kept = self._process(own, enumerate(chunk, first), skipped)
            filtered = len(chunk) - len(kept) - len(skipped)
            self._write(step, own, kept, skipped)
            if skipped or stale:
                me.write(
                    partial(
                        stored.keep_skipped,
                        increment_id=own.id,
                        instance_id=me.id,
                        since=first,
                        items=skipped,
                    )
                )
                stale = False
            output = len(chunk) - filtered - len(skipped)
            own.count(input=len(chunk), output=output, rejected=len(skipped), filtered=filtered)
        return {name: commits.total(name) for name in ("input", "output", "rejected", "filtered")}

    def _process(
        self, own: Increment, items: Iterable[tuple[int, Any]], skipped: list[Skipped]
    ) -> list[tuple[int, Any]]:
        if self.process is None:
            return list(items)
        kept = []
        for place, item in items:
            try:
                result = self._retrying(self.process, item)
            except self.skip as error:
                self._skip(own, skipped, place, item, error)
            else:
                if result is not None:
                    kept.append((place, result))
        return kept

    def _write(
        self, step: Any, own: Increment, items: list[tuple[int, Any]], skipped: list[Skipped]
    ) -> None:
        def once(batch: list[Any]) -> None:
            with own._commits.undoable() if self.retry or self.skip else nullcontext():
                self.write(step, batch)

        if not items:
            return
        try:
            self._retrying(once, [item for _, item in items])
        except self.skip as error:
            if own._run.output.target is None:
                raise  # what the writer had written cannot be undone, and would be repeated
            if len(items) == 1:
                self._skip(own, skipped, *items[0], error)
            else:  # one at a time, to find the bad ones
                for item in items:
                    self._write(step, own, [item], skipped)

    def _skip(
        self, own: Increment, skipped: list[Skipped], place: int, item: Any, error: Exception
    ) -> None:
        if isinstance(error, EtlManageError):
            raise error
        skipped.append((place, safe_text(_short.repr(item)), describe(error)))
        if own._commits.total("rejected") + len(skipped) > self.skip_limit:
            raise WorkFailed(
                f"More than {self.skip_limit} items were skipped, the last being item {place + 1}, "
                f"{skipped[-1][1]}: {skipped[-1][2]}. Mend the input, or raise skip_limit.",
                {f"item {place + 1}": error},
            ) from error

    def _retrying(self, call: Callable[[Any], T], argument: Any) -> T:
        try:
            return call(argument)
        except self.retry as error:
            failures = [error]
        import tenacity

        def replay_then_call() -> T:
            if failures:  # the first try counts, and is followed by a pause like the others
                raise failures.pop()
            return call(argument)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(self.retry),
            stop=tenacity.stop_after_attempt(self.retry_limit + 1),
            wait=tenacity.wait_exponential(multiplier=0.1, max=30),
            reraise=True,
        )(replay_then_call)
