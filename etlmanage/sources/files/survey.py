"""The listed files against the ledger: which are new, changed, touched or moved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sqlalchemy import Connection

from etlmanage.ledger import increments
from etlmanage.model import encoding
from etlmanage.model.batches import batches
from etlmanage.model.records import IncrementRecord, IncrementStatus, Piece
from etlmanage.sources.base import Run
from etlmanage.sources.files.facts import Listed, Stamp, restored, stored
from etlmanage.sources.files.known import KnownFile, by_content, by_path
from etlmanage.sources.files.moves import Lookalikes, Moves, with_uniqueness
from etlmanage.sources.files.settling import Settling
from etlmanage.sources.files.stores.base import FileSystem, hash_if_there

Match = tuple[Listed, list[IncrementRecord]]
"""A file with the latest increments under its name and at its location, or a former one."""


class Survey:
    """Reads the files that may have changed. A new one is read only when it is asked about."""

    def __init__(
        self, run: Run, source_id: int, system: FileSystem, listing: list[Listed], settle: float
    ) -> None:
        self.settling = Settling(run, source_id, settle)
        self.new: list[Listed] = []
        self.changed: list[Match] = []
        self.touched: dict[int, Piece] = {}
        """By increment, the stamp and path that the ledger has yet to learn."""
        self.homes: dict[int, str] = {}
        """By increment, the location where its content is."""
        self.loaded: set[str] = set()
        """The locations whose content has an increment."""
        self._read = run.ledger.read
        self._source_id = source_id
        self._system = system
        self._moves = Moves(system, listing)
        self._places: dict[int, str] = {}
        """By increment, the location of the file under its name, whatever that holds now."""
        self._hashes: dict[str, str | None] = {}
        self._strays: Lookalikes[Listed] = Lookalikes()
        """The files whose content is not that of an increment under their name."""
        self._equals: dict[str, Lookalikes[KnownFile]] = {}
        """By content hash, the files that the ledger knows."""
        self._classify(self._to_compare(listing))
        self.settling.save()
        self.settling.tidy(system, {file.location for file in listing}, self.loaded)

    def place_of(self, record: IncrementRecord) -> str:
        """Where to look for an increment's file."""
        self._follow(record)
        listed = self.homes.get(record.id) or self._places.get(record.id)
        return listed or restored(record.piece.file_path)

    def has_moved(self, file: Listed, content_hash: str | None) -> bool:
        """Whether it is a known file in another place. If so, that goes into `touched`."""
        if file.location in self.loaded or content_hash is None:
            return file.location in self.loaded
        if content_hash not in self._equals:
            equals: Lookalikes[KnownFile] = Lookalikes()
            for one in self._read(by_content, self._source_id, content_hash):
                equals.add(one, one.size, Stamp.parse(one.stamp), [restored(one.path)])
            self._equals[content_hash] = equals
        locations = (file.location, *file.aliases)
        for known in self._equals[content_hash].like(file.size, file.stamp, locations):
            if self._has_moved_to(known, file):
                self._found(known.id, file, content_hash)
                return True
        return False

    def content_hash(self, file: Listed) -> str | None:
        """As of this survey. None if the file is gone."""
        if file.location not in self._hashes:
            self._hashes[file.location] = hash_if_there(self._system, file.location)
        return self._hashes[file.location]

    def _to_compare(self, listing: list[Listed]) -> list[Match]:
        """One name for each file, except those that are as the ledger last saw them."""
        names: dict[object, list[Listed]] = defaultdict(list)
        for file in listing:
            names[file.identity or file.location].append(file)
        for batch in batches(listing):
            hashes = [encoding.digest(file.location) for file in batch]
            known = self._read(by_path, self._source_id, hashes)
            for file in batch:
                last = known.get(stored(file.location))
                if last and file.stamp.version and last.stamp == str(file.stamp):
                    self.homes[last.id] = file.location
                    self.loaded.add(file.location)
                    names.pop(file.identity or file.location, None)
        records: dict[str, list[IncrementRecord]] = {}
        for batch in batches(file for group in names.values() for file in group):
            records.update(self._read(self._look_up, batch))
            for file, record in self._moved_down([one for one in batch if not records[one.name]]):
                records[file.name].append(record)
        chosen = with_uniqueness([_best_name(group, records) for group in names.values()])
        return [(file, records[file.name]) for file in sorted(chosen, key=lambda one: one.name)]

    def _look_up(
        self, connection: Connection, batch: list[Listed]
    ) -> dict[str, list[IncrementRecord]]:
        """Either spelling of a path will do, so that neither another working directory nor another
        way to the same folder makes a file new."""
        found: dict[str, dict[int, IncrementRecord]] = {file.name: {} for file in batch}
        for column, spelling in (("key_hash", "name"), ("path_hash", "location")):
            hashes = [encoding.digest(getattr(file, spelling)) for file in batch]
            records = increments.by_hash(connection, self._source_id, column, hashes)
            latest = {getattr(record.piece, column): record for record in records}
            for file, hash in zip(batch, hashes, strict=True):
                if record := latest.get(hash):
                    found[file.name][record.id] = record
        return {name: list(records.values()) for name, records in found.items()}

    def _moved_down(self, unknown: list[Listed]) -> Iterator[tuple[Listed, IncrementRecord]]:
        """The increments of files that have moved down, and may have changed too."""
        # Elsewhere an equal inode says little, because that of a deleted file is soon used again.
        places = [(file, place) for file in unknown for place in self._moves.former_places(file)]
        for some in batches(places):
            hashes = [encoding.digest(place) for _, place in some]
            found = self._read(increments.by_hash, self._source_id, "path_hash", hashes)
            latest = {record.piece.path_hash: record for record in found}
            for (file, _), hash in zip(some, hashes, strict=True):
                if (record := latest.get(hash)) and (
                    file.stamp.has_inode_of(Stamp.parse(record.piece.file_stamp))
                    or self._moves.has_grown_from(record.piece, file)
                ):
                    yield file, record

    def _classify(self, matches: list[Match]) -> None:
        equal: list[tuple[Listed, IncrementRecord]] = []
        strays: list[Match] = []
        for file, records in matches:
            for record in records:
                if record.id not in self._places or _is_at(record, file):
                    self._places[record.id] = file.location
            if same := next((one for one in records if self._is_equal(file, one)), None):
                equal.append((file, same))
                self.loaded.add(file.location)
            else:
                strays.append((file, records))
                self._strays.add(file, file.size, file.stamp, (file.location, *file.aliases))
        # A file that was delivered again must not take the record from one that has moved away.
        for file, record in sorted(equal, key=lambda pair: _distance(*pair)):
            self._follow(record)
            if record.id not in self.homes:
                self._found(record.id, file, record.piece.content_hash)
                if _is_at(record, file) and record.piece.file_stamp == str(file.stamp):
                    del self.touched[record.id]
        for record in (record for _, records in strays for record in records):
            self._follow(record)
        for file, records in strays:
            self._classify_stray(file, records)

    def _is_equal(self, file: Listed, record: IncrementRecord) -> bool:
        piece = record.piece
        if file.stamp.has_version_of(Stamp.parse(piece.file_stamp)):
            return True
        if record.is_loading or self.settling.is_young(file):
            return False
        return self.content_hash(file) == piece.content_hash

    def _classify_stray(self, file: Listed, records: list[IncrementRecord]) -> None:
        is_held = any(one.is_loading or one.status is IncrementStatus.RUNNING for one in records)
        if is_held or file.location in self.loaded or self.settling.is_young(file):
            return
        if records and (
            self.content_hash(file) is None or self.has_moved(file, self.content_hash(file))
        ):
            return
        if self.settling.has_settled(file, self.content_hash):
            if records:
                self.changed.append((file, records))
            else:
                self.new.append(file)

    def _follow(self, record: IncrementRecord) -> None:
        """Look for the increment's file among those that no other increment accounts for."""
        if record.id in self.homes:
            return
        piece = record.piece
        known = KnownFile(record.id, piece.file_path or "", piece.file_size or 0, piece.file_stamp)
        for file in self._strays.like(known.size, Stamp.parse(known.stamp), [restored(known.path)]):
            if self._has_moved_to(known, file) and self.content_hash(file) == piece.content_hash:
                self._found(record.id, file, piece.content_hash)

    def _has_moved_to(self, known: KnownFile, file: Listed) -> bool:
        is_taken = known.id in self.homes or file.location in self.loaded
        return not is_taken and self._moves.has_moved(known, file)

    def _found(self, id: int, file: Listed, content_hash: str | None) -> None:
        self.homes[id] = file.location
        self.loaded.add(file.location)
        self.touched[id] = file.piece(content_hash=content_hash)


def _is_at(record: IncrementRecord, file: Listed) -> bool:
    return record.piece.file_path == stored(file.location)


def _distance(file: Listed, record: IncrementRecord) -> tuple[bool, bool]:
    """Least for the file that is most surely the increment's own."""
    has_inode = file.stamp.has_inode_of(Stamp.parse(record.piece.file_stamp))
    return not has_inode, not _is_at(record, file)


def _best_name(names: Sequence[Listed], records: dict[str, list[IncrementRecord]]) -> Listed:
    """Of the names of one file, that which is most likely to stay with it."""
    if len(names) == 1:
        return names[0]

    def rank(file: Listed) -> tuple[bool, ...]:
        known = records[file.name]
        stamps = (Stamp.parse(record.piece.file_stamp) for record in known)
        return (
            not any(record.is_loading for record in known),
            file.is_link,
            not any(file.stamp.has_inode_of(stamp) for stamp in stamps),
            bool(known),  # as another file's name: one like latest.csv moves on to the next
        )

    aliases = {alias: None for file in names for alias in (file.location, *file.aliases)}
    return replace(min(names, key=rank), aliases=tuple(aliases))
