"""Checkpoints by the count of items, with a digest to prove that the same ones are skipped."""

from __future__ import annotations

import hashlib
import json
import logging
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from itertools import chain, islice
from typing import IO, Any, TypeVar

from etlmanage.errors import SourceError, UsageError
from etlmanage.model.batches import batches
from etlmanage.model.limits import checked_positive
from etlmanage.model.records import Progress
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.phases import Phase
from etlmanage.system.temporary import SpoolFile
from etlmanage.targets.none import NoWrite
from etlmanage.values.rows.row import Row

T = TypeVar("T")
log = logging.getLogger("etlmanage")

_CHANGED = "the items passed to chunks() are not those of the earlier attempt"
_SPOOL_MEMORY = 2**21  # bytes


def _as_json_value(item: Any) -> Any:
    """Convert what JSON cannot hold, to a form that is the same in every process."""
    if isinstance(item, Mapping):
        return [[key, value] for key, value in item.items()]
    if isinstance(item, Set):
        return sorted(map(_as_text, item))
    if isinstance(item, (bytes, bytearray, memoryview)):
        return bytes(item).hex()
    for method in ("tolist", "to_pylist", "to_dicts", "to_csv"):  # the repr of a frame is cut short
        if hasattr(item, method):
            return getattr(item, method)()
    if is_dataclass(item):
        return [getattr(item, field.name) for field in fields(item)]
    if hasattr(item, "_tuple"):  # SQLAlchemy's Row
        return tuple(item)
    if hasattr(item, "__dict__") and repr(item) == object.__repr__(item):
        return {name: value for name, value in vars(item).items() if not name.startswith("_sa_")}
    return repr(item)


_encoder = json.JSONEncoder(default=_as_json_value)


def _as_text(item: Any) -> str:
    if isinstance(item, Row):  # which may have a column called `items`
        item = {**item}
    try:
        return _encoder.encode(item)
    except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
        return repr(item)


class _Digest:
    """A running hash of the items so far, and their number."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.count = 0

    def add(self, items: list[Any]) -> None:
        # Item by item, so that the size of a chunk may change between attempts.
        text = "".join([f"{_as_text(item)}\n" for item in items])
        self._hash.update(text.encode(errors="surrogatepass"))
        self.count += len(items)

    def __str__(self) -> str:
        return self._hash.hexdigest()


class _Spool:
    """Keeps what is skipped of an iterator that cannot be read twice, in case it is needed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._batches = 0
        self.is_complete = True

    def add(self, batch: list[Any]) -> None:
        if not self.is_complete:
            return
        try:
            pickled = pickle.dumps(batch)
        except Exception:
            self.is_complete = False
            return
        self._file.write(pickled)
        self._batches += 1

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        for _ in range(self._batches):
            yield from pickle.load(self._file)


def chunks(attempt: Attempt, items: Iterable[T], size: int, *, watched: bool) -> Iterator[list[T]]:
    """Yield lists of `size` items, with a checkpoint after each.

    Unless `watched`, the caller is known to load each chunk before it asks for the next.
    A script may read ahead instead, as `executor.map` does. So from the first chunk that passes
    with no sign of having been loaded, none is a checkpoint, and the rest commits at the end.
    The sign is a write to the target or, without a target, the script's `checkpoint()`.
    """
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise UsageError(f"chunks() takes a list or other iterable, not {items!r}.")
    size = checked_positive(size, "size")
    attempt.begin_chunks()
    return _chunks(attempt, items, size, watched=watched and not attempt.commits.are_deferred)


def _chunks(attempt: Attempt, items: Iterable[T], size: int, *, watched: bool) -> Iterator[list[T]]:
    write = attempt.write
    is_deferred = attempt.commits.are_deferred
    makes_checkpoints = True
    has_unsaved_rows = False
    with ExitStack() as files:
        remaining = iter(items)
        digest = _Digest()
        # The prelude is what the script has written ahead of the loop.
        has_prelude = attempt.progress.chunk_prelude or (not is_deferred and write.is_dirty())
        if attempt.progress.chunk_items:
            remaining, digest = _resume(attempt, items, remaining, files, has_prelude=has_prelude)
        item_count = digest.count
        for chunk in batches(remaining, size):
            item_count += len(chunk)
            if not is_deferred:
                digest.add(chunk)  # before the script can change the items
            progress = Progress(
                position=attempt.progress.position,
                chunk_items=item_count,
                chunk_digest=str(digest),
                chunk_prelude=has_prelude,
            )
            can_watch = watched and _is_on_thread_of(attempt)
            mark = write.write_marker() if can_watch else None
            yield chunk
            was_loaded = can_watch and _is_on_thread_of(attempt) and write.wrote_since(mark)
            if watched and makes_checkpoints and not was_loaded:
                _log_end_of_checkpoints(attempt)
                makes_checkpoints = False
            if makes_checkpoints:
                attempt.save(progress)
            else:
                if was_loaded and not has_unsaved_rows:
                    has_unsaved_rows = write.is_dirty()
                attempt.run.check()
    attempt.end_chunks(progress if has_unsaved_rows and _is_on_thread_of(attempt) else None)


def _is_on_thread_of(attempt: Attempt) -> bool:
    return threading.get_ident() == attempt.thread


def checkpoint(attempt: Attempt, value: Any) -> None:
    """Make the script's checkpoint. In a chunks() loop without a target, mark the chunk handled."""
    if attempt.phase is not Phase.IN_CHUNKS or not isinstance(attempt.write, NoWrite):
        attempt.checkpoint(value)
        return
    attempt.require_inside("checkpoint()")
    if value is not None:
        raise UsageError(
            "A checkpoint with a value inside a chunks() loop would commit part of a chunk. Call "
            "checkpoint() without one, at the end of the loop's body."
        )
    attempt.write.note_output()


def _log_end_of_checkpoints(attempt: Attempt) -> None:
    if isinstance(attempt.write, NoWrite):
        log.warning(
            "After a failure, %s would repeat its chunks: without a target, nothing shows that "
            "one was handled. Call checkpoint() at the end of the loop's body.",
            attempt,
        )
    else:
        log.info("%s makes no more checkpoints: a chunk passed unloaded.", attempt)


def _resume(
    attempt: Attempt,
    items: Iterable[T],
    remaining: Iterator[T],
    files: ExitStack,
    *,
    has_prelude: bool,
) -> tuple[Iterator[T], _Digest]:
    """Skip the items that an earlier attempt has committed. If they differ, start over.

    Returns the items that are left to load, and the digest of those before them.
    """
    earlier = attempt.progress
    if attempt.write.is_dirty():  # the prelude was committed with the first chunk
        attempt.commits.roll_back()
    can_be_read_again = isinstance(items, (list, tuple, range))
    spool = None if can_be_read_again else _Spool(files.enter_context(SpoolFile(_SPOOL_MEMORY)))
    digest = _Digest()
    for batch in batches(islice(remaining, earlier.chunk_items)):
        digest.add(batch)
        if spool:
            spool.add(batch)
    if digest.count == earlier.chunk_items and str(digest) == earlier.chunk_digest:
        attempt.pending.reset()  # counted by the earlier attempt
        return remaining, digest

    counts = attempt.pending.peek()
    attempt.pending.reset()
    attempt.commits.start_over(_CHANGED)
    has_lost_items = spool and not spool.is_complete
    if has_prelude or earlier.position is not None or has_lost_items:
        raise SourceError(
            f"Cleared {attempt}, because {_CHANGED}. What came before them cannot be done again "
            "from here. Run the job again, and it starts this increment over."
        )
    attempt.pending.reset(counts)
    all_items = chain(spool, remaining) if spool else iter(items)
    return all_items, _Digest()
