"""Whether a file's writer is done with it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.ledger import files
from etlmanage.sources.base import Run
from etlmanage.sources.file_facts import Listed
from etlmanage.sources.filesystems import FileSystem


class Settling:
    """Goes by a file's age, or if that is unknown, by how long it has been seen unchanged."""

    def __init__(self, run: Run, source_id: int, seconds: float) -> None:
        self._ledger = run.ledger
        self._source_id = source_id
        self._seconds = seconds
        self._sightings = self._ledger.read(files.sightings, source_id=source_id)
        self._unsaved: dict[str, str] = {}

    def is_young(self, file: Listed) -> bool:
        return bool(self._seconds) and file.age is not None and file.age < self._seconds

    def has_settled(self, file: Listed, content_hash: Callable[[Listed], str | None]) -> bool:
        if not self._seconds or file.age is not None:
            return not self.is_young(file)
        key = values.digest(file.location)
        stamp = json.dumps([file.location, file.stamp.version or content_hash(file)])
        seen, seconds = self._sightings.get(key, (None, 0.0))
        if seen != stamp:
            self._unsaved[key] = stamp
        return seen == stamp and seconds >= self._seconds

    def save(self) -> None:
        """Also for a script that only looks at its plan, or it would find it empty for ever."""
        stamps, self._unsaved = self._unsaved, {}
        if stamps:
            self._ledger.write(files.note_sightings, self._source_id, stamps)

    def forget(self, connection: Connection, path_hash: str) -> None:
        if path_hash in self._sightings:
            files.forget_sightings(connection, self._source_id, [path_hash])

    def tidy(self, system: FileSystem, listed: Collection[str], loaded: Collection[str]) -> None:
        """Forget files that are loaded or gone. Another run's pattern may match the unlisted."""
        obsolete = [
            key
            for key, (stamp, _) in self._sightings.items()
            if (location := json.loads(stamp)[0]) in loaded
            or (location not in listed and system.look(location) is None)
        ]
        if obsolete:
            self._ledger.write(files.forget_sightings, self._source_id, obsolete)
