"""The little that must be read about a file to see that it has not changed."""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import Connection, select

from etlmanage.store.ledger import c


def last_seen(
    connection: Connection, source_id: int, key_hashes: Collection[str]
) -> dict[str, tuple[str, str | None]]:
    """By key, the path and stamp of its latest increment. Up to a batch of keys."""
    found = select(c.key_version, c.key_hash, c.file_path, c.file_stamp).where(
        c.source_id == source_id, c.key_hash.in_(key_hashes)
    )
    rows = sorted(connection.execute(found), key=lambda row: row.key_version)
    return {key: (path, stamp) for _, key, path, stamp in rows}
