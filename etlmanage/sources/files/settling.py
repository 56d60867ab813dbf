"""Whether a file's writer is done with it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

from sqlalchemy import Connection

from etlmanage.model import encoding
from etlmanage.sources.base import Run
from etlmanage.sources.files import known
from etlmanage.sources.files.facts import FileInfo
from etlmanage.sources.files.stores.base import FileStore

_HOURS_BEHIND_UTC = (*range(1, 13), 2.5, 3.5, 9.5)
"""The offsets of all zones west of UTC, in summer and in winter."""
_CLOCK_ERROR = 60
"""Seconds by which a server's clock may be ahead of this machine's."""


class Settling:
    """Decides whether files have been left alone for the `settle=` seconds.

    It goes by a file's age, or if that is in doubt, by how long runs have seen it unchanged.
    """

    def __init__(self, run: Run, source_id: int, seconds: float) -> None:
        self._ledger = run.ledger
        self._source_id = source_id
        self._seconds = seconds
        self._sightings = self._ledger.read(known.sightings, source_id=source_id)
        self._unsaved: dict[str, str] = {}
        """By `path_hash`, the stamps of first sightings that the ledger has yet to get."""
        self.has_held_back = False
        """Whether it has found a file too new to be loaded."""

    def is_young(self, file: FileInfo) -> bool:
        """Whether its time says that it is still written, so that it is not even read."""
        is_young = self._is_young(file)
        self.has_held_back |= is_young
        return is_young

    def has_settled(self, file: FileInfo, content_hash: Callable[[FileInfo], str | None]) -> bool:
        """Whether it may be loaded. `content_hash` is called only if nothing cheaper can tell."""
        has_settled = self._has_settled(file, content_hash)
        self.has_held_back |= not has_settled
        return has_settled

    def _is_young(self, file: FileInfo) -> bool:
        if not self._seconds or file.age is None or file.age >= self._seconds:
            return False
        if not file.may_be_local_time:
            return True
        return file.age > -_CLOCK_ERROR and not self._has_stayed(file, _size_and_time(file))

    def _has_settled(self, file: FileInfo, content_hash: Callable[[FileInfo], str | None]) -> bool:
        if not self._seconds:
            return True
        if file.may_be_local_time:
            return self._is_old_in_every_zone(file) or self._has_stayed(file, _size_and_time(file))
        if file.age is not None:
            return file.age >= self._seconds
        return self._has_stayed(file, file.stamp.version or content_hash(file))

    def _is_old_in_every_zone(self, file: FileInfo) -> bool:
        """Whether it has settled, whichever zone the server's times are in.

        East of UTC a file is older than it looks. To the west it is younger, by the offset.
        """
        if file.age is None or file.age < self._seconds:
            return False
        ages = (file.age - hours * 3600 for hours in _HOURS_BEHIND_UTC)
        return not any(-_CLOCK_ERROR < age < self._seconds for age in ages)

    def _has_stayed(self, file: FileInfo, version: str | None) -> bool:
        """Whether runs have seen this version for long enough. A first sighting is noted."""
        path_hash = encoding.digest(file.location)
        stamp = json.dumps([file.location, version])
        sighting = self._sightings.get(path_hash)
        if sighting is None or sighting.stamp != stamp:
            self._unsaved[path_hash] = stamp
            return False
        return sighting.seconds >= self._seconds

    def save(self) -> None:
        """Store the first sightings.

        Even a script that only looks at its plan must, or it would find that empty for ever.
        """
        stamps = self._unsaved
        self._unsaved = {}
        if stamps:
            self._ledger.write(known.note_sightings, self._source_id, stamps)

    def forget(self, connection: Connection, path_hash: str) -> None:
        """Drop the sighting of a file, in the transaction that claims it."""
        if path_hash in self._sightings:
            known.forget_sightings(connection, self._source_id, [path_hash])

    def forget_obsolete(
        self, store: FileStore, *, listed: Collection[str], loaded: Collection[str]
    ) -> None:
        """Drop the sightings of files that are loaded or gone. Both sets hold locations."""
        obsolete = []
        for path_hash, sighting in self._sightings.items():
            location, _version = json.loads(sighting.stamp)
            # An unlisted file need not be gone: another run's pattern may match it.
            if location in loaded or (location not in listed and store.file_at(location) is None):
                obsolete.append(path_hash)
        if obsolete:
            self._ledger.write(known.forget_sightings, self._source_id, obsolete)


def _size_and_time(file: FileInfo) -> str:
    return f"{file.size} {file.stamp.time}"
