"""Names that were given up, each with the message for a script that still uses it."""

from __future__ import annotations

from sqlalchemy import Connection, delete, insert, select

from etlmanage.ledger.schema.tables import former_name
from etlmanage.model.encoding import digest
from etlmanage.secrets.masking import mask


def job_key(name: str) -> str:
    return digest("job", name)


def item_key(name: str, work_item: str | None) -> str:
    return digest("work item", name, work_item)


def source_key(job_id: int, name: str) -> str:
    return digest("source", str(job_id), name)


def rename_message(connection: Connection, *keys: str) -> str | None:
    """The message that says what one of these is called now. None if none was given up."""
    query = select(former_name.c.told).where(former_name.c.key_hash.in_(keys))
    messages = connection.scalars(query).all()
    return messages[0] if messages else None


def note_rename(connection: Connection, old_key: str, new_key: str, message: str) -> None:
    """Store the message for a name that was given up. The new name is no longer a former one."""
    connection.execute(delete(former_name).where(former_name.c.key_hash.in_([old_key, new_key])))
    connection.execute(insert(former_name), {"key_hash": old_key, "told": mask(message)})
