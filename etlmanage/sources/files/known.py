"""What the ledger knows of files, and when files of unknown age were first seen."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from etlmanage.db.types import now
from etlmanage.ledger.increments import c
from etlmanage.ledger.schema.tables import increment, sighting
from etlmanage.model.batches import batches
from etlmanage.model.records import Piece
from etlmanage.servers import server_of


class KnownFile(NamedTuple):
    """The little of an increment that must be read to recognise its file."""

    id: int
    path: str
    size: int
    stamp: str | None


_KNOWN = select(c.id, c.file_path, c.file_size, c.file_stamp)


def by_path(
    connection: Connection, source_id: int, path_hashes: Collection[str]
) -> dict[str, KnownFile]:
    """The latest increment at each stored path. Up to a batch of them."""
    found = _KNOWN.where(c.source_id == source_id, c.path_hash.in_(path_hashes))
    return {one.path: one for one in sorted(map(KnownFile._make, connection.execute(found)))}


def by_content(connection: Connection, source_id: int, content_hash: str) -> list[KnownFile]:
    found = _KNOWN.where(c.source_id == source_id, c.content_hash == content_hash)
    return sorted(map(KnownFile._make, connection.execute(found)))


def known_sizes(connection: Connection, source_id: int) -> set[int]:
    """Reads the source's whole history."""
    return set(connection.scalars(select(c.file_size).where(c.source_id == source_id).distinct()))


def sightings(connection: Connection, source_id: int) -> dict[str, tuple[str, float]]:
    """By `path_hash`, the stamp and how many seconds ago it was first seen."""
    s = sighting.c
    found = select(s.path_hash, s.stamp, s.first_seen_at, now()).where(s.source_id == source_id)
    return {
        path_hash: (stamp, (present - first).total_seconds())
        for path_hash, stamp, first, present in connection.execute(found)
    }


def note_sightings(connection: Connection, source_id: int, stamps: Mapping[str, str]) -> None:
    forget_sightings(connection, source_id, stamps)
    new = server_of(connection).insert_if_absent(sighting).values(first_seen_at=now())
    for batch in batches(sorted(stamps)):
        rows = [{"source_id": source_id, "path_hash": key, "stamp": stamps[key]} for key in batch]
        connection.execute(new, rows)


def forget_sightings(connection: Connection, source_id: int, path_hashes: Collection[str]) -> None:
    s = sighting.c
    for batch in batches(sorted(path_hashes)):
        connection.execute(delete(sighting).where(s.source_id == source_id, s.path_hash.in_(batch)))


def restamp(connection: Connection, pieces: Mapping[int, Piece]) -> None:
    """Note that files were touched or moved and still have the bytes that were loaded."""
    for id, piece in pieces.items():
        same = (c.id == id, c.content_hash == piece.content_hash)
        values = {name: getattr(piece, name) for name in ("file_stamp", "file_path", "path_hash")}
        connection.execute(update(increment).where(*same).values(values))
