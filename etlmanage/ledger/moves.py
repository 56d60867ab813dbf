"""Changing the ledger. Each change is one `Move`: an update on condition of status and epoch."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from sqlalchemy import Connection, bindparam, case, insert, or_, select, update

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import events, increments, sources
from etlmanage.ledger.ids import next_id
from etlmanage.ledger.rows import Values, evidence_text, ledger_piece, ledger_progress
from etlmanage.ledger.schema.tables import attempt, increment
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Move,
    Progress,
    Receipt,
    RedoRequest,
)
from etlmanage.servers import server_of

c = increment.c

# Plain text, as a `Statement` hands its values to the driver.
RUNNING = IncrementStatus.RUNNING.value
DONE = IncrementStatus.DONE.value
FAILED = IncrementStatus.FAILED.value
QUEUED = IncrementStatus.QUEUED.value
SKIPPED = IncrementStatus.SKIPPED.value

_CLOSED = {"open_since": None, "in_doubt": False, "contested": False, "prior_status": None}
"""The values of an increment about which no run has to do anything."""
_MOVES_WITH_EVENT = (Move.CLAIM, Move.FINISH, Move.FAIL, Move.RELEASE, Move.SETTLE, Move.SKIP)
_ATTEMPT_COLUMNS = ("epoch", "instance_id", "started_at", "ended_at", "message")


@cache
def _update(move: Move, set_to_now: tuple[str, ...], *, closes: bool) -> Statement:
    may_start = or_(*(c.status == status for status in move.from_statuses))
    is_as_read = (c.id == bindparam("wanted_id"), c.epoch == bindparam("wanted_epoch"), may_start)
    values: Values = dict.fromkeys(set_to_now, now())
    if closes:  # unless it has become stale, which a run has yet to act on
        values["open_since"] = case((c.stale.is_not(None), c.open_since))
    return Statement(lambda: update(increment).where(*is_as_read).values(values))


def _move(
    connection: Connection,
    move: Move,
    record: IncrementRecord,
    values: Values,
    *,
    set_to_now: tuple[str, ...] = (),
) -> bool:
    """Make one move. Returns False if the increment is no longer as `record` has it."""
    parameters = {**values, "wanted_id": record.id, "wanted_epoch": record.epoch}
    closes = "open_since" in parameters  # only `_CLOSED` has it
    if closes:
        del parameters["open_since"]
    if not _update(move, set_to_now, closes=closes).send(connection, parameters).changed:
        return False

    if "status" in values and move in _MOVES_WITH_EVENT:
        events.note_increment(
            connection,
            record.job_id,
            record.id,
            status=values["status"],
            instance_id=values.get("instance_id", record.instance_id),
            message=values.get("message") or values.get("reason"),
        )
    if move is not Move.FINISH and _is_for_consumers(record, values):
        sources.offer_again(connection, record)
    return True


def _is_for_consumers(record: IncrementRecord, values: Values) -> bool:
    """Whether these values make it one that consumers take: done, or retracted."""
    status = values.get("status")
    if status == SKIPPED:
        return bool(values.get("retracted", record.retracted))
    return status == DONE


# The moves of an attempt.


def claim(
    connection: Connection, record: IncrementRecord, instance_id: int, *, in_doubt: bool
) -> IncrementRecord | None:
    """Begin the next attempt. `record` must have been read under lock. None if it is not open."""
    if not record.is_open:
        return None
    if record.attempts:
        _archive_latest_attempt(connection, record.id)
    changes: Values = {
        "epoch": next_id(connection),
        "instance_id": instance_id,
        "attempts": record.attempts + 1,
        "in_doubt": in_doubt,
    }
    values = {**changes, "status": RUNNING, "ended_at": None, "message": None}
    if not _move(connection, Move.CLAIM, record, values, set_to_now=("started_at",)):
        return None
    return replace(record, status=IncrementStatus.RUNNING, **changes)


def _archive_latest_attempt(connection: Connection, id: int) -> None:
    latest = select(c.id, c.attempts, *(c[name] for name in _ATTEMPT_COLUMNS)).where(c.id == id)
    columns = ["increment_id", "attempt", *_ATTEMPT_COLUMNS]
    connection.execute(insert(attempt).from_select(columns, latest))


def hand_over(connection: Connection, record: IncrementRecord, worker_id: int) -> bool:
    """Pass a running attempt from the instance that claimed it to the one that will work on it."""
    current = increments.get(connection, record.id, lock=True)
    if current is None or current.instance_id not in (record.instance_id, worker_id):
        return False
    return _move(connection, Move.HAND_OVER, record, {"instance_id": worker_id})


def checkpoint(connection: Connection, record: IncrementRecord, progress: Progress) -> bool:
    values = {**ledger_piece(record.piece), **ledger_progress(progress)}
    return _move(connection, Move.CHECKPOINT, record, values)


def finished_values(receipt: Receipt) -> Values:
    """What the ledger takes over from the receipt of a finished increment."""
    piece = receipt.piece
    values: Values = {}
    content = (piece.file_path, piece.upstream_id, piece.content_hash)
    may_have_changed = any(part is not None for part in content)
    # A retraction reads nothing, so it must not set back what the consumer has seen.
    if may_have_changed and not receipt.retracted:
        values.update(ledger_piece(piece))
    values.update(
        ledger_progress(receipt.progress),
        generation=receipt.generation,
        shrink_generation=receipt.shrink_generation,
        retracted=receipt.retracted,
    )
    return values


def finish(
    connection: Connection, record: IncrementRecord, receipt: Receipt, reason: str | None = None
) -> bool:
    values = {**finished_values(receipt), **_CLOSED, "status": str(receipt.outcome)}
    if reason:
        values.update(reason=reason, cause=None)
    set_to_now = ("ended_at", "receipted_at") if record.in_doubt else ("ended_at",)
    return _move(connection, Move.FINISH, record, values, set_to_now=set_to_now)


def drop(connection: Connection, record: IncrementRecord, message: str) -> bool:
    """End a replay or retraction whose attempt knows that it has committed nothing."""
    values = {**_as_before_the_request(record), **_CLOSED, "message": message}
    return _move(connection, Move.FINISH, record, values, set_to_now=("ended_at",))


def fail(
    connection: Connection,
    record: IncrementRecord,
    message: str,
    progress: Progress | None = None,
    *,
    contested: bool | None = None,
) -> bool:
    """End an attempt as failed. Where `progress` or `contested` is None, it stays as it is."""
    message = server_of(connection).control.storable(connection, message)
    values: Values = {"status": FAILED, "message": message}
    if progress:
        values.update(ledger_progress(progress))
    if contested is not None:
        values["contested"] = contested
    return _move(connection, Move.FAIL, record, values, set_to_now=("ended_at",))


def fail_all(connection: Connection, instance_id: int, message: str, *, contested: bool) -> None:
    """Fail the increments that an instance still held when it ended, which frees them."""
    held = select(c.id).where(c.instance_id == instance_id, c.status == RUNNING).with_for_update()
    for record in increments.by_ids(connection, connection.scalars(held).all()):
        fail(connection, record, message, contested=contested or record.contested)


def queue_cut_short(connection: Connection, instance_ids: list[int]) -> None:
    """Queue the loads of sources that a skip has cut short. They keep their count of attempts."""
    for record in increments.worked_on_by(connection, instance_ids):
        has_failed = record.status is IncrementStatus.FAILED
        is_cut_short = has_failed and record.instance_id in instance_ids
        # A replay stays failed: cleanup= may have taken its output away.
        if is_cut_short and record.source_id and record.is_loading:
            _move(connection, Move.QUEUE, record, {"status": QUEUED})


def release(connection: Connection, id: int, instance_id: int) -> bool:
    """Give back an increment on which no work was done. It does not count as an attempt."""
    record = increments.get(connection, id, lock=True)
    if record is None or record.instance_id != instance_id:
        return False
    values = {"status": QUEUED, "attempts": record.attempts - 1, "message": "Not entered."}
    return _move(connection, Move.RELEASE, record, values, set_to_now=("ended_at",))


def roll_back(connection: Connection, record: IncrementRecord, message: str) -> bool:
    """Queue an increment whose finished attempt was undone with the rest of an atomic job."""
    values = {"status": QUEUED, "message": message}
    return _move(connection, Move.RELEASE, record, values, set_to_now=("ended_at",))


# The moves of a request.


def queue(connection: Connection, record: IncrementRecord, request: RedoRequest) -> bool:
    """Ask for a replay or retraction, in place of any that is waiting."""
    never_finished = record.is_loading or record.is_abandoned
    is_failed_replay = record.status is IncrementStatus.FAILED and not never_finished
    waits_for_lost_rows = record.is_open and record.cause is Cause.LOST_ROWS
    prior_status = record.prior_status if record.is_open else record.status
    values: Values = {
        # A failed replay stays failed: cleanup= may have taken its output away.
        "status": FAILED if is_failed_replay else QUEUED,
        "action": request.action.value,
        "prior_status": str(prior_status or IncrementStatus.SKIPPED),
        # An unfinished load that turns out to have finished is left alone.
        "queued_epoch": 0 if never_finished else record.epoch,
        "allow_shrink": request.allow_shrink or waits_for_lost_rows,
        "keep_rows": request.keep_rows,
        "reason": request.reason,
        "cause": request.cause.value if request.cause else None,
    }
    if request.upstream_seen is not None:
        values["upstream_seen"] = request.upstream_seen
    return _move(connection, Move.QUEUE, record, values, set_to_now=("open_since",))


def put_back(connection: Connection, record: IncrementRecord) -> bool:
    """Cancel a waiting replay or retraction, so that the increment is as it was before."""
    values = {**_as_before_the_request(record), **_closed_unless_in_doubt(record)}
    return _move(connection, Move.CANCEL, record, values)


def _as_before_the_request(record: IncrementRecord) -> Values:
    return {"status": str(record.prior_status), "action": Action.LOAD.value}


def _closed_unless_in_doubt(record: IncrementRecord) -> Values:
    return {"prior_status": None} if record.in_doubt else dict(_CLOSED)


def skip(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    values = {"status": SKIPPED, "reason": reason, "cause": None, **_closed_unless_in_doubt(record)}
    return _move(connection, Move.SKIP, record, values)


def pass_by_mark(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    """Skip an open window because the mark is set past it."""
    evidence = evidence_text(replace(record.progress.evidence, is_marked=True))
    connection.execute(update(increment).where(c.id == record.id).values(evidence=evidence))
    return skip(connection, record, reason)


def clear_stale(connection: Connection, record: IncrementRecord) -> None:
    """Mark it as no longer stale, unless it has got another cause since it was read."""
    has_same_cause = (c.id == record.id, c.stale == str(record.stale))
    stays_open = c.in_doubt | c.status.not_in((DONE, SKIPPED))
    values = {"stale": None, "open_since": case((stays_open, c.open_since))}
    connection.execute(update(increment).where(*has_same_cause).values(values))


# The moves that bring the ledger in line with the target.


def reopen(
    connection: Connection, record: IncrementRecord, progress: Progress, request: RedoRequest
) -> None:
    """Queue an increment that the target has lost, to be loaded anew from `progress`.

    The generation stays, so that consumers take it again afterwards.
    """
    values = {
        "status": QUEUED,
        "action": Action.LOAD.value,
        "prior_status": None,
        "reason": request.reason,
        "cause": str(request.cause),
        **ledger_progress(progress),
    }
    _move(connection, Move.REOPEN, record, values)


def settle(
    connection: Connection, record: IncrementRecord, receipt: Receipt, *, is_finished: bool
) -> IncrementRecord:
    """Take over the receipt's finish or checkpoint. `record` must have been read under lock."""
    if not is_finished:
        _move(connection, Move.SETTLE, record, ledger_progress(receipt.progress))
        return record
    outcome = str(receipt.outcome)
    values = finished_values(receipt)
    settled = replace(record, generation=receipt.generation, prior_status=receipt.outcome)
    if record.prior_status and receipt.finished_epoch <= record.queued_epoch:
        values["prior_status"] = outcome  # the request came later, and still stands
    else:
        values.update(_CLOSED, status=outcome, message=None)
        values["instance_id"] = receipt.instance_id or record.instance_id
        settled = replace(settled, status=IncrementStatus(outcome), in_doubt=False)
    _move(connection, Move.SETTLE, record, values, set_to_now=("receipted_at", "ended_at"))
    return settled


def fence(connection: Connection, record: IncrementRecord) -> IncrementRecord | None:
    """Give an increment that an operator closed a new epoch, to shut out its last attempt."""
    epoch = next_id(connection)
    if not _move(connection, Move.SETTLE, record, {"epoch": epoch}):
        return None
    return replace(record, epoch=epoch)


def end_doubt(connection: Connection, record: IncrementRecord) -> None:
    _move(connection, Move.CONFIRM, record, _CLOSED)


def doubt_marks(connection: Connection, family_id: int) -> bool:
    """Put in doubt the marks set before the job had a target, so that they are noted there too.

    Returns whether there were any.
    """
    statement = update(increment).where(
        c.family_id == family_id,
        increments.IS_MARKED,
        c.status == SKIPPED,
        c.receipted_at.is_(None),
        ~c.in_doubt,
    )
    return bool(connection.execute(statement.values(in_doubt=True, open_since=now())).rowcount)
