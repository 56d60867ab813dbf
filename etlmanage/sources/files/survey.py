"""The listed files against the ledger: which are new, changed, touched or moved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from sqlalchemy import Connection

from etlmanage.ledger import increments
from etlmanage.model import encoding
from etlmanage.model.batches import batches
from etlmanage.model.records import IncrementRecord, IncrementStatus, Piece
from etlmanage.sources.base import Run
from etlmanage.sources.files.facts import FileInfo, Stamp, decode_path, encode_path
from etlmanage.sources.files.known import KnownFile, by_content, by_path
from etlmanage.sources.files.moves import Moves, SimilarFiles, with_uniqueness
from etlmanage.sources.files.settling import Settling
from etlmanage.sources.files.stores.base import FileStore, hash_if_there

Match = tuple[FileInfo, list[IncrementRecord]]
"""A file with the latest increments under its name and at its location, or a former one."""


class Survey:
    """One listing, compared with the ledger.

    Making it reads the files that may have changed. A new one is read only when it is asked about.
    """

    def __init__(
        self, run: Run, source_id: int, store: FileStore, listing: list[FileInfo], settle: float
    ) -> None:
        self.settling = Settling(run, source_id, settle)
        self.new: list[FileInfo] = []
        self.changed: list[Match] = []
        self.to_restamp: dict[int, Piece] = {}
        """By increment, the stamp and path that the ledger has yet to learn."""
        self.content_locations: dict[int, str] = {}
        """By increment, the location where its content is."""
        self._loaded_locations: set[str] = set()
        """The locations whose content has an increment."""
        self._name_locations: dict[int, str] = {}
        """By increment, the location of the file under its name, whatever that holds now."""
        self._ledger = run.ledger
        self._source_id = source_id
        self._store = store
        self._moves = Moves(store, listing)
        self._content_hashes: dict[str, str | None] = {}
        """By location, for the files that have been read."""
        self._unmatched: SimilarFiles[FileInfo] = SimilarFiles()
        """The files whose content is not that of an increment under their name."""
        self._known_by_content: dict[str, SimilarFiles[KnownFile]] = {}
        """By content hash, the files that the ledger knows."""

        self._classify(self._match_with_records(self._names_to_compare(listing)))
        self.settling.save()
        listed = {file.location for file in listing}
        self.settling.forget_obsolete(store, listed=listed, loaded=self._loaded_locations)

    def location_of(self, record: IncrementRecord) -> str:
        """Where to look for an increment's file."""
        self._find_moved_file(record)
        return (
            self.content_locations.get(record.id)
            or self._name_locations.get(record.id)
            or decode_path(record.piece.file_path)
        )

    def has_moved(self, file: FileInfo, content_hash: str | None) -> bool:
        """Whether it is a known file in another place. If so, that goes into `to_restamp`."""
        if file.location in self._loaded_locations:
            return True
        if content_hash is None:
            return False
        same_content = self._known_with_content(content_hash)
        for known in same_content.like(file.size, file.stamp, (file.location, *file.aliases)):
            if self._has_moved_to(known, file):
                self._assign(known.id, file, content_hash)
                return True
        return False

    def content_hash(self, file: FileInfo) -> str | None:
        """The hash of the file, which one survey reads only once. None if it is gone."""
        if file.location not in self._content_hashes:
            self._content_hashes[file.location] = hash_if_there(self._store, file.location)
        return self._content_hashes[file.location]

    # Finding the increments that a listed file may belong to.

    def _names_to_compare(self, listing: list[FileInfo]) -> list[list[FileInfo]]:
        """For each file all of its names, leaving out the files that are as the ledger has them."""
        names: dict[object, list[FileInfo]] = defaultdict(list)
        for file in listing:
            names[file.identity or file.location].append(file)
        for batch in batches(listing):
            hashes = [encoding.digest(file.location) for file in batch]
            known_files = self._ledger.read(by_path, self._source_id, hashes)
            for file in batch:
                known = known_files.get(encode_path(file.location))
                if known and file.stamp.version and known.stamp == str(file.stamp):
                    self.content_locations[known.id] = file.location
                    self._loaded_locations.add(file.location)
                    names.pop(file.identity or file.location, None)
        return list(names.values())

    def _match_with_records(self, names_of_files: list[list[FileInfo]]) -> list[Match]:
        """Choose one name for each file, and fetch its increments. The result is sorted by name."""
        records: dict[str, list[IncrementRecord]] = {}
        for batch in batches(chain.from_iterable(names_of_files)):
            records.update(self._ledger.read(self._latest_records, batch))
            unknown = [file for file in batch if not records[file.name]]
            for file, record in self._moved_down(unknown):
                records[file.name].append(record)
        files = with_uniqueness([_best_name(names, records) for names in names_of_files])
        files.sort(key=lambda file: file.name)
        return [(file, records[file.name]) for file in files]

    def _latest_records(
        self, connection: Connection, batch: list[FileInfo]
    ) -> dict[str, list[IncrementRecord]]:
        """By each file's name, the latest increment of that name and the latest at its location.

        Either spelling of a path will do, so that neither another working directory nor another
        way to the same folder makes a file new.
        """
        key_hashes = [encoding.digest(file.name) for file in batch]
        path_hashes = [encoding.digest(file.location) for file in batch]
        matched: dict[str, dict[int, IncrementRecord]] = {file.name: {} for file in batch}
        for column, hashes in (("key_hash", key_hashes), ("path_hash", path_hashes)):
            latest = self._latest_by_hash(connection, column, hashes)
            for file, digest in zip(batch, hashes, strict=True):
                if record := latest.get(digest):
                    matched[file.name][record.id] = record
        return {name: list(records.values()) for name, records in matched.items()}

    def _latest_by_hash(
        self, connection: Connection, column: str, hashes: list[str]
    ) -> dict[str, IncrementRecord]:
        """For each of these values of `key_hash` or `path_hash`, the latest increment."""
        oldest_first = increments.by_hash(connection, self._source_id, column, hashes)
        return {getattr(record.piece, column): record for record in oldest_first}

    def _moved_down(self, unknown: list[FileInfo]) -> Iterator[tuple[FileInfo, IncrementRecord]]:
        """The increments of files that have moved down a folder, and may have changed too."""
        # Elsewhere an equal inode says little, because that of a deleted file is soon used again.
        candidates = [
            (file, encoding.digest(location))
            for file in unknown
            for location in self._moves.former_locations(file)
        ]
        for batch in batches(candidates):
            hashes = [path_hash for _, path_hash in batch]
            latest = self._ledger.read(self._latest_by_hash, "path_hash", hashes)
            for file, path_hash in batch:
                record = latest.get(path_hash)
                if record is None:
                    continue
                if _has_inode_of(file, record) or self._moves.has_grown_from(record.piece, file):
                    yield file, record

    # Deciding what has become of each file.

    def _classify(self, matches: list[Match]) -> None:
        """Assign unchanged and moved files to their increments, and fill `new` and `changed`."""
        unchanged: list[tuple[FileInfo, IncrementRecord]] = []
        unmatched: list[Match] = []
        for file, records in matches:
            for record in records:
                if record.id not in self._name_locations or _is_at_location_of(file, record):
                    self._name_locations[record.id] = file.location
            if same_content := self._first_with_same_content(file, records):
                unchanged.append((file, same_content))
                self._loaded_locations.add(file.location)
            else:
                unmatched.append((file, records))
                self._unmatched.add(file, file.size, file.stamp, (file.location, *file.aliases))

        # A file that was delivered again must not take the record from one that has moved away.
        for file, record in sorted(unchanged, key=lambda pair: _doubt(*pair)):
            self._assign_unchanged(file, record)
        for _, records in unmatched:
            for record in records:
                self._find_moved_file(record)
        for file, records in unmatched:
            self._classify_unmatched(file, records)

    def _first_with_same_content(
        self, file: FileInfo, records: list[IncrementRecord]
    ) -> IncrementRecord | None:
        for record in records:
            if file.stamp.has_version_of(Stamp.parse(record.piece.file_stamp)):
                return record
            if record.is_loading or self.settling.is_young(file):
                continue
            if self.content_hash(file) == record.piece.content_hash:
                return record
        return None

    def _assign_unchanged(self, file: FileInfo, record: IncrementRecord) -> None:
        """Give the increment this file with its content, unless its own is found elsewhere."""
        self._find_moved_file(record)
        if record.id in self.content_locations:
            return
        self._assign(record.id, file, record.piece.content_hash)
        if _is_at_location_of(file, record) and record.piece.file_stamp == str(file.stamp):
            del self.to_restamp[record.id]  # the ledger has it right already

    def _classify_unmatched(self, file: FileInfo, records: list[IncrementRecord]) -> None:
        """Put the file into `new` or `changed`, unless it has only moved or must wait."""
        is_being_loaded = any(
            record.is_loading or record.status is IncrementStatus.RUNNING for record in records
        )
        if is_being_loaded or file.location in self._loaded_locations:
            return
        if self.settling.is_young(file):
            return
        if records:
            content_hash = self.content_hash(file)
            if content_hash is None or self.has_moved(file, content_hash):
                return
        if not self.settling.has_settled(file, self.content_hash):
            return
        if records:
            self.changed.append((file, records))
        else:
            self.new.append(file)

    # Following files that have moved.

    def _find_moved_file(self, record: IncrementRecord) -> None:
        """Look for the increment's file among those that no other increment accounts for."""
        if record.id in self.content_locations:
            return
        piece = record.piece
        known = KnownFile(
            id=record.id,
            path=piece.file_path or "",
            size=piece.file_size or 0,
            stamp=piece.file_stamp,
        )
        similar = self._unmatched.like(
            known.size, Stamp.parse(known.stamp), [decode_path(known.path)]
        )
        for file in similar:
            if self._has_moved_to(known, file) and self.content_hash(file) == piece.content_hash:
                self._assign(record.id, file, piece.content_hash)

    def _known_with_content(self, content_hash: str) -> SimilarFiles[KnownFile]:
        if content_hash not in self._known_by_content:
            files: SimilarFiles[KnownFile] = SimilarFiles()
            for known in self._ledger.read(by_content, self._source_id, content_hash):
                files.add(known, known.size, Stamp.parse(known.stamp), [decode_path(known.path)])
            self._known_by_content[content_hash] = files
        return self._known_by_content[content_hash]

    def _has_moved_to(self, known: KnownFile, file: FileInfo) -> bool:
        if known.id in self.content_locations or file.location in self._loaded_locations:
            return False  # one of the two is accounted for
        return self._moves.has_moved(known, file)

    def _assign(self, increment_id: int, file: FileInfo, content_hash: str | None) -> None:
        """Note that this file is the increment's."""
        self.content_locations[increment_id] = file.location
        self._loaded_locations.add(file.location)
        self.to_restamp[increment_id] = file.piece(content_hash=content_hash)


def _is_at_location_of(file: FileInfo, record: IncrementRecord) -> bool:
    return record.piece.file_path == encode_path(file.location)


def _has_inode_of(file: FileInfo, record: IncrementRecord) -> bool:
    return file.stamp.has_inode_of(Stamp.parse(record.piece.file_stamp))


def _doubt(file: FileInfo, record: IncrementRecord) -> tuple[bool, bool]:
    """A sort key, which is least for the file that is most surely the increment's own."""
    return not _has_inode_of(file, record), not _is_at_location_of(file, record)


def _best_name(names: Sequence[FileInfo], records: dict[str, list[IncrementRecord]]) -> FileInfo:
    """Choose, from the names of one file, that which is most likely to stay with it."""
    if len(names) == 1:
        return names[0]

    def drawbacks(file: FileInfo) -> tuple[bool, ...]:
        """The reasons against this name, the weightiest first."""
        its_records = records[file.name]
        is_being_loaded = any(record.is_loading for record in its_records)
        was_this_file = any(_has_inode_of(file, record) for record in its_records)
        # A name that another file has had, like latest.csv, will move on to the next one.
        was_used_before = bool(its_records)
        return not is_being_loaded, file.is_link, not was_this_file, was_used_before

    locations = [location for file in names for location in (file.location, *file.aliases)]
    return replace(min(names, key=drawbacks), aliases=tuple(dict.fromkeys(locations)))
