"""The statements on the control database about files.

They cover what the ledger knows of loaded files, and when files of unknown age were first seen. As
in `ledger/`, each function takes a connection and never commits.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, select, update

from etlmanage.db.types import now
from etlmanage.ledger.rows import shown_path_values
from etlmanage.ledger.schema.tables import increment, sighting
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Piece
from etlmanage.servers import server_of


class KnownFile(NamedTuple):
    """What is needed to recognise an increment's file. A run may read one for each listed file."""

    id: int
    """The increment's."""
    path: str
    size: int
    stamp: str | None


@frozen
class Sighting:
    """A version of a file whose age is in doubt, and for how long runs have seen it."""

    stamp: str
    """As JSON, the file's location and its version."""
    seconds: float


_KNOWN_FILES = select(
    increment.c.id, increment.c.file_path, increment.c.file_size, increment.c.file_stamp
)


def by_path(
    connection: Connection, source_id: int, path_hashes: Collection[str]
) -> dict[str, KnownFile]:
    """The latest increment at each of a batch of paths, by the path as it is stored."""
    files = _known_files(connection, source_id, increment.c.path_hash.in_(path_hashes))
    return {file.path: file for file in files}


def by_content(connection: Connection, source_id: int, content_hash: str) -> list[KnownFile]:
    """The increments with this content, oldest first."""
    return _known_files(connection, source_id, increment.c.content_hash == content_hash)


def _known_files(
    connection: Connection, source_id: int, condition: ColumnElement[bool]
) -> list[KnownFile]:
    query = _KNOWN_FILES.where(increment.c.source_id == source_id, condition)
    return sorted(map(KnownFile._make, connection.execute(query)))


def known_sizes(connection: Connection, source_id: int) -> set[int]:
    """The sizes of all files that have an increment. This reads the source's whole history."""
    query = select(increment.c.file_size).where(increment.c.source_id == source_id).distinct()
    return set(connection.scalars(query))


def restamp(connection: Connection, pieces: Mapping[int, Piece]) -> None:
    """Note that files were touched or moved and still have the bytes that were loaded."""
    for increment_id, piece in pieces.items():
        connection.execute(
            update(increment)
            .where(increment.c.id == increment_id, increment.c.content_hash == piece.content_hash)
            .values(
                file_stamp=piece.file_stamp,
                file_path=piece.file_path,
                path_hash=piece.path_hash,
                **shown_path_values(piece),
            )
        )


def sightings(connection: Connection, source_id: int) -> dict[str, Sighting]:
    """All sightings of the source's files, by `path_hash`."""
    query = select(sighting.c.path_hash, sighting.c.stamp, sighting.c.first_seen_at, now())
    rows = connection.execute(query.where(sighting.c.source_id == source_id))
    return {
        path_hash: Sighting(stamp=stamp, seconds=(present - first_seen_at).total_seconds())
        for path_hash, stamp, first_seen_at, present in rows
    }


def note_sightings(connection: Connection, source_id: int, stamps: Mapping[str, str]) -> None:
    """Note that these stamps, by `path_hash`, are seen for the first time now."""
    forget_sightings(connection, source_id, stamps)
    insert = server_of(connection).insert_if_absent(sighting).values(first_seen_at=now())
    for batch in batches(sorted(stamps)):
        rows = [
            {"source_id": source_id, "path_hash": path_hash, "stamp": stamps[path_hash]}
            for path_hash in batch
        ]
        connection.execute(insert, rows)


def forget_sightings(connection: Connection, source_id: int, path_hashes: Collection[str]) -> None:
    of_source = delete(sighting).where(sighting.c.source_id == source_id)
    for batch in batches(sorted(path_hashes)):
        connection.execute(of_source.where(sighting.c.path_hash.in_(batch)))
