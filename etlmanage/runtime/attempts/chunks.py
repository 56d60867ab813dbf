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
from etlmanage.model.limits import positive
from etlmanage.model.records import Progress
from etlmanage.runtime.attempts.attempt import Attempt, Phase
from etlmanage.system.temporary import SpoolFile
from etlmanage.targets.none import NoWrite
from etlmanage.values.rows.row import Row

T = TypeVar("T")
log = logging.getLogger("etlmanage")

_CHANGED = "the items passed to chunks() are not those of the earlier attempt"


def _content(item: Any) -> Any:
    """What JSON lacks, in a form that is the same in every process."""
    if isinstance(item, Mapping):
        return [[key, value] for key, value in item.items()]
    if isinstance(item, Set):
        return sorted(map(_spell, item))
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


_encoder = json.JSONEncoder(default=_content)


def _spell(item: Any) -> str:
    if isinstance(item, Row):  # which may have a column called `items`
        item = {**item}
    try:
        return _encoder.encode(item)
    except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
        return repr(item)


class _Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.items = 0

    def add(self, items: list[Any]) -> None:
        """Item by item, so that the size of a chunk may change between attempts."""
        spelled = "".join([f"{_spell(item)}\n" for item in items])
        self._hash.update(spelled.encode(errors="surrogatepass"))
        self.items += len(items)

    def __str__(self) -> str:
        return self._hash.hexdigest()


class _Spool:
    """Keeps what is skipped of an iterator that cannot be read twice, in case it must be."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._batches = 0
        self.complete = True

    def add(self, batch: list[Any]) -> None:
        if not self.complete:
            return
        try:
            pickled = pickle.dumps(batch)
        except Exception:
            self.complete = False
            return
        self._file.write(pickled)
        self._batches += 1

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        for _ in range(self._batches):
            yield from pickle.load(self._file)


def chunks(attempt: Attempt, items: Iterable[T], size: int, *, watched: bool) -> Iterator[list[T]]:
    """Unless `watched`, the caller is known to load each chunk before it asks for the next.

    A script may read ahead instead, as `executor.map` does. So from the first chunk that passes
    with no sign of having been loaded, none is a checkpoint, and the rest commits at the end.
    The sign is a write to the target or, without a target, the script's `checkpoint()`.
    """
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise UsageError(f"chunks() takes a list or other iterable, not {items!r}.")
    size = positive(size, "size")
    attempt.begin_chunks()
    return _chunks(attempt, items, size, watched and not attempt.is_deferred)


def _chunks(attempt: Attempt, items: Iterable[T], size: int, watched: bool) -> Iterator[list[T]]:
    def is_its_thread() -> bool:
        return threading.get_ident() == attempt.thread

    with ExitStack() as files:
        write, digest, rest = attempt.write, _Digest(), iter(items)
        prelude = attempt.progress.chunk_prelude or (not attempt.is_deferred and write.is_dirty())
        if attempt.progress.chunk_items:
            rest, digest = _resume(attempt, items, rest, prelude, files)
        done, keeps_pace, has_unsaved_rows = digest.items, True, False
        for chunk in batches(rest, size):
            done += len(chunk)
            if not attempt.is_deferred:
                digest.add(chunk)  # before the script can change the items
            progress = Progress(
                position=attempt.progress.position,
                chunk_items=done,
                chunk_digest=str(digest),
                chunk_prelude=prelude,
            )
            can_look = watched and is_its_thread()
            mark = write.mark() if can_look else None
            yield chunk
            has_loaded = can_look and is_its_thread() and write.wrote_since(mark)
            if watched and keeps_pace and not has_loaded:
                _log_end_of_checkpoints(attempt)
                keeps_pace = False
            if keeps_pace:
                attempt.save(progress)
            else:
                has_unsaved_rows = has_unsaved_rows or bool(has_loaded and write.is_dirty())
                attempt.run.check()
    attempt.end_chunks(progress if has_unsaved_rows and is_its_thread() else None)


def checkpoint(attempt: Attempt, value: Any) -> None:
    """The script's own. In a chunks() loop without a target, it says that the chunk is handled."""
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
    attempt: Attempt, items: Iterable[T], rest: Iterator[T], prelude: bool, files: ExitStack
) -> tuple[Iterator[T], _Digest]:
    before, digest = attempt.progress, _Digest()
    if attempt.write.is_dirty():  # what stands ahead of the loop was committed with the first chunk
        attempt.roll_back()
    rereadable = isinstance(items, (list, tuple, range))
    spool = None if rereadable else _Spool(files.enter_context(SpoolFile(2**21)))
    for batch in batches(islice(rest, before.chunk_items)):
        digest.add(batch)
        if spool:
            spool.add(batch)
    if (digest.items, str(digest)) == (before.chunk_items, before.chunk_digest):
        attempt.pending.reset()  # counted by the earlier attempt
        return rest, digest
    counted = attempt.pending.peek()
    attempt.pending.reset()
    attempt.start_over(_CHANGED)
    if prelude or before.position is not None or (spool and not spool.complete):
        raise SourceError(
            f"Cleared {attempt}, because {_CHANGED}. What came before them cannot be done again "
            "from here. Run the job again, and it starts this increment over."
        )
    attempt.pending.reset(counted)
    return chain(spool, rest) if spool else iter(items), _Digest()
