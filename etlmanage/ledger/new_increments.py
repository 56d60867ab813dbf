"""Adding increments to the ledger. moves.py changes them afterwards."""

from __future__ import annotations

from functools import cache
from typing import Any

from sqlalchemy import Connection, insert

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import events
from etlmanage.ledger.ids import next_id
from etlmanage.ledger.moves import DONE, QUEUED, RUNNING, SKIPPED
from etlmanage.ledger.rows import Values, bound_values, evidence_text, ledger_piece, ledger_progress
from etlmanage.ledger.schema.tables import increment
from etlmanage.model.evidence import Evidence
from etlmanage.model.records import (
    Action,
    IncrementRecord,
    JobRecord,
    Piece,
    Progress,
    SourceRecord,
)


@cache
def _insert(set_to_now: tuple[str, ...]) -> Statement:
    times = dict.fromkeys(("created_at", *set_to_now), now())
    return Statement(lambda: insert(increment).values(times))


def add(
    connection: Connection,
    job: JobRecord,
    source_id: int | None,
    piece: Piece,
    values: Values,
    *set_to_now: str,
    id: int | None = None,
) -> int:
    """Add a line to the ledger, and return its id. The statement may wait to be sent."""
    id = id or next_id(connection)
    row: Values = {
        "id": id,
        "epoch": id,
        "job_id": job.id,
        "family_id": job.family_id,
        "action": Action.LOAD.value,
        **bound_values("start", piece.start),
        **bound_values("end", piece.end),
        **ledger_piece(piece),
    }
    if source_id is not None:
        row["source_id"] = source_id
    if piece.stem:
        row["stem_start"], row["stem_end"] = piece.stem
    _insert(set_to_now).send(connection, row | values)
    return id


def claim_new(
    connection: Connection,
    job: JobRecord,
    source: SourceRecord | None,
    piece: Piece,
    *,
    instance_id: int,
    in_doubt: bool,
    id: int | None = None,
) -> IncrementRecord:
    """Add an increment whose first attempt begins now."""
    epoch = next_id(connection)
    claim: Values = {"epoch": epoch, "instance_id": instance_id, "in_doubt": in_doubt}
    record = new_record(job, source, piece, id=id or epoch, **claim)
    values = {**claim, "status": RUNNING, "attempts": 1}
    add(connection, job, record.source_id, piece, values, "started_at", "open_since", id=record.id)
    events.note_increment(connection, job.id, record.id, status=RUNNING, instance_id=instance_id)
    return record


def new_record(
    job: JobRecord, source: SourceRecord | None, piece: Piece, **fields: Any
) -> IncrementRecord:
    """The record of an increment that is not in the ledger yet."""
    return IncrementRecord(
        job_id=job.id,
        family_id=job.family_id,
        job=job.name,
        work_item=job.work_item,
        source_id=source.id if source else None,
        source=source.name if source else None,
        piece=piece,
        **fields,
    )


def add_done(
    connection: Connection,
    job: JobRecord,
    piece: Piece,
    progress: Progress,
    *,
    id: int,
    instance_id: int,
) -> None:
    """Add the increment that a run without source or target is, in one go as the run ends."""
    values = {name: value for name, value in ledger_progress(progress).items() if value}
    # Consumers wait for a job's start. They may have passed the id of a step.
    epoch = next_id(connection) if job.owner_id else instance_id
    values.update(status=DONE, instance_id=instance_id, epoch=epoch, attempts=1, generation=1)
    add(connection, job, None, piece, values, "ended_at", id=id)
    for status in (RUNNING, DONE):
        events.note_increment(connection, job.id, id, status=status, instance_id=instance_id)


def add_backfill(
    connection: Connection, job: JobRecord, source_id: int, piece: Piece, reason: str | None
) -> int:
    """Add a window that was never loaded, as the replay of a skipped one."""
    values = {
        "status": QUEUED,
        "action": Action.REPLAY.value,
        "prior_status": SKIPPED,
        "reason": reason,
    }
    return add(connection, job, source_id, piece, values, "open_since")


def add_skipped(
    connection: Connection, job: JobRecord, source_id: int, piece: Piece, reason: str
) -> int:
    """Add the stretch that a mark has been set past, as a skipped window.

    It is in doubt where there is a target, so that the next run notes the skip there too.
    """
    in_doubt = job.target is not None
    values = {
        "status": SKIPPED,
        "reason": reason,
        "in_doubt": in_doubt,
        "evidence": evidence_text(Evidence(is_marked=True)),
    }
    set_to_now = ["open_since"] if in_doubt else []
    return add(connection, job, source_id, piece, values, *set_to_now)
