"""Jobs: one row for each name and work item, steps included."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, func, or_, select, update

from etlmanage.db.id_lists import among
from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger.schema import tables
from etlmanage.model.encoding import digest
from etlmanage.model.masks import numbered
from etlmanage.model.records import Clearing, JobRecord
from etlmanage.secrets.masking import remember_name, shown_if_masked
from etlmanage.servers import server_of

c = tables.job.c
SHOWN_NAME = func.coalesce(c.shown_name, c.name)

COLUMNS = [c[name] for name in JobRecord.__dataclass_fields__]
BY_KEY = c.key_hash == bindparam("key")

_FIND = Statement(lambda: select(*COLUMNS).where(BY_KEY))
# FOR NO KEY UPDATE: foreign keys do not wait.
_LOCK = Statement(lambda: select(c.id).where(BY_KEY).with_for_update(key_share=True))


def from_row(row: Mapping[Any, Any]) -> JobRecord:
    values: dict[str, Any] = {name: row[name] for name in JobRecord.__dataclass_fields__}
    values["clearing"] = Clearing(row["clearing"])
    remember_name(row["name"], row["shown_name"])
    return JobRecord(**values)


def find(
    connection: Connection, name: str, work_item: str | None, *, lock: bool = False
) -> JobRecord | None:
    """The job of that name and work item, if there is one.

    With `lock`, no other instance of it can start until the transaction ends.
    """
    row = fetch_row(connection, _FIND, name, work_item, lock=lock)
    return from_row(row) if row else None


def fetch_row(
    connection: Connection, query: Statement, name: str, work_item: str | None, *, lock: bool
) -> dict[str, Any] | None:
    """The row that a query with the condition `BY_KEY` gives for this job.

    The lock is a statement of its own, so that the query sees what the lock has waited for.
    """
    key = {"key": digest(name, work_item)}
    locked = _LOCK.send(connection, key) if lock else None
    rows = query.send(connection, key).rows
    if not rows:
        return None
    if locked and not locked.rows:  # the job was made between the two, and is not locked
        return None
    row: dict[str, Any] = rows[0]
    return row


def get(connection: Connection, id: int) -> JobRecord:
    return where(connection, c.id == id)[0]


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[JobRecord]:
    query = select(*COLUMNS).where(*conditions).order_by(c.id)
    return [from_row(row) for row in connection.execute(query).mappings()]


def named(connection: Connection, name: str) -> list[JobRecord]:
    """The job of that name, under each of its work items."""
    return where(connection, c.name == name)


def steps_of(connection: Connection, id: int) -> list[JobRecord]:
    return where(connection, c.owner_id == id)


def shown_as(connection: Connection, name: str) -> list[JobRecord]:
    """The jobs whose name holds a secret, and is shown as `name`."""
    return where(connection, c.shown_name == name)


def names(connection: Connection) -> list[str]:
    """The names of all jobs and steps, as they are shown."""
    return list(connection.scalars(select(SHOWN_NAME).distinct()))


def with_steps(connection: Connection, name: str) -> list[JobRecord]:
    """The job or step of that name and every step below it, under each work item."""
    prefix = f"{name}/"
    is_step_below = c.owner_id.is_not(None) & c.name.startswith(prefix, autoescape=True)
    candidates = where(connection, or_(c.name == name, is_step_below))
    # LIKE may ignore case.
    return [job for job in candidates if job.name == name or job.name.startswith(prefix)]


def with_owners(name: str) -> list[str]:
    """The name, and those that it may be a step of: "a", "a/b" and "a/b/c" for "a/b/c"."""
    parts = name.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]


def create(
    connection: Connection,
    name: str,
    work_item: str | None,
    owner_id: int | None = None,
    shown_name: str | None = None,
) -> JobRecord:
    """Make the job's row unless it is there, and return it."""
    if existing := find(connection, name, work_item):
        return existing
    shown_name = unique_shown_name(connection, name, shown_name)
    connection.execute(
        server_of(connection).insert_if_absent(tables.job).values(created_at=now()),
        {
            "key_hash": digest(name, work_item),
            "name": name,
            "shown_name": shown_name,
            "work_item": work_item,
            "owner_id": owner_id,
            "clearing": Clearing.NONE.value,
        },
    )
    job = find(connection, name, work_item)
    assert job
    return job


def unique_shown_name(connection: Connection, name: str, masked: str | None = None) -> str | None:
    """What to store as a job's `shown_name`. `masked` is from a caller who knows the name's parts.

    Names that differ only in their secret are numbered, or reports would merge them.
    """
    masked = masked or shown_if_masked(name)
    if masked is None:
        return None
    number = 1
    while any(job.name != name for job in shown_as(connection, numbered(masked, number))):
        number += 1
    return numbered(masked, number)


def change(connection: Connection, /, id: int, **values: Any) -> None:
    connection.execute(update(tables.job).where(c.id == id).values(values))


def lock(connection: Connection, ids: list[int]) -> None:
    """Lock the jobs' rows. That waits for each start that has drawn its id and not committed."""
    query = select(c.id).where(among(c.id, ids)).order_by(c.id)
    connection.execute(query.with_for_update(key_share=True))
