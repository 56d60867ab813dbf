"""Bringing a job's runs in line with its increments: which are left to resume, and which not."""

from __future__ import annotations

from uuid import uuid4

from sqlalchemy import Connection, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import increments, sources
from etlmanage.ledger.ids import next_id
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema.tables import increment, instance
from etlmanage.model.records import DEAD_CODE, UNKNOWN_WORK, IncrementRecord, InstanceStatus


def reopen_unfinished_runs(connection: Connection, job_id: int, added_ids: set[int]) -> None:
    """Give all unfinished work without a source an unresolved run, through which it is resumed.

    `added_ids` are the increments that the ledger has just been given from their receipts.
    """
    has_sources = bool(sources.of_job(connection, job_id))
    without_source = increments.where(
        connection, increments.c.family_id == job_id, increments.NO_SOURCE
    )
    parts_by_origin: dict[int, list[IncrementRecord]] = {}
    for part in without_source:
        parts_by_origin.setdefault(part.piece.scope_id or 0, []).append(part)

    for origin_id, parts in parts_by_origin.items():
        # A run's own increment commits last, so steps without it are those of a failed run.
        has_only_steps = not any(part.id == origin_id or part.retracted for part in parts)
        seems_cut_short = has_only_steps and any(part.id in added_ids for part in parts)
        has_failed = any(part.is_loading for part in parts) or (seems_cut_short and not has_sources)
        params_hash = parts[0].piece.params_hash
        if has_failed:
            _ensure_unresolved_run(connection, job_id, origin_id, params_hash, in_doubt=False)
        elif seems_cut_short and origin_id == max(parts_by_origin):
            # A job with a source has no such increment. Its latest run may have ended either way.
            _ensure_unresolved_run(connection, job_id, origin_id, params_hash, in_doubt=True)


def _ensure_unresolved_run(
    connection: Connection, job_id: int, origin_id: int, params_hash: str | None, *, in_doubt: bool
) -> None:
    """Add a dead run for this work, unless one is open. If `in_doubt`, it may have succeeded."""
    open_run = select(instance.c.id).where(
        instance.c.job_id == job_id,
        instance.c.origin_id == origin_id,
        instance.c.params_hash == params_hash,
        instances.OPEN,
    )
    if connection.scalar(open_run.limit(1)):
        return
    id = next_id(connection)
    guid = str(uuid4())
    verdict = "could not tell to have finished" if in_doubt else "found unfinished in the target"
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
        "message": f"Stands for run {origin_id}, which reconcile {verdict}.",
        "tokens_hash": UNKNOWN_WORK if in_doubt else None,
    }
    statement = insert(instance).values(started_at=now(), ended_at=now(), open_since=now())
    connection.execute(statement, row)


def close_finished_runs(connection: Connection, family_id: int) -> None:
    """Close the runs that nothing may resume.

    Their own increment is finished in the target, or they are another job's, whose origin's id has
    turned out to be an increment of this one.
    """
    is_other_job_or_finished = (instance.c.job_id != family_id) | increment.c.open_since.is_(None)
    origin = select(increment.c.id).where(
        increment.c.id == instance.c.origin_id,
        increment.c.family_id == family_id,
        is_other_job_or_finished,
    )
    unresumable = update(instance).where(instances.OPEN, ~instances.RUNNING, origin.exists())
    connection.execute(unresumable.values(open_since=None))
