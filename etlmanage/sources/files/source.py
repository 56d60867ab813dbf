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
from etlmanage.model.limits import storable
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Order,
    Piece,
    SourceKind,
    SourceRecord,
)
from etlmanage.model.times import Duration, parse_duration
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.files.facts import Listed, restored
from etlmanage.sources.files.known import known_sizes, restamp
from etlmanage.sources.files.patterns import MissingFolder
from etlmanage.sources.files.reading import FileReading, way_to_empty
from etlmanage.sources.files.stores.base import Local, hash_if_there
from etlmanage.sources.files.stores.choice import file_system
from etlmanage.sources.files.survey import Survey

log = logging.getLogger("etlmanage")

_ON_CHANGE = ("fail", "new", "replace")
_REPLACED = Order(cause=Cause.REPLACED, reason="The file was replaced.", allow_shrink=True)
_NO_CONTENT = hashlib.sha256().hexdigest()
"""The hash of an empty file. Its size would not do: not every store gives one."""


def _left_nothing(record: IncrementRecord) -> bool:
    """Whether the file was given up with none of its rows in the target, so a mended one is new."""
    skipped = record.status is IncrementStatus.SKIPPED
    return skipped and (record.retracted or not record.progress.is_checkpoint)


@dataclass
class _Work:
    """What a survey means under `on_change`."""

    survey: Survey
    new: dict[str, tuple[Listed, int]] = field(default_factory=dict)
    """By location, with the version of its key."""
    replaced: list[IncrementRecord] = field(default_factory=list)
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
        self._system = file_system(os.fspath(pattern))
        self._work: _Work | None = None

    def begin_look(self) -> None:
        self._work = None

    def begin_pass(self, run: Run) -> None:
        self._surveyed(run).is_pass = True
        self._save(run)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        work = self._surveyed(run)
        survey, sizes = work.survey, set()
        if work.new and not work.is_pass:
            # A pass finds moved files as it reads each. To count, read only those that may be one.
            sizes = run.ledger.read(known_sizes, source_id=self.record.id)
        try:
            for file, version in work.new.values():
                content = survey.content_hash(file) if file.size in sizes else None
                if not survey.has_moved(file, content):
                    yield file.piece(version)
        finally:
            self._system.rest()

    def complete(self, run: Run, piece: Piece) -> Piece | None:
        work = self._surveyed(run)
        if restored(piece.file_path) not in work.new:  # a `len` has listed the files again
            return None
        listed, version = work.new[restored(piece.file_path)]
        file = self._system.look(listed.location)
        if file is None:
            return None
        if (file.size, file.stamp.time) == (listed.size, listed.stamp.time):
            file = replace(file, stamp=replace(file.stamp, is_unique=listed.stamp.is_unique))
        file = replace(file, name=listed.name, aliases=listed.aliases)
        content = self._settled_content(run, file)
        has_moved = work.survey.has_moved(file, content)
        self._save(run)
        return file.piece(version, content) if content and not has_moved else None

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        """By path first, so that only those files are read."""
        work, found = self._surveyed(run), []
        for some in batches(work.new.values()):
            new = {str(file.piece().path_hash): file for file, _ in some}
            for one in run.ledger.read(increments.by_hash, other.id, "path_hash", list(new)):
                file = new[str(one.piece.path_hash)]
                if work.survey.content_hash(file) == one.piece.content_hash:
                    found.append(one.id)
        return found

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        assert self._work
        self._work.survey.settling.forget(connection, str(piece.path_hash))
        return True

    def due(self, run: Run, waiting: list[IncrementRecord]) -> list[Due]:
        work = self._surveyed(run)
        replaced, work.replaced = work.replaced, []  # each is queued once
        return [
            Due(one, _REPLACED)
            for one in replaced
            if not (one.is_open and one.action is Action.REPLAY)
            or not (one.allow_shrink or one.keep_rows)
        ]

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        file = self._system.look(self._surveyed(run).survey.place_of(record))
        if file is None:
            self._refuse(run, record, "the file is gone")
            return None
        content = self._settled_content(run, file, record.piece.content_hash)
        self._save(run)
        if content is None:
            return None
        piece = replace(file, name=record.piece.key).piece(record.piece.key_version, content)
        if piece.same_content(record.piece):
            return piece
        if not self._may_differ(run, record):
            self._refuse(run, record, "the file has other content now")
        elif content == _NO_CONTENT and not _may_become_empty(record):
            self._refuse(
                run, record, "the file is empty now", way_to_empty(record, run.ledger.job.arguments)
            )
        else:
            return piece
        return None

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.key, "path": self._system.for_script(restored(piece.file_path))}

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return FileReading(record, self._system, run.ledger.job.arguments)

    def for_worker(self) -> Files:
        light = copy.copy(self)
        light.begin_look()
        return light

    def _settled_content(self, run: Run, file: Listed, known: str | None = None) -> str | None:
        """Its hash; None if it is still written. `file` is from before, so a later write shows."""
        settling = self._surveyed(run).survey.settling
        content = None if settling.is_young(file) else hash_if_there(self._system, file.location)
        if content and (content == known or settling.has_settled(file, lambda _: content)):
            return content
        return None

    def _save(self, run: Run) -> None:
        survey = self._surveyed(run).survey
        touched, survey.touched = survey.touched, {}
        for batch in batches(touched.items()):
            run.ledger.write(restamp, dict(batch))
        survey.settling.save()

    def _may_differ(self, run: Run, record: IncrementRecord) -> bool:
        def has_successor(connection: Connection) -> bool:
            return any(
                later.id > record.id
                for column in ("key_hash", "path_hash")
                for later in increments.by_hash(
                    connection, self.record.id, column, [getattr(record.piece, column)]
                )
            )

        if run.ledger.read(has_successor):  # the present content is that later increment's
            return False
        return record.is_loading or self._on_change == "replace"

    def _refuse(self, run: Run, record: IncrementRecord, why: str, move: str | None = None) -> None:
        """A replay is dropped and fails the run at its end. A first load stops it here."""
        me = run.ledger
        facts = f"Increment {record.id} cannot load {record.item_key}: {why}"
        if record.is_loading or me.read(increments.may_be_cleaned_up, record):
            raise SourceError(
                f"{facts}. Put it back, or run: etlmanage skip {me.job.arguments} --increment "
                f"{record.id} --reason ..."
            )
        move = move or "Put the file back as it was, and queue the replay again."
        error = ReplayRefused(f"{facts}, so its replay was dropped and its rows stay. {move}")
        me.write_if_alive(replays.cancel, [record], f"instance {me.id}", str(error))
        run.failed(record.label, error)

    def _surveyed(self, run: Run) -> _Work:
        if self._work is None:
            survey = Survey(run, self.record.id, self._system, self._list(run), self._settle)
            work = _Work(survey)
            work.new = {file.location: (file, 0) for file in survey.new}
            for file, records in survey.changed:
                self._apply_on_change(work, file, records)
            work.new = dict(sorted(work.new.items(), key=lambda item: item[1][0].name))
            self._work = work
        return self._work

    def _apply_on_change(self, work: _Work, file: Listed, records: list[IncrementRecord]) -> None:
        record = max(records, key=lambda one: one.id)
        changed = f"{file.location} has other content than when increment {record.id} loaded it"
        is_placeholder = record.piece.content_hash == _NO_CONTENT and not (
            self._on_change == "replace" and (record.is_open or record.count_output)
        )
        if self._on_change == "new" or is_placeholder or _left_nothing(record):
            # An empty version has nothing to load, and would make the one before it new again.
            if work.survey.content_hash(file) != _NO_CONTENT:
                key_hash = file.piece().key_hash
                taken = (one.piece.key_version for one in records if one.piece.key_hash == key_hash)
                work.new[file.location] = file, max(taken, default=-1) + 1
        elif self._on_change == "fail":
            raise SourceError(
                f'{changed}. Say what that means: on_change="new" loads the whole file as well, '
                'and on_change="replace" loads it in place of the old rows.'
            )
        elif home := work.survey.homes.get(record.id):
            raise SourceError(
                f"{changed}, and the old content is now at {home}, which would be loaded again "
                "once its rows are replaced. Move that out of the pattern's way."
            )
        else:
            work.replaced.append(record)

    def _list(self, run: Run) -> list[Listed]:
        """A local folder may be made later, so a missing one is only put on record, for `check`."""
        system, missing, nearest = self._system, None, None
        try:
            listing = system.list()
        except MissingFolder as error:
            folder = system.locate(error.folder)
            if not isinstance(system, Local):
                raise SourceError(
                    f"{folder} is not there. Correct the pattern, or create it."
                ) from None
            listing, missing = [], storable(os.path.normpath(folder))
            if near := system.nearest_folder(folder):
                nearest = storable(str(near))
            log.warning("No file matches %s: %s is missing.", system.pattern, missing)
        if (missing, nearest) != (self.record.missing_folder, self.record.nearest_folder):
            self.change(run, missing_folder=missing, nearest_folder=nearest)
        return listing


def _may_become_empty(record: IncrementRecord) -> bool:
    """A failed upload leaves an empty file, so only a person may have it take rows away."""
    asked = record.keep_rows or (record.allow_shrink and record.cause is not Cause.REPLACED)
    return record.is_loading or asked
