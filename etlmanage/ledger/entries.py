"""What the ledger is told of an attempt: by the attempt itself or, after a kill, by its receipt."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from sqlalchemy import Connection

from etlmanage.ledger import findings, increments, jobs, moves
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.redo import replays, taken_rows, waits
from etlmanage.ledger.runs import instances
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    InstanceStatus,
    Move,
    Progress,
    Receipt,
    subtract_counts,
)


@frozen
class Entry:
    """One change that is ready to be made: at once, or with the end of a run."""

    name: str
    record: IncrementRecord
    """As the attempt began with it."""
    progress: Progress | None = None
    """What the attempt has committed by now."""
    apply: Callable[[Connection], bool]
    """False if the attempt no longer holds the increment."""
    can_be_put_back: bool = False
    """Whether it is of a replay that `drop` may follow, should the target refuse it after all."""


def checkpoint(record: IncrementRecord, progress: Progress) -> Entry:
    apply = partial(moves.checkpoint, record=record, progress=progress)
    return Entry(name="checkpoint", record=record, progress=progress, apply=apply)


def finish(
    record: IncrementRecord, receipt: Receipt, reason: str | None, *, upserts: bool
) -> Entry:
    def apply(connection: Connection) -> bool:
        finished = moves.finish(connection, record, receipt, reason)
        if finished:
            _follow(connection, record, receipt.progress, receipt)
        if finished and upserts:
            replays.redo_overtakers(connection, record, receipt)
        return finished

    return Entry(name="finish", record=record, progress=receipt.progress, apply=apply)


def fail(record: IncrementRecord, message: str, progress: Progress | None = None) -> Entry:
    def apply(connection: Connection) -> bool:
        if moves.fail(connection, record, message, progress) and progress:
            _follow(connection, record, progress)
        return True  # else a verdict of death has failed it already

    return Entry(name="fail", record=record, progress=progress, apply=apply)


def drop(record: IncrementRecord, message: str) -> Entry:
    """A replay or retraction has committed nothing, and the increment is as it was before."""

    def apply(connection: Connection) -> bool:
        moves.put_back(connection, Move.FINISH, record, message)
        return True

    return Entry(name="drop", record=record, apply=apply)


def settle(connection: Connection, seen: IncrementRecord, receipt: Receipt) -> IncrementRecord:
    """Take over what an attempt committed without living to tell, unless another has begun."""
    record = increments.get(connection, seen.id, lock=True)
    assert record
    if record.epoch != seen.epoch:
        return record
    differences, by = compare(record, receipt), receipt.instance_id
    is_finished = Difference.FINISH_UNHEARD in differences
    if not is_finished and Difference.CHECKPOINT_UNHEARD not in differences:
        return record
    settled = moves.settle(connection, record, receipt, is_finished=is_finished)
    _follow(connection, record, receipt.progress, receipt if is_finished else None)
    if by:
        known = record.counts if record.action is Action.LOAD else {}
        instances.credit(connection, by, subtract_counts(receipt.progress.counts, known))
    if by and is_finished:
        is_own = record.source_id is None and receipt.outcome is IncrementStatus.DONE
        _note_success(connection, by, is_own=is_own)
        if jobs.get(connection, record.job_id).upserts:
            replays.redo_overtakers(connection, record, receipt)
    return settled


def confirm(connection: Connection, fenced: IncrementRecord, receipt: Receipt) -> None:
    """End the doubt about an increment that an operator closed, now that the target knows."""
    settle(connection, fenced, receipt)
    moves.end_doubt(connection, fenced)


def _follow(
    connection: Connection,
    record: IncrementRecord,
    progress: Progress,
    finished: Receipt | None = None,
) -> None:
    """Mark those that must do their work again, now that the ledger has heard of this progress."""
    if losers := taken_rows.note_taken(connection, record.progress.evidence, progress.evidence):
        waits.redo_overlapping(connection, losers, Cause.LOST_ROWS)
    if finished:
        if record.cause is not Cause.RESET:  # all others go too
            taken_rows.uncover(connection, record, progress.evidence)
        is_again = record.action is not Action.LOAD or finished.generation > 1
        if is_again:
            about = (findings.c.family_id == record.family_id, findings.c.increment_id == record.id)
            findings.close(connection, *about)
        if is_again and isinstance(record.start, datetime):
            may_shrink = finished.shrink_generation == finished.generation
            cause = Cause.LOST_ROWS if may_shrink else Cause.AWAITED
            waits.redo_overlapping(connection, [record.id], cause)
        if lookback := progress.evidence.lookback_us:
            waits.redo_looked_back_at(connection, record, timedelta(microseconds=lookback))


def _note_success(connection: Connection, id: int, *, is_own: bool) -> None:
    """A run that is this increment has succeeded; so have those that shared its commit."""
    message = "It ended after its last commit, before it could say so."
    run = instances.get(connection, id)
    shared = run.atomic_target if run else None
    while run and (run.atomic_target == shared if shared else is_own and run.id == id):
        instances.correct(connection, run, InstanceStatus.SUCCEEDED, message)
        run = instances.get(connection, run.parent_id) if run.parent_id else None
