"""The record of who asked for what, when and why."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import Connection, insert

from etlmanage.db.types import now
from etlmanage.masking import mask
from etlmanage.store.tables import request
from etlmanage.values import MAX_MESSAGE, storable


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
