"""The record of who asked for what, when and why."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import groupby

from sqlalchemy import Connection, insert, select

from etlmanage.db.types import now
from etlmanage.ledger.schema.tables import request
from etlmanage.model.limits import MAX_MESSAGE, storable
from etlmanage.model.records import IncrementRecord
from etlmanage.secrets.masking import mask


def add(
    connection: Connection,
    job_id: int,
    action: str,
    by: str,
    reason: str | None,
    *,
    increment_ids: Iterable[int | None] = (None,),
    instance_id: int | None = None,
) -> None:
    """One row for each increment; one row in all if the request is about none."""
    reason = reason and storable(mask(reason), MAX_MESSAGE)
    rows = [{"increment_id": id} for id in increment_ids]
    shared = {"job_id": job_id, "action": action, "instance_id": instance_id, "reason": reason}
    if rows:
        values = insert(request).values(requested_at=now(), requested_by=by[:512], **shared)
        connection.execute(values, rows)


def has(connection: Connection, job_id: int, action: str, instance_ids: Collection[int]) -> bool:
    """Whether someone has asked for that about one of these instances."""
    c = request.c
    asked = select(c.instance_id).where(c.job_id == job_id, c.action == action)
    return any(id in instance_ids for id in connection.scalars(asked).all())


def about(
    connection: Connection,
    records: Iterable[IncrementRecord],
    action: str,
    by: str,
    reason: str | None,
) -> None:
    for job_id, group in groupby(records, key=lambda record: record.job_id):
        add(connection, job_id, action, by, reason, increment_ids=[one.id for one in group])
