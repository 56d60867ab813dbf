"""Whether a file's writer is done with it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

from sqlalchemy import Connection

from etlmanage.model import encoding
from etlmanage.sources.base import Run
from etlmanage.sources.files import known
from etlmanage.sources.files.facts import Listed
from etlmanage.sources.files.stores.base import FileSystem

_HOURS_BEHIND_UTC = (*range(1, 13), 2.5, 3.5, 9.5)
"""Of all zones west of UTC, in summer and in winter."""
_CLOCK_ERROR = 60
"""Seconds by which a server's clock may be ahead of this machine's."""


class Settling:
    """Goes by a file's age, or if that is in doubt, by how long it has been seen unchanged."""

    def __init__(self, run: Run, source_id: int, seconds: float) -> None:
        self._ledger = run.ledger
        self._source_id = source_id
        self._seconds = seconds
        self._sightings = self._ledger.read(known.sightings, source_id=source_id)
        self._unsaved: dict[str, str] = {}

    def is_young(self, file: Listed) -> bool:
        """Whether its time says that it is still written, so that it is not even read."""
        if not self._seconds or file.age is None or file.age >= self._seconds:
            return False
        if not file.may_be_local_time:
            return True
        return file.age > -_CLOCK_ERROR and not self._has_stayed(file, _size_and_time(file))

    def has_settled(self, file: Listed, content_hash: Callable[[Listed], str | None]) -> bool:
        if not self._seconds:
            return True
        if file.may_be_local_time:
            return self._is_old_in_every_zone(file) or self._has_stayed(file, _size_and_time(file))
        if file.age is not None:
            return file.age >= self._seconds
        return self._has_stayed(file, file.stamp.version or content_hash(file))

    def _is_old_in_every_zone(self, file: Listed) -> bool:
        """East of UTC a file is older than it looks. To the west it is younger, by the offset."""
        if file.age is None or file.age < self._seconds:
            return False
        ages = (file.age - hours * 3600 for hours in _HOURS_BEHIND_UTC)
        return not any(-_CLOCK_ERROR < age < self._seconds for age in ages)

    def _has_stayed(self, file: Listed, version: str | None) -> bool:
        """Whether runs have seen this version for long enough. A first sighting is noted."""
        key = encoding.digest(file.location)
        stamp = json.dumps([file.location, version])
        seen, seconds = self._sightings.get(key, (None, 0.0))
        if seen != stamp:
            self._unsaved[key] = stamp
        return seen == stamp and seconds >= self._seconds

    def save(self) -> None:
        """Also for a script that only looks at its plan, or it would find it empty for ever."""
        stamps, self._unsaved = self._unsaved, {}
        if stamps:
            self._ledger.write(known.note_sightings, self._source_id, stamps)

    def forget(self, connection: Connection, path_hash: str) -> None:
        if path_hash in self._sightings:
            known.forget_sightings(connection, self._source_id, [path_hash])

    def tidy(self, system: FileSystem, listed: Collection[str], loaded: Collection[str]) -> None:
        """Forget files that are loaded or gone. Another run's pattern may match the unlisted."""
        obsolete = [
            key
            for key, (stamp, _) in self._sightings.items()
            if (location := json.loads(stamp)[0]) in loaded
            or (location not in listed and system.look(location) is None)
        ]
        if obsolete:
            self._ledger.write(known.forget_sightings, self._source_id, obsolete)


def _size_and_time(file: Listed) -> str:
    return f"{file.size} {file.stamp.time}"
