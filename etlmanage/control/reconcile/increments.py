"""Bringing one increment in line with its receipt: adding, finishing, reopening or renumbering."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from sqlalchemy import Connection, select, update

from etlmanage.db.statements import flush
from etlmanage.db.types import now
from etlmanage.ledger import increments, jobs, moves, new_increments
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.entries import settle
from etlmanage.ledger.ids import next_id
from etlmanage.ledger.rows import evidence_values
from etlmanage.ledger.schema import tables
from etlmanage.model.evidence import Evidence
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Progress,
    Receipt,
    RedoRequest,
)

FOUND_UNFINISHED = "Found unfinished by reconcile."
_RESTORED = RedoRequest(cause=Cause.RESTORED, reason="The target was restored to before this.")


def believed_in_target(connection: Connection, family_id: int) -> list[IncrementRecord]:
    """Read the increments of which the ledger believes that a finish is in the target."""
    c = tables.increment.c
    is_restored = c.cause.in_([Cause.RESTORED.value, Cause.MEND_AGAIN.value])
    is_believed = c.receipted_at.is_not(None) | is_restored
    return increments.where(connection, c.family_id == family_id, is_believed)


def add_from_receipt(
    connection: Connection, job: JobRecord, source_id: int | None, receipt: Receipt
) -> None:
    """Add the increment under its old id. Raises IntegrityError if another has its key."""
    values = {
        **moves.finished_values(receipt),
        "epoch": receipt.epoch,
        "attempts": max(receipt.generation, 1),
    }
    if receipt.outcome:
        values["status"] = receipt.outcome.value
        set_to_now = ("ended_at", "receipted_at")
    else:
        values.update(status=moves.FAILED, in_doubt=True, contested=True, message=FOUND_UNFINISHED)
        set_to_now = ("ended_at", "open_since")
    new_increments.add(
        connection, job, source_id, receipt.piece, values, *set_to_now, id=receipt.increment_id
    )
    flush(connection)  # so that the error comes here


def align(
    connection: Connection, record: IncrementRecord, receipt: Receipt | None
) -> Literal["finished", "reopened"] | None:
    """Change an increment to agree with its receipt, or with having none.

    Returns the field of `Reconciled` that counts this change, if one does.
    """
    differences = compare(record, receipt)
    if receipt and Difference.LATER_ATTEMPT in differences:
        _force_change(connection, record.id, epoch=receipt.epoch)
        record = replace(record, epoch=receipt.epoch)
    if receipt and Difference.FINISH_UNRECORDED in differences:
        settle(connection, record, replace(receipt, instance_id=None))
        return "finished"
    if Difference.FINISH_LOST in differences:
        is_reopened = _redo_lost_finish(connection, record, receipt)
        return "reopened" if is_reopened else None
    if record.is_open:
        _force_change(connection, record.id, in_doubt=True)  # so the next run reads its receipt
    return None


def _redo_lost_finish(
    connection: Connection, record: IncrementRecord, receipt: Receipt | None
) -> bool:
    """Have the next run do again the last finish, which the target lacks.

    Returns whether the increment was queued for that.
    """
    if receipt is None and record.is_closed and record.progress.evidence.only_deletes:
        _force_change(connection, record.id, receipted_at=None)  # the next run deletes them again
        return False
    _force_change(connection, record.id, in_doubt=True, receipted_at=None, open_since=now())
    has_earlier_finish = receipt is not None and receipt.outcome is not None
    is_retraction = record.action is Action.RETRACT if record.is_open else record.retracted

    if not has_earlier_finish and not is_retraction:
        if (record.prior_status or record.status) is not IncrementStatus.DONE:
            return False  # it was skipped, which the next run notes in the target again
        progress = receipt.progress if receipt else Progress()
        moves.reopen(connection, record, progress, _RESTORED)
        return True
    if record.is_open:
        if not has_earlier_finish:  # so that cancelling cannot say "done" of what is not there
            _force_change(connection, record.id, prior_status=moves.SKIPPED)
        return False
    if receipt and (has_earlier_finish or receipt.progress.is_checkpoint):
        moves.queue(connection, record, _request_to_redo(connection, record, receipt))
        return True
    return False


def _request_to_redo(
    connection: Connection, record: IncrementRecord, receipt: Receipt
) -> RedoRequest:
    """Make the retraction, replay or mending that leads from the receipt to the closed `record`."""
    redo = replace(
        _RESTORED,
        action=Action.RETRACT if record.retracted else Action.REPLAY,
        allow_shrink=record.shrink_generation > receipt.generation,
        keep_rows=record.keep_rows,
    )
    must_keep_rows = receipt.outcome and not record.retracted and not redo.allow_shrink
    if must_keep_rows and _needs_mending(connection, record, receipt):
        return replace(redo, cause=Cause.MEND_AGAIN)
    return redo


def _needs_mending(connection: Connection, record: IncrementRecord, receipt: Receipt) -> bool:
    """Whether the target lacks only a mending, or a mending kept rows that a replay would drop."""
    # A mending that was refused leaves its cause too, but only a finish ends `tried_rows`.
    was_mended = record.cause is Cause.MEND and record.tried_rows is None
    if was_mended and record.generation == receipt.generation + 1:
        return True
    evidence = record.progress.evidence
    keyed_tables = {name.lower() for name in jobs.get(connection, record.job_id).keyed_tables}
    return evidence.kept > 0 and not keyed_tables.issuperset(evidence.copied)


def replace_evidence(connection: Connection, id: int, evidence: Evidence) -> None:
    _force_change(connection, id, **evidence_values(evidence))


def renumber(connection: Connection, old_id: int, family_id: int) -> None:
    """Give a fresh id to an increment whose old one is in no output, and to what refers to it."""
    increment = tables.increment.c
    instance = tables.instance.c
    job = tables.job.c
    request = tables.request.c
    new_id = next_id(connection)
    reason = f"It was increment {old_id} before a reconcile."
    _force_change(connection, old_id, id=new_id, cause=None, reason=reason)
    family = select(job.id).where((job.id == family_id) | (job.owner_id == family_id))
    has_no_receipt = increment.receipted_at.is_(None) & ~increment.in_doubt
    references = [
        (increment.scope_id, increment.family_id == family_id),
        (increment.upstream_id, has_no_receipt),
        (instance.origin_id, instance.job_id.in_(family)),
        (request.increment_id, request.job_id.in_(family)),
    ]
    for column, condition in references:
        referring = update(column.table).where(column == old_id, condition)
        connection.execute(referring.values({column: new_id}))


def _force_change(connection: Connection, increment_id: int, **values: Any) -> None:
    """Change an increment whatever its status and epoch, which a `Move` would check."""
    table = tables.increment
    connection.execute(update(table).where(table.c.id == increment_id).values(values))
