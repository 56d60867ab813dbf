"""Jobs: one row for each name and work item, steps included."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, count
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, func, or_, select, update

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger.rows import among
from etlmanage.ledger.schema.tables import job
from etlmanage.model.encoding import digest
from etlmanage.model.records import Clearing, JobRecord
from etlmanage.secrets.masking import shown_if_other
from etlmanage.servers import server_of

SHOWN_NAME = func.coalesce(job.c.shown_name, job.c.name)

COLUMNS = [job.c[name] for name in JobRecord.__dataclass_fields__]
BY_KEY = job.c.key_hash == bindparam("key")

_FIND = Statement(lambda: select(*COLUMNS).where(BY_KEY))
# FOR NO KEY UPDATE: foreign keys do not wait.
_LOCK = Statement(lambda: select(job.c.id).where(BY_KEY).with_for_update(key_share=True))


def record(row: Mapping[Any, Any]) -> JobRecord:
    values = {name: row[name] for name in JobRecord.__dataclass_fields__}
    return JobRecord(**{**values, "clearing": Clearing(row["clearing"])})


def find(
    connection: Connection, name: str, work_item: str | None, *, lock: bool = False
) -> JobRecord | None:
    """With `lock`, no other instance of this job can start until the transaction ends."""
    row = ask(connection, _FIND, name, work_item, lock=lock)
    return record(row) if row else None


def ask(
    connection: Connection, query: Statement, name: str, work_item: str | None, *, lock: bool
) -> dict[str, Any] | None:
    """The row of a query with `BY_KEY`. It sees what the lock has waited for."""
    key = {"key": digest(name, work_item)}
    locked = _LOCK.send(connection, key) if lock else None
    rows = query.send(connection, key).rows
    return rows[0] if rows and (locked is None or locked.rows) else None


def get(connection: Connection, id: int) -> JobRecord:
    return where(connection, job.c.id == id)[0]


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[JobRecord]:
    found = connection.execute(select(*COLUMNS).where(*conditions).order_by(job.c.id))
    return [record(row) for row in found.mappings()]


def named(connection: Connection, name: str) -> list[JobRecord]:
    """The job under each of its work items."""
    return where(connection, job.c.name == name)


def steps_of(connection: Connection, id: int) -> list[JobRecord]:
    return where(connection, job.c.owner_id == id)


def shown_as(connection: Connection, name: str) -> list[JobRecord]:
    """Those whose name holds a secret, and is shown so."""
    return where(connection, job.c.shown_name == name)


def names(connection: Connection) -> list[str]:
    return list(connection.scalars(select(SHOWN_NAME).distinct()))


def with_steps(connection: Connection, name: str) -> list[JobRecord]:
    """The job or step of that name and every step below it, under each work item."""
    return [one for one in where(connection, _under(name)) if _is_under(one.name, name)]


def with_owners(name: str) -> list[str]:
    """The name, and those of the jobs and steps that it may be a step of."""
    return list(accumulate(name.split("/"), "{}/{}".format))


def _under(name: str) -> ColumnElement[bool]:
    below = job.c.owner_id.is_not(None) & job.c.name.startswith(f"{name}/", autoescape=True)
    return or_(job.c.name == name, below)


def _is_under(one: str, name: str) -> bool:
    return f"{one}/".startswith(f"{name}/")  # LIKE may ignore case


def create(
    connection: Connection,
    name: str,
    work_item: str | None,
    owner_id: int | None = None,
    shown_name: str | None = None,
) -> JobRecord:
    """The job's row, made unless it is there."""
    if found := find(connection, name, work_item):
        return found
    if shown := shown_name or shown_if_other(name):
        shown = _free_name(connection, shown, name)
    connection.execute(
        server_of(connection).insert_if_absent(job).values(created_at=now()),
        {
            "key_hash": digest(name, work_item),
            "name": name,
            "shown_name": shown,
            "work_item": work_item,
            "owner_id": owner_id,
            "clearing": Clearing.NONE.value,
        },
    )
    made = find(connection, name, work_item)
    assert made
    return made


def _free_name(connection: Connection, shown: str, name: str) -> str:
    """Names that differ only in their secret are numbered, or reports would merge them."""
    numbered = (shown if number == 1 else f"{shown} ({number})" for number in count(1))
    return next(
        one for one in numbered if {job.name for job in shown_as(connection, one)} <= {name}
    )


def change(connection: Connection, /, id: int, **values: Any) -> None:
    connection.execute(update(job).where(job.c.id == id).values(values))


def lock(connection: Connection, ids: list[int]) -> None:
    """It waits for every start of these jobs that has drawn its id and not yet committed."""
    locked = select(job.c.id).where(among(job.c.id, ids)).order_by(job.c.id)
    connection.execute(locked.with_for_update(key_share=True))
