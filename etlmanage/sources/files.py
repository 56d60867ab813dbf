"""Files: increments known by their path and content."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.errors import ReplayRefused, SourceError, UsageError
from etlmanage.increment import replays
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.instance.ending import describe
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Move, Piece, SourceKind
from etlmanage.sources.base import Due, Source
from etlmanage.sources.filesystems import FileSystem, Listed, content_hash, file_system
from etlmanage.sources.items import key_of, keyed
from etlmanage.store import files, ledger, moves
from etlmanage.store.rows import batches
from etlmanage.windows import Duration, longest

_ON_CHANGE = ("fail", "new", "replace")


class File(Increment):
    """The increment of one file. It cannot finish if the file changes while it is read."""

    def __init__(self, run: Run, claim: Claim, system: FileSystem) -> None:
        super().__init__(run, claim)
        self._system = system
        self._location = _location(claim.record.piece)
        self._stamp = claim.record.piece.file_stamp

    @property
    def path(self) -> Path | str:
        """An absolute Path, or for fsspec a URL."""
        return self._system.path(self._location)

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        """Open the file for reading. Text is UTF-8 by default, with or without a BOM."""
        if set(mode) - set("rbt"):
            raise UsageError(f"A source file is opened for reading, not with mode {mode!r}.")
        if "b" not in mode:
            options.setdefault("encoding", "utf-8-sig")
        return self._system.open(self._location, mode, **options)

    def _verify(self, *, final: bool) -> None:
        found = self._system.look("", self._location)
        if found is None or (found.stamp and found.stamp == self._stamp):
            return  # gone: the script has archived it
        if not final and found.stamp is None and found.size == self._record.piece.file_size:
            return  # else a file without an ETag would be fetched again for each checkpoint
        if content_hash(self._system, self._location) != self._record.piece.content_hash:
            raise SourceError(
                f"{self.path} changed while it was read, so it is left for a later run. Have its "
                "writer rename it into place when it is complete, or raise settle=."
            )
        self._stamp = found.stamp


def _location(piece: Piece) -> str:
    return unquote(piece.file_path or "", errors="surrogateescape")


def _stored(location: str) -> str:
    """Bytes of a name that are not UTF-8, and the percent sign itself, as %XX."""
    return re.sub("[%\udc80-\udcff]", lambda found: f"%{ord(found[0]) & 0xFF:02X}", location)


def _left_nothing(record: IncrementRecord) -> bool:
    """Whether the file was given up with none of its rows in the target, so a mended one is new."""
    skipped = record.status is IncrementStatus.SKIPPED
    return skipped and (record.retracted or not record.progress.is_checkpoint)


@dataclass
class _Survey:
    """The listed files against the ledger."""

    listed: dict[int, Listed] = field(default_factory=dict)
    """By id, the files of known increments that may have moved or changed."""
    new: list[tuple[Listed, int]] = field(default_factory=list)
    replaced: list[IncrementRecord] = field(default_factory=list)
    touched: dict[int, Piece] = field(default_factory=dict)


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
        self._settle = longest(settle, "settle").total_seconds()
        self._system = file_system(os.fspath(pattern))
        self._survey: _Survey | None = None

    def begin_pass(self, run: Run) -> None:
        touched = self._surveyed(run).touched

        def restamp(ids: list[int], connection: Connection) -> None:
            for id in ids:
                moves.restamp(connection, id, touched[id])

        for batch in batches(touched):
            run.instance.write(partial(restamp, batch))

    def begin_look(self) -> None:
        self._survey = None

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        return (self._piece(file, version) for file, version in self._surveyed(run).new)

    def complete(self, piece: Piece) -> Piece | None:
        """Hashing waits until here, so that `len` reads no new file."""
        file = self._system.look(key_of(piece), _location(piece))
        return self._hashed(file, piece.key_version) if file else None

    def due(self, run: Run) -> list[Due]:
        survey = self._surveyed(run)
        replaced, survey.replaced = survey.replaced, []  # each is queued once
        return [
            Due(record=one, reason="The file was replaced.", allow_shrink=True)
            for one in replaced
            if not (one.is_open and one.action is Action.REPLAY)
            or not (one.allow_shrink or one.keep_rows)
        ]

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        name, version = key_of(record.piece), record.piece.key_version
        listed = self._surveyed(run).listed.get(record.id)
        file = self._system.look(name, listed.location if listed else _location(record.piece))
        if file is None:
            self._refuse(run, record, "the file is gone")
        elif piece := self._hashed(replace(file, name=name), version):
            if piece.same_content(record.piece) or self._may_differ(run, record):
                return piece
            self._refuse(run, record, "the file has other content now")
        return None

    def _may_differ(self, run: Run, record: IncrementRecord) -> bool:
        key_hash = str(record.piece.key_hash)
        last = run.instance.read(lambda db: ledger.newest_version(db, self.record.id, key_hash))
        if last and last.id != record.id:  # the present content is that later increment's
            return False
        return record.is_loading or self._on_change == "replace"

    def _refuse(self, run: Run, record: IncrementRecord, why: str) -> None:
        """A replay is dropped and fails the run at its end. A first load stops it here."""
        me = run.instance
        facts = f"Increment {record.id} cannot load {record.item_key}: {why}"
        if record.is_loading or me.read(lambda db: ledger.may_be_cleaned_up(db, record)):
            raise SourceError(
                f"{facts}. Put it back, or run: etlmanage skip {me.job.arguments} --increment "
                f"{record.id} --reason ..."
            )
        error = ReplayRefused(
            f"{facts}, so its replay was dropped and its rows stay. Put the file back as it was, "
            "and queue the replay again."
        )

        def drop(connection: Connection) -> None:
            me.hold(connection)
            if moves.put_back(connection, Move.CANCEL, record):
                replays.note(connection, [record], "cancel", f"instance {me.id}", str(error))

        me.write(drop)
        run.failed(record.label, error)

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": key_of(piece), "path": self._system.path(_location(piece))}

    def increment(self, run: Run, claim: Claim) -> File:
        return File(run, claim, self._system)

    def for_worker(self) -> Files:
        light = copy.copy(self)
        light._survey = None
        return light

    def _surveyed(self, run: Run) -> _Survey:
        if self._survey is None:
            survey = _Survey()
            for batch in batches(self._system.list()):
                changed = run.instance.read(partial(self._changed, batch))
                known = run.instance.read(partial(self._look_up, changed)) if changed else []
                for file, record in zip(changed, known, strict=True):
                    self._sort(survey, file, record)
            self._survey = survey
        return self._survey

    def _changed(self, listed: list[Listed], connection: Connection) -> list[Listed]:
        """Without those that are as the ledger last saw them, which in most runs is nearly all."""
        by_key = {values.digest(file.name): file for file in listed}
        seen = files.last_seen(connection, self.record.id, by_key)
        return [
            file
            for key, file in by_key.items()
            if not file.stamp or seen.get(key) != (_stored(file.location), file.stamp)
        ]

    def _look_up(self, batch: list[Listed], connection: Connection) -> list[IncrementRecord | None]:
        """The latest increment of each file. Either spelling of its path will do, so that neither
        another working directory nor another way to the same folder makes it new."""
        found: list[IncrementRecord | None] = [None] * len(batch)
        for column, spelling in (("key_hash", "name"), ("path_hash", "location")):
            hashes = {
                at: values.digest(getattr(f, spelling))
                for at, f in enumerate(batch)
                if not found[at]
            }
            if hashes:
                records = ledger.by_hash(connection, self.record.id, column, list(hashes.values()))
                latest = {getattr(record.piece, column): record for record in records}
                for at, hash in hashes.items():
                    found[at] = latest.get(hash)
        return found

    def _sort(self, survey: _Survey, file: Listed, record: IncrementRecord | None) -> None:
        if record is None:
            if self._has_settled(file):
                survey.new.append((file, 0))
            return
        survey.listed[record.id] = file
        if record.is_loading or (file.stamp and file.stamp == record.piece.file_stamp):
            return
        piece = self._hashed(file, record.piece.key_version)
        if piece is None or record.status is IncrementStatus.RUNNING:
            return
        if piece.same_content(record.piece):
            if piece.file_stamp:
                survey.touched[record.id] = piece
        elif self._on_change == "new" or _left_nothing(record):
            survey.new.append(
                (replace(file, name=key_of(record.piece)), record.piece.key_version + 1)
            )
        elif self._on_change == "replace":
            survey.replaced.append(record)
        else:
            raise SourceError(
                f"{file.name} has other content than when increment {record.id} loaded it. Say "
                'what that means: on_change="new" loads the whole file as well, and '
                'on_change="replace" loads it in place of the old rows.'
            )

    def _has_settled(self, file: Listed) -> bool:
        return not self._settle or file.age is None or file.age >= self._settle

    def _piece(self, file: Listed, version: int) -> Piece:
        name = values.within(file.name, "A file's path", values.MAX_KEY)
        return Piece(
            **keyed(name, name),
            key_version=version,
            file_path=_stored(file.location),
            path_hash=values.digest(file.location),
            file_size=file.size,
            file_stamp=file.stamp,
        )

    def _hashed(self, file: Listed, version: int) -> Piece | None:
        """None if it is still being written. The stamp is older than the hash, never newer."""
        try:
            if self._has_settled(file):
                return replace(
                    self._piece(file, version),
                    content_hash=content_hash(self._system, file.location),
                )
        except FileNotFoundError:
            pass
        except OSError as error:
            raise SourceError(
                f"{file.name} cannot be read: {describe(error)}. Let this user read it, or move it "
                "out of the pattern's way."
            ) from error
        return None
