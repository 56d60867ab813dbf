"""Recording in the ledger what an attempt did: as it says itself or, after a kill, its receipt."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from sqlalchemy import Connection

from etlmanage.ledger import findings, increments, jobs, moves
from etlmanage.ledger.compare import UNRECORDED, Difference, compare
from etlmanage.ledger.redo import replays, taken_rows, waits
from etlmanage.ledger.runs import instances
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Action,
    Cause,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    InstanceRecord,
    InstanceStatus,
    Progress,
    Receipt,
    subtract_counts,
)


@frozen
class Entry:
    """One change that is ready to be made: at once, or with the end of a run."""

    name: str
    record: IncrementRecord
    """The increment as it was when the attempt began."""
    progress: Progress | None = None
    """What the attempt has committed by now."""
    apply: Callable[[Connection], bool]
    """Makes the change. Returns False if the attempt no longer holds the increment."""
    can_be_put_back: bool = False
    """Whether it is of a replay that `drop` may follow, should the target refuse it after all."""


def checkpoint(record: IncrementRecord, progress: Progress) -> Entry:
    apply = partial(moves.checkpoint, record=record, progress=progress)
    return Entry(name="checkpoint", record=record, progress=progress, apply=apply)


def finish(
    record: IncrementRecord, receipt: Receipt, reason: str | None, *, upserts: bool
) -> Entry:
    def apply(connection: Connection) -> bool:
        if not moves.finish(connection, record, receipt, reason):
            return False
        _follow_up_progress(connection, record, receipt.progress)
        _follow_up_finish(connection, record, receipt)
        if upserts:
            replays.redo_overtakers(connection, record, receipt)
        return True

    return Entry(name="finish", record=record, progress=receipt.progress, apply=apply)


def fail(record: IncrementRecord, message: str, progress: Progress | None = None) -> Entry:
    def apply(connection: Connection) -> bool:
        was_held = moves.fail(connection, record, message, progress)
        if was_held and progress:
            _follow_up_progress(connection, record, progress)
        return True  # if it was not held, the run was declared dead, which has failed it already

    return Entry(name="fail", record=record, progress=progress, apply=apply)


def drop(record: IncrementRecord, message: str) -> Entry:
    """Drop a replay or retraction that has committed nothing. The increment is as it was."""

    def apply(connection: Connection) -> bool:
        moves.drop(connection, record, message)
        return True

    return Entry(name="drop", record=record, apply=apply)


def roll_back(record: IncrementRecord, message: str) -> Entry:
    """Record that a finished attempt was undone with the rest of its atomic job."""

    def apply(connection: Connection) -> bool:
        may_be_cleaned_up = jobs.get(connection, record.job_id).clearing is Clearing.CLEANUP
        if may_be_cleaned_up and not record.is_loading:  # only a failed replay says so
            moves.fail(connection, record, message)
        else:
            moves.roll_back(connection, record, message)
        return True

    return Entry(name="roll back", record=record, apply=apply)


def settle(connection: Connection, as_read: IncrementRecord, receipt: Receipt) -> IncrementRecord:
    """Record what an attempt committed before it died, unless another has begun since `as_read`."""
    record = increments.get(connection, as_read.id, lock=True)
    assert record
    if record.epoch != as_read.epoch:
        return record
    differences = compare(record, receipt)
    if not differences & UNRECORDED:
        return record

    is_finished = Difference.FINISH_UNRECORDED in differences
    settled = moves.settle(connection, record, receipt, is_finished=is_finished)
    _follow_up_progress(connection, record, receipt.progress)
    if is_finished:
        _follow_up_finish(connection, record, receipt)

    if not receipt.instance_id:
        return settled
    already_counted = record.counts if record.action is Action.LOAD else {}
    new_counts = subtract_counts(receipt.progress.counts, already_counted)
    instances.credit(connection, receipt.instance_id, new_counts)
    if is_finished:
        is_own_increment = record.source_id is None and receipt.outcome is IncrementStatus.DONE
        _note_success(connection, receipt.instance_id, is_own_increment=is_own_increment)
        if jobs.get(connection, record.job_id).upserts:
            replays.redo_overtakers(connection, record, receipt)
    return settled


def confirm(connection: Connection, fenced: IncrementRecord, receipt: Receipt) -> None:
    """End the doubt about an increment that an operator closed, now that the target knows."""
    settle(connection, fenced, receipt)
    moves.end_doubt(connection, fenced)


def _follow_up_progress(
    connection: Connection, record: IncrementRecord, progress: Progress
) -> None:
    """Note the rows that it has taken from others, and mark the consumers of those as stale."""
    loser_ids = taken_rows.note_taken(connection, record.progress.evidence, progress.evidence)
    if loser_ids:
        waits.redo_overlapping(connection, loser_ids, Cause.LOST_ROWS)


def _follow_up_finish(connection: Connection, record: IncrementRecord, receipt: Receipt) -> None:
    """Mark the increments that must be done again because this one has finished.

    If it was itself done again, its findings are closed.
    """
    evidence = receipt.progress.evidence
    if record.cause is not Cause.RESET:  # in a reset, all others go too
        taken_rows.uncover(connection, record, evidence)

    was_done_again = record.action is not Action.LOAD or receipt.generation > 1
    if was_done_again:
        findings.close(
            connection,
            findings.c.family_id == record.family_id,
            findings.c.increment_id == record.id,
        )
        if isinstance(record.start, datetime):
            may_have_shrunk = receipt.shrink_generation == receipt.generation
            cause = Cause.LOST_ROWS if may_have_shrunk else Cause.AWAITED
            waits.redo_overlapping(connection, [record.id], cause)

    if evidence.lookback_us:
        waits.redo_lookback(connection, record, timedelta(microseconds=evidence.lookback_us))


def _note_success(connection: Connection, instance_id: int, *, is_own_increment: bool) -> None:
    """Correct the status of the runs whose last commit this was.

    That is the run that is this increment or, in an atomic job, all that shared the commit.
    """
    message = "It ended after its last commit, before it could say so."
    run = instances.get(connection, instance_id)
    shared_target = run.atomic_target if run else None

    def has_succeeded(run: InstanceRecord) -> bool:
        if shared_target:
            return run.atomic_target == shared_target
        return is_own_increment and run.id == instance_id

    while run and has_succeeded(run):
        instances.correct(connection, run, InstanceStatus.SUCCEEDED, message)
        run = instances.get(connection, run.parent_id) if run.parent_id else None
