"""The writes of `reconcile`, other than changes of status."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, insert, select, update

from etlmanage.db.statements import flush
from etlmanage.db.types import now
from etlmanage.ledger import increments, moves
from etlmanage.ledger.ids import next_id
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema.tables import increment, instance, job, request, source
from etlmanage.model.records import (
    DEAD_CODE,
    UNKNOWN_WORK,
    Cause,
    IncrementRecord,
    InstanceStatus,
    JobRecord,
    Order,
    Piece,
    Receipt,
    SourceKind,
)

c = increment.c
RESTORED = Order(cause=Cause.RESTORED, reason="The target was restored to before this.")
_LOST = "Found unfinished by reconcile."


def overrule(connection: Connection, of: int, **values: Any) -> None:
    """Change an increment whatever its status and epoch, which a `Move` would check."""
    connection.execute(update(increment).where(c.id == of).values(values))


def add(connection: Connection, job: JobRecord, source_id: int | None, receipt: Receipt) -> None:
    values = {
        **moves.finished_values(receipt),
        "epoch": receipt.epoch,
        "attempts": max(receipt.generation, 1),
    }
    if receipt.outcome:
        values["status"], times = receipt.outcome.value, ("ended_at", "receipted_at")
    else:
        values.update(status=moves.FAILED, in_doubt=True, contested=True, message=_LOST)
        times = ("ended_at", "open_since")
    moves.add(connection, job, source_id, receipt.piece, values, *times, id=receipt.increment_id)
    flush(connection)  # its key may be taken


def add_gap(connection: Connection, job: JobRecord, source_id: int, piece: Piece) -> None:
    moves.add(
        connection, job, source_id, piece, {"status": moves.QUEUED, "reason": _LOST}, "open_since"
    )


def once_in_target(connection: Connection, family_id: int) -> list[IncrementRecord]:
    """The increments of which the ledger believes that a finish is in the target."""
    is_restored = c.cause.in_([Cause.RESTORED.value, Cause.MEND_AGAIN.value])
    believed = c.receipted_at.is_not(None) | is_restored
    return increments.where(connection, c.family_id == family_id, believed)


def renumber(connection: Connection, id: int, family_id: int) -> None:
    """Give a fresh id to an increment whose old one is in no output."""
    new = next_id(connection)
    family = select(job.c.id).where((job.c.id == family_id) | (job.c.owner_id == family_id))
    overrule(
        connection, id, id=new, cause=None, reason=f"It was increment {id} before a reconcile."
    )
    untargeted = c.receipted_at.is_(None) & ~c.in_doubt
    for column, whose in (
        (c.scope_id, c.family_id == family_id),
        (c.upstream_id, untargeted),
        (instance.c.origin_id, instance.c.job_id.in_(family)),
        (request.c.increment_id, request.c.job_id.in_(family)),
    ):
        connection.execute(update(column.table).where(column == id, whose).values({column: new}))


def reopen_run(
    connection: Connection, job_id: int, origin_id: int, params_hash: str | None, *, in_doubt: bool
) -> None:
    """See that an unresolved run stands for this work, which if `in_doubt` may have succeeded."""
    found = "could not tell to have finished" if in_doubt else "found unfinished in the target"
    i = instance.c
    mine = (i.job_id == job_id, i.origin_id == origin_id, i.params_hash == params_hash)
    if connection.scalar(select(i.id).where(*mine, instances.OPEN).limit(1)):
        return
    id, guid = next_id(connection), str(uuid4())
    run = insert(instance).values(started_at=now(), ended_at=now(), open_since=now())
    row = {
        "id": id,
        "guid": guid,
        "root_id": id,
        "root_guid": guid,
        "job_id": job_id,
        "origin_id": origin_id,
        "params_hash": params_hash,
        "status": InstanceStatus.DEAD.value,
        "return_code": DEAD_CODE,
        "message": f"Stands for run {origin_id}, which reconcile {found}.",
        "tokens_hash": UNKNOWN_WORK if in_doubt else None,
    }
    connection.execute(run, row)


def close_runs(connection: Connection, family_id: int) -> None:
    """Nothing may resume a run that the target shows as finished, or whose id is this job's."""
    i = instance.c
    over = (i.job_id != family_id) | c.open_since.is_(None)
    origin = select(c.id).where(c.id == i.origin_id, c.family_id == family_id, over).exists()
    closed = update(instance).where(instances.OPEN, ~instances.RUNNING, origin)
    connection.execute(closed.values(open_since=None))


def rescan_upstreams(connection: Connection) -> None:
    connection.execute(
        update(source)
        .where(source.c.kind == SourceKind.UPSTREAM.value)
        .values(scan_from=0, wait_for=None)
    )
