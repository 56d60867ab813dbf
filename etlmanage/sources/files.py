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
from etlmanage.errors import SourceError, UsageError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Piece, SourceKind
from etlmanage.sources.base import Due, Source
from etlmanage.sources.filesystems import FileSystem, Listed, content_hash, file_system
from etlmanage.sources.items import key_of, keyed
from etlmanage.store import ledger, moves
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

    def _verify(self) -> None:
        found = self._system.look("", self._location)
        if found is None or (found.stamp and found.stamp == self._stamp):
            return  # gone: the script has archived it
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


@dataclass
class _Survey:
    """The listed files against the ledger."""

    listed: dict[int, Listed] = field(default_factory=dict)
    """Where the files of known increments are now, by id."""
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
            Due(record=one, reason="The file was replaced.", allow_shrink=True) for one in replaced
        ]

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        listed = self._surveyed(run).listed.get(record.id)
        file = self._system.look(
            key_of(record.piece), listed.location if listed else _location(record.piece)
        )
        command = (
            f"etlmanage skip {run.instance.job.arguments} --increment {record.id} --reason ..."
        )
        if file is None:
            raise SourceError(
                f"{record.item_key} is due to be loaded as increment {record.id}, and the file is "
                f"gone. Put it back, or run: {command}"
            )
        piece = self._hashed(file, record.piece.key_version)
        if piece is None:
            return None
        if (
            record.action is Action.REPLAY
            and not piece.same_content(record.piece)
            and self._on_change != "replace"
        ):
            raise SourceError(
                f"{record.item_key} no longer has the content that increment {record.id} loaded, "
                "so "
                f'it cannot be replayed. Put that back, pass on_change="replace", or run: {command}'
            )
        return replace(piece, **keyed(key_of(record.piece), key_of(record.piece)))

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
                known = run.instance.read(partial(self._look_up, batch))
                for file, record in zip(batch, known, strict=True):
                    self._sort(survey, file, record)
            self._survey = survey
        return self._survey

    def _look_up(self, files: list[Listed], connection: Connection) -> list[IncrementRecord | None]:
        """The latest increment of each file. Either spelling of its path will do, so that neither
        another working directory nor another way to the same folder makes it new."""
        found: list[IncrementRecord | None] = [None] * len(files)
        for column, spelling in (("key_hash", "name"), ("path_hash", "location")):
            hashes = {
                at: values.digest(getattr(f, spelling))
                for at, f in enumerate(files)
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
        elif self._on_change == "new" or (
            record.status is IncrementStatus.SKIPPED and not record.progress.is_checkpoint
        ):
            # Nothing of a skipped file is in the target, so a mended one is simply new.
            survey.new.append(
                (replace(file, name=key_of(record.piece)), record.piece.key_version + 1)
            )
        elif self._on_change == "replace":
            survey.replaced.append(record)
        else:
            raise SourceError(
                f"{file.name} has other content than when increment {record.id} loaded it. Say "
                "what "
                'that means: on_change="new" loads the whole file as well, and on_change="replace" '
                "loads it in place of the old rows."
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
        return None
