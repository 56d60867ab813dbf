"""The writes of `reconcile`, which overrule the ledger and so are no ordinary moves."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, insert, select, update

from etlmanage.db.types import now
from etlmanage.records import (
    DEAD_CODE,
    Action,
    InstanceStatus,
    JobRecord,
    Piece,
    Progress,
    Receipt,
    SourceKind,
)
from etlmanage.store import instances, moves
from etlmanage.store.ids import next_id
from etlmanage.store.rows import progress_values
from etlmanage.store.tables import increment, instance, source

c = increment.c
_LOST = "Found unfinished by reconcile."


def _set(connection: Connection, of: int, **values: Any) -> None:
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


def add_gap(connection: Connection, job: JobRecord, source_id: int, piece: Piece) -> None:
    moves.add(
        connection, job, source_id, piece, {"status": moves.QUEUED, "reason": _LOST}, "open_since"
    )


def raise_epoch(connection: Connection, id: int, epoch: int) -> None:
    _set(connection, id, epoch=epoch)


def doubt(connection: Connection, id: int) -> None:
    _set(connection, id, in_doubt=True, receipted_at=None, open_since=now())


def reopen(connection: Connection, id: int, progress: Progress) -> None:
    """The generation stays, so that consumers take it again once it is loaded."""
    _set(
        connection,
        id,
        status=moves.QUEUED,
        action=Action.LOAD.value,
        prior_status=None,
        reason="The target was restored to before this.",
        **progress_values(progress),
    )


def renumber(connection: Connection, id: int) -> None:
    new = next_id(connection)
    _set(connection, id, id=new, reason=f"It was increment {id} before a reconcile.")
    connection.execute(update(increment).where(c.id == new, c.scope_id == id).values(scope_id=new))
    connection.execute(
        update(increment)
        .where(c.upstream_id == id, c.receipted_at.is_(None), ~c.in_doubt)
        .values(upstream_id=new)
    )


def reopen_run(
    connection: Connection,
    job_id: int,
    origin_id: int,
    params_hash: str | None,
    *,
    unless_known: bool,
) -> None:
    """See that an unresolved run stands for this work. With `unless_known`, any run will do."""
    i = instance.c
    mine = select(i.id).where(
        i.job_id == job_id, i.origin_id == origin_id, i.params_hash == params_hash
    )
    if connection.scalar((mine if unless_known else mine.where(instances.OPEN)).limit(1)):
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
        "message": f"Stands for run {origin_id}, which reconcile found unfinished in the target.",
    }
    connection.execute(run, row)


def close_foreign_runs(connection: Connection, family_id: int) -> None:
    """A run of another job must not resume under an id that is now one of this job's increments."""
    i = instance.c
    taken = select(c.id).where(c.id == i.origin_id, c.family_id == family_id).exists()
    foreign = update(instance).where(
        instances.OPEN, ~instances.RUNNING, i.job_id != family_id, taken
    )
    connection.execute(foreign.values(open_since=None))


def rescan_upstreams(connection: Connection) -> None:
    connection.execute(
        update(source).where(source.c.kind == SourceKind.UPSTREAM.value).values(scan_from=0)
    )
