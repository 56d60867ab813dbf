"""Names that were given up, and what a script that still uses one is told."""

from __future__ import annotations

from sqlalchemy import Connection, delete, insert, select

from etlmanage.ledger.schema.tables import former_name
from etlmanage.model.encoding import digest


def job_key(name: str) -> str:
    return digest("job", name)


def item_key(name: str, work_item: str | None) -> str:
    return digest("work item", name, work_item)


def source_key(job_id: int, name: str) -> str:
    return digest("source", str(job_id), name)


def successor(connection: Connection, *keys: str) -> str | None:
    """A sentence that says what one of these is called now."""
    found = select(former_name.c.told).where(former_name.c.key_hash.in_(keys))
    return next(iter(connection.scalars(found).all()), None)


def note_rename(connection: Connection, old: str, new: str, told: str) -> None:
    """For a script that still uses the name `old`. The name `new` is free again."""
    connection.execute(delete(former_name).where(former_name.c.key_hash.in_([old, new])))
    connection.execute(insert(former_name), {"key_hash": old, "told": told})
