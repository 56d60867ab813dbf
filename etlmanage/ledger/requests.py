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

c = request.c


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
    """Record a request: one row for each increment, or one in all if it is about none."""
    if reason:
        reason = storable(mask(reason), MAX_MESSAGE)
    rows = [{"increment_id": id} for id in increment_ids]
    if not rows:
        return
    statement = insert(request).values(
        job_id=job_id,
        action=action,
        instance_id=instance_id,
        reason=reason,
        requested_by=by[:512],
        requested_at=now(),
    )
    connection.execute(statement, rows)


def has(connection: Connection, job_id: int, action: str, instance_ids: Collection[int]) -> bool:
    """Whether someone has asked for that action about one of these instances."""
    query = select(c.instance_id).where(c.job_id == job_id, c.action == action)
    return any(id in instance_ids for id in connection.scalars(query).all())


def about(
    connection: Connection,
    records: Iterable[IncrementRecord],
    action: str,
    by: str,
    reason: str | None,
) -> None:
    """Record a request about these increments, which may be of several jobs."""
    for job_id, of_job in groupby(records, key=lambda record: record.job_id):
        ids = [record.id for record in of_job]
        add(connection, job_id, action, by=by, reason=reason, increment_ids=ids)
