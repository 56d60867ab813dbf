"""Files: increments known by their path and content."""

from __future__ import annotations

import copy
import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import ReplayRefused, SourceError, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo import replays
from etlmanage.ledger.redo.replays import Due
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import storable
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Piece,
    RedoRequest,
    SourceKind,
    SourceRecord,
)
from etlmanage.model.times import Duration, parse_duration
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.files.facts import FileInfo, decode_path
from etlmanage.sources.files.known import known_sizes, restamp
from etlmanage.sources.files.patterns import MissingFolder
from etlmanage.sources.files.reading import FileReading, advice_for_empty_file
from etlmanage.sources.files.stores.base import hash_if_there
from etlmanage.sources.files.stores.choice import store_for
from etlmanage.sources.files.stores.local import Local
from etlmanage.sources.files.survey import Survey

log = logging.getLogger("etlmanage")

_ON_CHANGE = ("fail", "new", "replace")
_REPLACED = RedoRequest(cause=Cause.REPLACED, reason="The file was replaced.", allow_shrink=True)
_NO_CONTENT = hashlib.sha256().hexdigest()
"""The hash of an empty file. Its size would not do: not every store gives one."""


@frozen
class _NewFile:
    file: FileInfo
    key_version: int
    """Above 0 if earlier increments had other content under the same name."""


@dataclass(kw_only=True)
class _Pending:
    """What a survey leaves to do, once `on_change` has been applied."""

    survey: Survey
    new: dict[str, _NewFile] = field(default_factory=dict)
    """By location."""
    replaced: list[IncrementRecord] = field(default_factory=list)
    """The increments that are to be replayed with their file's new content."""
    is_pass: bool = False
    """Whether increments are being handed out, and not only counted or shown."""


class Files(Source):
    """The files that match a pattern. A `Survey` compares them with the ledger, once a pass."""

    kind = SourceKind.FILES

    def __init__(
        self, name: str, pattern: str | os.PathLike[str], *, settle: Duration, on_change: str
    ) -> None:
        super().__init__(name)
        if not isinstance(pattern, (str, os.PathLike)) or not os.fspath(pattern):
            raise UsageError(
                f'pattern is {pattern!r}. Give a path with wildcards, such as "in/*.csv".'
            )
        self._on_change = str(on_change).lower()
        if self._on_change not in _ON_CHANGE:
            raise UsageError(f"on_change is {on_change!r}. Use one of: {', '.join(_ON_CHANGE)}.")
        self._settle = parse_duration(settle, "settle").total_seconds()
        self._store = store_for(os.fspath(pattern))
        self._cached_pending: _Pending | None = None

    # Listing the files, and comparing them with the ledger.

    def forget_pending(self) -> None:
        self._cached_pending = None

    def begin_pass(self, run: Run) -> None:
        self._pending(run).is_pass = True
        self._save_survey(run)

    def _pending(self, run: Run) -> _Pending:
        if self._cached_pending is None:
            self._cached_pending = self._find_pending(run)
        return self._cached_pending

    def _find_pending(self, run: Run) -> _Pending:
        survey = Survey(run, self.record.id, self._store, self._list_files(run), self._settle)
        pending = _Pending(survey=survey)
        for file in survey.new:
            pending.new[file.location] = _NewFile(file=file, key_version=0)
        for file, records in survey.changed:
            self._apply_on_change(pending, file, records)
        by_name = sorted(pending.new.values(), key=lambda new: new.file.name)
        pending.new = {new.file.location: new for new in by_name}
        return pending

    def _list_files(self, run: Run) -> list[FileInfo]:
        try:
            listing = self._store.list_files()
        except MissingFolder as error:
            folder = self._store.locate(error.folder)
        else:
            self.change_if_different(run, missing_folder=None, nearest_folder=None)
            return listing
        if not isinstance(self._store, Local):
            raise SourceError(f"{folder} is not there. Correct the pattern, or create it.")
        # A local folder may be made later, so a missing one is only put on record, for `check`.
        missing = storable(os.path.normpath(folder))
        similar = self._store.nearest_folder(folder)
        nearest = storable(str(similar)) if similar else None
        log.warning("No file matches %s: %s is missing.", self._store.pattern, missing)
        self.change_if_different(run, missing_folder=missing, nearest_folder=nearest)
        return []

    def _apply_on_change(
        self, pending: _Pending, file: FileInfo, records: list[IncrementRecord]
    ) -> None:
        """Decide what becomes of a file that has other content than its increments had."""
        latest = max(records, key=lambda record: record.id)
        if self._on_change == "new" or self._was_placeholder(latest) or _left_no_rows(latest):
            # An empty version has nothing to load, and would make the one before it new again.
            if pending.survey.content_hash(file) != _NO_CONTENT:
                version = _next_key_version(file, records)
                pending.new[file.location] = _NewFile(file=file, key_version=version)
            return
        problem = f"{file.location} has other content than when increment {latest.id} loaded it"
        if self._on_change == "fail":
            raise SourceError(
                f'{problem}. Say what that means: on_change="new" loads the whole file as well, '
                'and on_change="replace" loads it in place of the old rows.'
            )
        if elsewhere := pending.survey.content_locations.get(latest.id):
            raise SourceError(
                f"{problem}, and the old content is now at {elsewhere}, which would be loaded "
                "again once its rows are replaced. Move that out of the pattern's way."
            )
        pending.replaced.append(latest)

    def _was_placeholder(self, record: IncrementRecord) -> bool:
        """Whether the file was empty when it was loaded, and there is nothing to replace."""
        if record.piece.content_hash != _NO_CONTENT:
            return False
        may_have_rows = record.is_open or record.count_output
        return not (self._on_change == "replace" and may_have_rows)

    def _save_survey(self, run: Run) -> None:
        """Store what the survey has learnt so far: new stamps and paths, and first sightings."""
        survey = self._pending(run).survey
        pieces = survey.to_restamp
        survey.to_restamp = {}
        for batch in batches(pieces.items()):
            run.ledger.write(restamp, dict(batch))
        survey.settling.save()

    # What is pending.

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        pending = self._pending(run)
        survey = pending.survey
        sizes_to_read: set[int] = set()
        if pending.new and not pending.is_pass:
            # A pass finds moved files as it reads each. To count, read only those that may be one.
            sizes_to_read = run.ledger.read(known_sizes, source_id=self.record.id)
        try:
            for new in pending.new.values():
                file = new.file
                content_hash = survey.content_hash(file) if file.size in sizes_to_read else None
                if not survey.has_moved(file, content_hash):
                    yield file.piece(new.key_version)
        finally:
            self._store.release()

    def as_of_run(self, run: Run) -> int | None:
        if self.record.missing_folder or self._pending(run).survey.settling.has_held_back:
            return None
        return super().as_of_run(run)

    def due(self, run: Run, waiting: list[IncrementRecord]) -> list[Due]:
        pending = self._pending(run)
        replaced = pending.replaced
        pending.replaced = []  # each is queued once
        return [
            Due(record=record, request=_REPLACED)
            for record in replaced
            if not _is_queued_for_any_content(record)
        ]

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        """Find the other source's increments by path first, so that only those files are read."""
        pending = self._pending(run)
        ids = []
        for batch in batches(pending.new.values()):
            files = {str(new.file.piece().path_hash): new.file for new in batch}
            for record in run.ledger.read(increments.by_hash, other.id, "path_hash", list(files)):
                file = files[str(record.piece.path_hash)]
                if pending.survey.content_hash(file) == record.piece.content_hash:
                    ids.append(record.id)
        return ids

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.key, "path": self._store.for_script(decode_path(piece.file_path))}

    # Claiming and reading an increment.

    def complete_piece(self, run: Run, piece: Piece) -> Piece | None:
        pending = self._pending(run)
        new = pending.new.get(decode_path(piece.file_path))
        if new is None:  # a `len` has listed the files again
            return None
        file = self._as_it_is_now(new.file)
        if file is None:
            return None
        content_hash = self._settled_hash(run, file)
        has_moved = pending.survey.has_moved(file, content_hash)
        self._save_survey(run)
        if content_hash is None or has_moved:
            return None
        return file.piece(new.key_version, content_hash)

    def _as_it_is_now(self, listed: FileInfo) -> FileInfo | None:
        """The file's present facts, with those that only a whole listing shows. None if gone."""
        file = self._store.file_at(listed.location)
        if file is None:
            return None
        stamp = file.stamp
        if file.size == listed.size and stamp.time == listed.stamp.time:
            stamp = replace(stamp, is_unique=listed.stamp.is_unique)
        return replace(file, name=listed.name, aliases=listed.aliases, stamp=stamp)

    def _settled_hash(self, run: Run, file: FileInfo, known_hash: str | None = None) -> str | None:
        """Read the file, and return its hash. None if it is gone, or still being written.

        The facts in `file` are from before this read, so that a later write shows.
        """
        settling = self._pending(run).survey.settling
        if settling.is_young(file):
            return None
        content_hash = hash_if_there(self._store, file.location)
        if content_hash is None:
            return None
        if content_hash == known_hash or settling.has_settled(file, lambda _: content_hash):
            return content_hash
        return None

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        assert self._cached_pending
        self._cached_pending.survey.settling.forget(connection, str(piece.path_hash))
        return True

    def current_piece(self, run: Run, record: IncrementRecord) -> Piece | None:
        file = self._store.file_at(self._pending(run).survey.location_of(record))
        if file is None:
            self._refuse(run, record, "the file is gone")
            return None
        content_hash = self._settled_hash(run, file, known_hash=record.piece.content_hash)
        self._save_survey(run)
        if content_hash is None:
            return None
        piece = replace(file, name=record.piece.key).piece(record.piece.key_version, content_hash)
        if piece.same_content(record.piece):
            return piece
        if not self._may_load_other_content(run, record):
            self._refuse(run, record, "the file has other content now")
            return None
        if content_hash == _NO_CONTENT and not _may_become_empty(record):
            advice = advice_for_empty_file(record, run.ledger.job.arguments)
            self._refuse(run, record, "the file is empty now", advice)
            return None
        return piece

    def _may_load_other_content(self, run: Run, record: IncrementRecord) -> bool:
        if run.ledger.read(self._has_successor, record):
            return False  # the present content is that later increment's
        return record.is_loading or self._on_change == "replace"

    def _has_successor(self, connection: Connection, record: IncrementRecord) -> bool:
        """Whether a later increment has the same name or location."""
        for column in ("key_hash", "path_hash"):
            hashes = [getattr(record.piece, column)]
            others = increments.by_hash(connection, self.record.id, column, hashes)
            if any(other.id > record.id for other in others):
                return True
        return False

    def _refuse(
        self,
        run: Run,
        record: IncrementRecord,
        why: str,
        advice: str = "Put the file back as it was, and queue the replay again.",
    ) -> None:
        """Refuse to load an open increment.

        A first load stops the run here. A replay is dropped, with `advice`, and fails the run at
        its end.
        """
        ledger = run.ledger
        problem = f"Increment {record.id} cannot load {record.item_key}: {why}"
        if record.is_loading or ledger.read(increments.may_be_cleaned_up, record):
            raise SourceError(
                f"{problem}. Put it back, or run: etlmanage skip {ledger.job.arguments} "
                f"--increment {record.id} --reason ..."
            )
        error = ReplayRefused(f"{problem}, so its replay was dropped and its rows stay. {advice}")
        ledger.write_if_alive(replays.cancel, [record], f"instance {ledger.id}", str(error))
        run.note_failure(record.label, error)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return FileReading(record, self._store, run.ledger.job.arguments)

    def for_worker(self) -> Files:
        without_survey = copy.copy(self)
        without_survey.forget_pending()
        return without_survey


def _left_no_rows(record: IncrementRecord) -> bool:
    """Whether the file was given up with none of its rows in the target, so a mended one is new."""
    is_skipped = record.status is IncrementStatus.SKIPPED
    return is_skipped and (record.retracted or not record.progress.is_checkpoint)


def _next_key_version(file: FileInfo, records: list[IncrementRecord]) -> int:
    key_hash = file.piece().key_hash
    used = [record.piece.key_version for record in records if record.piece.key_hash == key_hash]
    return max(used) + 1 if used else 0


def _is_queued_for_any_content(record: IncrementRecord) -> bool:
    """Whether it already waits for a replay that accepts fewer rows than it had."""
    is_queued = record.is_open and record.action is Action.REPLAY
    return is_queued and (record.allow_shrink or record.keep_rows)


def _may_become_empty(record: IncrementRecord) -> bool:
    """Whether the increment may load an empty file in place of what it had.

    A failed upload leaves an empty file, so only a person may have it take rows away.
    """
    person_allows_shrink = record.allow_shrink and record.cause is not Cause.REPLACED
    return record.is_loading or record.keep_rows or person_allows_shrink
