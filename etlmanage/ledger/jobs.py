"""Jobs: one row for each name and work item, steps included."""

from __future__ import annotations

from itertools import count
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, bindparam, func, or_, select, update

from etlmanage.db.types import now
from etlmanage.ledger.rows import among
from etlmanage.ledger.tables import job
from etlmanage.masking import shown_if_other
from etlmanage.records import Clearing, JobRecord
from etlmanage.servers import server_of
from etlmanage.values import digest

SHOWN_NAME = func.coalesce(job.c.shown_name, job.c.name)

_SELECT = select(*(job.c[name] for name in JobRecord.__dataclass_fields__))
_BY_KEY = _SELECT.where(job.c.key_hash == bindparam("key"))
_LOCK = _BY_KEY.with_for_update(key_share=True)  # FOR NO KEY UPDATE: foreign keys do not wait


def _record(row: RowMapping) -> JobRecord:
    values: dict[str, Any] = dict(row, clearing=Clearing(row["clearing"]))
    return JobRecord(**values)


def find(
    connection: Connection, name: str, work_item: str | None, *, lock: bool = False
) -> JobRecord | None:
    """With `lock`, no other instance of this job can start until the transaction ends."""
    found = connection.execute(_LOCK if lock else _BY_KEY, {"key": digest(name, work_item)})
    row = found.mappings().first()
    return _record(row) if row else None


def get(connection: Connection, id: int) -> JobRecord:
    return where(connection, job.c.id == id)[0]


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[JobRecord]:
    found = connection.execute(_SELECT.where(*conditions).order_by(job.c.id))
    return [_record(row) for row in found.mappings()]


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


def ids_with_steps(connection: Connection, name: str, work_item: str | None) -> list[int]:
    """The same, under one work item or each, without the cost of a record for every partition."""
    found = connection.execute(select(job.c.id, job.c.name, job.c.work_item).where(_under(name)))
    return [id for id, one, item in found if _is_under(one, name) and work_item in (None, item)]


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


def await_starts(connection: Connection, ids: list[int]) -> None:
    """Wait for every start of these jobs that has drawn its id and not yet committed."""
    locked = select(job.c.id).where(among(job.c.id, ids)).order_by(job.c.id)
    connection.execute(locked.with_for_update(key_share=True))
