"""Files: increments known by their path and content."""

from __future__ import annotations

import copy
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.errors import ReplayRefused, SourceError, UsageError
from etlmanage.increment import replays
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Move, Piece, SourceKind
from etlmanage.sources.base import Due, Source
from etlmanage.sources.file_facts import Listed, Stamp, restored
from etlmanage.sources.file_patterns import MissingFolder
from etlmanage.sources.file_survey import Survey
from etlmanage.sources.file_urls import file_system
from etlmanage.sources.filesystems import FileSystem, Local, OpenFile, hash_if_there
from etlmanage.sources.items import key_of
from etlmanage.store import files, ledger, moves
from etlmanage.store.rows import batches
from etlmanage.target import tables
from etlmanage.windows import Duration, parse_duration

log = logging.getLogger("etlmanage")

_ON_CHANGE = ("fail", "new", "replace")
_REPLACED = "The file was replaced."
_NO_CONTENT = hashlib.sha256().hexdigest()
"""The hash of an empty file. Its size would not do: not every store gives one."""


class File(Increment):
    """The increment of one file. It cannot finish if the file changes while it is read."""

    def __init__(self, run: Run, claim: Claim, system: FileSystem) -> None:
        piece = claim.record.piece
        self._system = system
        self._location = restored(piece.file_path)
        self._stamp = Stamp.parse(piece.file_stamp)
        self._followed: OpenFile | None = OpenFile()
        """Shows the file after the script has archived it. None once the attempt is over."""
        self._was_opened = False
        if claim.record.action is not Action.RETRACT:
            with suppress(FileNotFoundError), system.reading(self._location):
                self._followed = system.follow(self._location)
        super().__init__(run, claim)

    @property
    def path(self) -> Path | str:
        """An absolute Path, or for fsspec a URL."""
        return self._system.for_script(self._location)

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        """Open the file for reading. Text is UTF-8 by default, with or without a BOM."""
        if set(mode) - set("rbt"):
            raise UsageError(f"A source file is opened for reading, not with mode {mode!r}.")
        if "b" not in mode:
            options.setdefault("encoding", "utf-8-sig")
        opened = self._system.open(self._location, mode, **options)
        try:
            self._was_opened = False
            self._require_unchanged(final=False)
        except BaseException:
            opened.close()
            raise
        self._was_opened = True
        return opened

    def _verify(self, *, final: bool) -> None:
        self._require_unchanged(final=final)
        before = self._deleted.rows if final and self._deleted else {}
        if self.is_replay and any(before.values()) and self._record.reason == _REPLACED:
            with self._commits.load().own() as connection:
                is_empty = not any(tables.has_rows(connection, one, self.id) for one in before)
            if is_empty:
                raise ReplayRefused(
                    f"The replay of {self} was rolled back: its file was replaced by one that "
                    f"gives no rows, where it had {sum(before.values()):,}. "
                    + _way_to_empty(self._record, self._run)
                )

    def _require_unchanged(self, *, final: bool) -> None:
        if self._followed is None:
            return
        found = self._system.look(self._location)
        # If the script has opened this very file, another may take its name once it is archived.
        if found is None or (self._was_opened and not found.stamp.has_inode_of(self._stamp)):
            with self._system.reading(self._location):
                moved = (found is None or self._followed.is_kept()) and self._followed.look()
                if moved:
                    self._compare(moved, self._followed.content_hash, final, is_moved=True)
                    return
        if found is None:
            raise self._gone()
        self._compare(found, partial(hash_if_there, self._system, self._location), final)

    def _compare(
        self,
        found: Listed,
        content_hash: Callable[[], str | None],
        final: bool,
        *,
        is_moved: bool = False,
    ) -> None:
        piece, stamp = self._record.piece, found.stamp
        if stamp.has_version_of(self._stamp):
            return
        looks_alike = (found.size, stamp.time) == (piece.file_size, self._stamp.time)
        if not final and stamp.version is None and looks_alike:
            return  # else a file without an ETag would be fetched again for each checkpoint
        if (content := content_hash()) is None:
            raise self._gone()
        if content != piece.content_hash:
            move = "Put it back for a later run" if is_moved else "It is left for a later run"
            raise SourceError(
                f"{self.path} changed while it was read{', and was moved' * is_moved}. {move}. "
                "Have its writer rename it into place when it is complete, or raise settle=."
            )
        self._stamp = stamp

    def _gone(self) -> SourceError:
        return SourceError(
            f"{self.path} was moved or removed while it was read, and cannot be followed there, so "
            "nothing shows whether a writer had added to it. Put it back for a later run, and "
            "have the script archive a file after its block, not inside it."
        )

    def _release(self) -> None:
        followed, self._followed = self._followed, None
        if followed:
            followed.close()


def _way_to_empty(record: IncrementRecord, run: Run) -> str:
    return (
        "Deliver the file again. If it is right that nothing is left, run: etlmanage replay "
        f"{run.instance.job.arguments} --increment {record.id} --allow-shrink"
    )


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


class Files(Source[File]):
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
        self._run: Run | None = None

    def open(self, run: Run) -> None:
        super().open(run)
        self._run = run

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
            sizes = run.instance.read(partial(files.known_sizes, source_id=self.record.id))
        try:
            for file, version in work.new.values():
                content = survey.content_hash(file) if file.size in sizes else None
                if not survey.has_moved(file, content):
                    yield file.piece(version)
        finally:
            self._system.rest()

    def complete(self, piece: Piece) -> Piece | None:
        assert self._run
        run, work = self._run, self._surveyed(self._run)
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

    def reserve(self, connection: Connection, piece: Piece) -> bool:
        assert self._work
        self._work.survey.settling.forget(connection, str(piece.path_hash))
        return True

    def due(self, run: Run) -> list[Due]:
        work = self._surveyed(run)
        replaced, work.replaced = work.replaced, []  # each is queued once
        return [
            Due(record=one, reason=_REPLACED, allow_shrink=True)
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
        piece = replace(file, name=key_of(record.piece)).piece(record.piece.key_version, content)
        if piece.same_content(record.piece):
            return piece
        if not self._may_differ(run, record):
            self._refuse(run, record, "the file has other content now")
        elif content == _NO_CONTENT and not _may_become_empty(record):
            self._refuse(run, record, "the file is empty now", _way_to_empty(record, run))
        else:
            return piece
        return None

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": key_of(piece), "path": self._system.for_script(restored(piece.file_path))}

    def increment(self, run: Run, claim: Claim) -> File:
        return File(run, claim, self._system)

    def for_worker(self) -> Files:
        light = copy.copy(self)
        light._work = light._run = None
        return light

    def _settled_content(self, run: Run, file: Listed, known: str | None = None) -> str | None:
        """Its hash; None if it is still written. The stamp is older than that, never newer."""
        settling = self._surveyed(run).survey.settling
        content = None if settling.is_young(file) else hash_if_there(self._system, file.location)
        if content and (content == known or settling.has_settled(file, lambda _: content)):
            return content
        return None

    def _save(self, run: Run) -> None:
        survey = self._surveyed(run).survey
        touched, survey.touched = survey.touched, {}

        def restamp(ids: list[int], connection: Connection) -> None:
            for id in ids:
                moves.restamp(connection, id, touched[id])

        for batch in batches(touched):
            run.instance.write(partial(restamp, batch))
        survey.settling.save()

    def _may_differ(self, run: Run, record: IncrementRecord) -> bool:
        def has_successor(connection: Connection) -> bool:
            return any(
                later.id > record.id
                for column in ("key_hash", "path_hash")
                for later in ledger.by_hash(
                    connection, self.record.id, column, [getattr(record.piece, column)]
                )
            )

        if run.instance.read(has_successor):  # the present content is that later increment's
            return False
        return record.is_loading or self._on_change == "replace"

    def _refuse(self, run: Run, record: IncrementRecord, why: str, move: str | None = None) -> None:
        """A replay is dropped and fails the run at its end. A first load stops it here."""
        me = run.instance
        facts = f"Increment {record.id} cannot load {record.item_key}: {why}"
        if record.is_loading or me.read(lambda db: ledger.may_be_cleaned_up(db, record)):
            raise SourceError(
                f"{facts}. Put it back, or run: etlmanage skip {me.job.arguments} --increment "
                f"{record.id} --reason ..."
            )
        move = move or "Put the file back as it was, and queue the replay again."
        error = ReplayRefused(f"{facts}, so its replay was dropped and its rows stay. {move}")

        def drop(connection: Connection) -> None:
            me.hold(connection)
            if moves.put_back(connection, Move.CANCEL, record):
                replays.note(connection, [record], "cancel", f"instance {me.id}", str(error))

        me.write(drop)
        run.failed(record.label, error)

    def _surveyed(self, run: Run) -> _Work:
        if self._work is None:
            survey = Survey(run, self.record.id, self._system, self._list(run), self._settle)
            work = _Work(survey)
            work.new = {file.location: (file, 0) for file in survey.new}
            for file, records in survey.changed:
                self._sort_changed(work, file, records)
            work.new = dict(sorted(work.new.items(), key=lambda item: item[1][0].name))
            self._work = work
        return self._work

    def _sort_changed(self, work: _Work, file: Listed, records: list[IncrementRecord]) -> None:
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
            listing, missing = [], values.storable(os.path.normpath(folder))
            if near := system.nearest_folder(folder):
                nearest = values.storable(str(near))
            log.warning("No file matches %s: %s is missing.", system.pattern, missing)
        if (missing, nearest) != (self.record.missing_folder, self.record.nearest_folder):
            self.change(run, missing_folder=missing, nearest_folder=nearest)
        return listing


def _may_become_empty(record: IncrementRecord) -> bool:
    """A failed upload leaves an empty file, so only a person may have it take rows away."""
    asked = record.keep_rows or (record.allow_shrink and record.reason != _REPLACED)
    return record.is_loading or asked
