"""Changing the ledger. Each change is one `Move`: an update on condition of status and epoch."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from sqlalchemy import Connection, bindparam, case, insert, or_, select, update

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import events, increments, sources
from etlmanage.ledger.ids import next_id
from etlmanage.ledger.rows import Values, evidence_text, ledger_progress, piece_values, typed_bound
from etlmanage.ledger.schema.tables import attempt, increment
from etlmanage.model.evidence import Evidence
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Move,
    Order,
    Piece,
    Progress,
    Receipt,
    SourceRecord,
)
from etlmanage.servers import server_of

c = increment.c
RUNNING, DONE, FAILED, QUEUED, SKIPPED = (status.value for status in IncrementStatus)
_CLOSED = {"open_since": None, "in_doubt": False, "contested": False, "prior_status": None}
_ENDS = (Move.FINISH, Move.FAIL, Move.RELEASE, Move.SETTLE, Move.SKIP)
_PAST = ("epoch", "instance_id", "started_at", "ended_at", "message")


@cache
def _insert(*times: str) -> Statement:
    return Statement(lambda: insert(increment).values(dict.fromkeys(("created_at", *times), now())))


@cache
def _update(move: Move, closes: bool, *times: str) -> Statement:
    allowed = or_(*(c.status == status for status in move.starts))
    unchanged = (c.id == bindparam("me"), c.epoch == bindparam("my_epoch"), allowed)
    stays_open = {"open_since": case((c.stale.is_not(None), c.open_since))} if closes else {}
    values = dict.fromkeys(times, now()) | stays_open
    return Statement(lambda: update(increment).where(*unchanged).values(values))


def _move(
    connection: Connection, move: Move, record: IncrementRecord, values: Values, *times: str
) -> bool:
    """False if the increment is no longer as `record` has it."""
    given = {**values, "me": record.id, "my_epoch": record.epoch}
    closes = given.pop("open_since", True) is None
    moved = _update(move, closes, *times).send(connection, given).changed
    if moved and "status" in values and (move is Move.CLAIM or move in _ENDS):
        by = values.get("instance_id", record.instance_id)
        why = values.get("message") or values.get("reason")
        events.note(connection, record.job_id, values["status"], why, by, record.id)
    if moved and move is not Move.FINISH and _is_offered(record, values):
        sources.offer_again(connection, record)
    return moved


def _is_offered(record: IncrementRecord, values: Values) -> bool:
    status = values.get("status")
    return status == DONE or (status == SKIPPED and values.get("retracted", record.retracted))


def add(
    connection: Connection,
    job: JobRecord,
    source_id: int | None,
    piece: Piece,
    values: Values,
    *times: str,
    id: int | None = None,
) -> int:
    """A new line in the ledger, with `times` set to now. Returns its id. It may wait to be sent."""
    id = id or next_id(connection)
    row = {
        "id": id,
        "epoch": id,
        "job_id": job.id,
        "family_id": job.family_id,
        "action": Action.LOAD.value,
        **({} if source_id is None else {"source_id": source_id}),
        **typed_bound("start", piece.start),
        **typed_bound("end", piece.end),
        **_content(piece),
        **dict(zip(("stem_start", "stem_end"), piece.stem or (), strict=False)),
        **values,
    }
    _insert(*times).send(connection, row)
    return id


def _content(piece: Piece) -> Values:
    seen = {} if piece.upstream_id is None else {"upstream_seen": piece.upstream_generation}
    return {**piece_values(piece), **seen}


def claim_new(
    connection: Connection,
    job: JobRecord,
    source: SourceRecord | None,
    piece: Piece,
    instance_id: int,
    *,
    in_doubt: bool,
    id: int | None = None,
) -> IncrementRecord:
    epoch = next_id(connection)
    facts: Values = {"epoch": epoch, "instance_id": instance_id, "in_doubt": in_doubt}
    record = blank(job, source, piece, id=id or epoch, **facts)
    values = {**facts, "status": RUNNING, "attempts": 1}
    add(connection, job, record.source_id, piece, values, "started_at", "open_since", id=record.id)
    events.note(connection, job.id, RUNNING, None, instance_id, record.id)
    return record


def blank(
    job: JobRecord, source: SourceRecord | None, piece: Piece, **facts: Any
) -> IncrementRecord:
    of: Values = {"source_id": source and source.id, "source": source and source.name}
    return IncrementRecord(
        job_id=job.id,
        family_id=job.family_id,
        job=job.name,
        work_item=job.work_item,
        piece=piece,
        **of,
        **facts,
    )


def add_done(
    connection: Connection, job: JobRecord, id: int, piece: Piece, by: int, progress: Progress
) -> None:
    """The increment that a run without source or target is, written in one go as it ends."""
    values = {name: value for name, value in ledger_progress(progress).items() if value}
    # Consumers wait for a job's start. They may have passed the id of a step.
    epoch = next_id(connection) if job.owner_id else by
    values.update(status=DONE, instance_id=by, epoch=epoch, attempts=1, generation=1)
    add(connection, job, None, piece, values, "ended_at", id=id)
    for status in (RUNNING, DONE):
        events.note(connection, job.id, status, None, by, id)


def add_backfill(
    connection: Connection, job: JobRecord, source_id: int, piece: Piece, reason: str | None
) -> int:
    values = {"status": QUEUED, "action": Action.REPLAY.value, "prior_status": SKIPPED}
    return add(connection, job, source_id, piece, {**values, "reason": reason}, "open_since")


def add_skipped(
    connection: Connection, job: JobRecord, source_id: int, piece: Piece, reason: str
) -> int:
    """In doubt where there is a target, so that the next run notes the skip there too."""
    in_doubt = job.target is not None
    values = {"status": SKIPPED, "reason": reason, "in_doubt": in_doubt}
    values["evidence"] = evidence_text(Evidence(is_marked=True))
    return add(connection, job, source_id, piece, values, *["open_since"] * in_doubt)


def doubt_marks(connection: Connection, family_id: int) -> bool:
    """So that marks which were set before the job had a target are noted there too."""
    marks = (c.family_id == family_id, c.evidence.contains('"is_marked"'), c.status == SKIPPED)
    unnoted = update(increment).where(*marks, c.receipted_at.is_(None), ~c.in_doubt)
    return bool(connection.execute(unnoted.values(in_doubt=True, open_since=now())).rowcount)


def claim(
    connection: Connection, record: IncrementRecord, instance_id: int, *, in_doubt: bool
) -> IncrementRecord | None:
    """Begin the next attempt. `record` must have been read under lock. None if it is not open."""
    if not record.is_open:
        return None
    if record.attempts:
        past = select(c.id, c.attempts, *(c[name] for name in _PAST)).where(c.id == record.id)
        connection.execute(insert(attempt).from_select(["increment_id", "attempt", *_PAST], past))
    changes: dict[str, Any] = {
        "status": IncrementStatus.RUNNING,
        "epoch": next_id(connection),
        "instance_id": instance_id,
        "attempts": record.attempts + 1,
        "in_doubt": in_doubt,
    }
    values = {**changes, "status": RUNNING, "ended_at": None, "message": None}
    claimed = _move(connection, Move.CLAIM, record, values, "started_at")
    return replace(record, **changes) if claimed else None


def hand_over(connection: Connection, record: IncrementRecord, to: int) -> bool:
    """Pass a running attempt from the instance that claimed it to the one that will work on it."""
    found = increments.get(connection, record.id, lock=True)
    is_offered = bool(found and found.instance_id in (record.instance_id, to))
    return is_offered and _move(connection, Move.HAND_OVER, record, {"instance_id": to})


def checkpoint(connection: Connection, record: IncrementRecord, progress: Progress) -> bool:
    values = {**_content(record.piece), **ledger_progress(progress)}
    return _move(connection, Move.CHECKPOINT, record, values)


def finished_values(receipt: Receipt) -> Values:
    piece = receipt.piece
    changing = (piece.file_path, piece.upstream_id, piece.content_hash) != (None, None, None)
    return {
        # A retraction reads nothing, so it must not set back what the consumer has seen.
        **(_content(piece) if changing and not receipt.retracted else {}),
        **ledger_progress(receipt.progress),
        "generation": receipt.generation,
        "shrink_generation": receipt.shrink_generation,
        "retracted": receipt.retracted,
    }


def finish(
    connection: Connection, record: IncrementRecord, receipt: Receipt, reason: str | None = None
) -> bool:
    values = {**finished_values(receipt), **_CLOSED, "status": str(receipt.outcome)}
    if reason:
        values.update(reason=reason, cause=None)
    times = ("ended_at", "receipted_at") if record.in_doubt else ("ended_at",)
    return _move(connection, Move.FINISH, record, values, *times)


def fail(
    connection: Connection,
    record: IncrementRecord,
    message: str,
    progress: Progress | None = None,
    **facts: bool,
) -> bool:
    message = server_of(connection).control.storable(connection, message)
    values = {
        "status": FAILED,
        "message": message,
        **(ledger_progress(progress) if progress else {}),
    }
    return _move(connection, Move.FAIL, record, {**values, **facts}, "ended_at")


def fail_all(connection: Connection, instance_id: int, message: str, *, contested: bool) -> None:
    """Free what an instance held when it ended."""
    held = select(c.id).where(c.instance_id == instance_id, c.status == RUNNING).with_for_update()
    for one in increments.by_ids(connection, connection.scalars(held).all()):
        fail(connection, one, message, contested=contested or one.contested)


def put_off(connection: Connection, instance_ids: list[int]) -> None:
    """Queue the loads of sources that a skip has cut short. They keep their count of attempts."""
    for one in increments.worked_on_by(connection, instance_ids):
        is_cut_short = one.status is IncrementStatus.FAILED and one.instance_id in instance_ids
        # A replay stays failed: cleanup= may have taken its output away.
        if is_cut_short and one.source_id and one.is_loading:
            _move(connection, Move.QUEUE, one, {"status": QUEUED})


def release(connection: Connection, id: int, instance_id: int) -> bool:
    """Give back an increment on which no work was done. It does not count as an attempt."""
    record = increments.get(connection, id, lock=True)
    if record is None or record.instance_id != instance_id:
        return False
    values = {"status": QUEUED, "attempts": record.attempts - 1, "message": "Not entered."}
    return _move(connection, Move.RELEASE, record, values, "ended_at")


def put_back(
    connection: Connection, move: Move, record: IncrementRecord, message: str | None = None
) -> bool:
    """Drop a replay or retraction, so that the increment is as it was before."""
    values: Values = {"status": str(record.prior_status), "action": Action.LOAD.value}
    if move is Move.FINISH:  # by the attempt itself, which knows that it committed nothing
        return _move(
            connection, move, record, {**values, **_CLOSED, "message": message}, "ended_at"
        )
    return _move(connection, move, record, {**values, **_unless_in_doubt(record)})


def _unless_in_doubt(record: IncrementRecord) -> Values:
    return {"prior_status": None} if record.in_doubt else dict(_CLOSED)


def skip(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    values = {"status": SKIPPED, "reason": reason, "cause": None, **_unless_in_doubt(record)}
    return _move(connection, Move.SKIP, record, values)


def pass_by_mark(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    marked = evidence_text(replace(record.progress.evidence, is_marked=True))
    connection.execute(update(increment).where(c.id == record.id).values(evidence=marked))
    return skip(connection, record, reason)


def queue(connection: Connection, record: IncrementRecord, order: Order) -> bool:
    """Ask for a replay or retraction, in place of any that is waiting."""
    unfinished = record.is_loading or record.is_abandoned
    prior = record.prior_status if record.is_open else record.status
    values = {
        # A failed replay stays failed: cleanup= may have taken its output away.
        "status": FAILED if record.status is IncrementStatus.FAILED and not unfinished else QUEUED,
        "action": order.action.value,
        "prior_status": str(prior or IncrementStatus.SKIPPED),
        # An unfinished load that turns out to have finished is left alone.
        "queued_epoch": 0 if unfinished else record.epoch,
        "allow_shrink": order.allow_shrink or (record.is_open and record.cause is Cause.LOST_ROWS),
        "keep_rows": order.keep_rows,
        "reason": order.reason,
        "cause": order.cause and order.cause.value,
        **({} if order.upstream_seen is None else {"upstream_seen": order.upstream_seen}),
    }
    return _move(connection, Move.QUEUE, record, values, "open_since")


def freshen(connection: Connection, record: IncrementRecord) -> None:
    """It is no longer stale, unless it has become more so since it was read."""
    is_open = c.in_doubt | c.status.not_in((DONE, SKIPPED))
    seen = (c.id == record.id, c.stale == str(record.stale))
    fresh = {"stale": None, "open_since": case((is_open, c.open_since))}
    connection.execute(update(increment).where(*seen).values(fresh))


def reopen(connection: Connection, record: IncrementRecord, progress: Progress, why: Order) -> None:
    """For a load anew. The generation stays, so that consumers take it again afterwards."""
    values = {"status": QUEUED, "action": Action.LOAD.value, "prior_status": None}
    said = {"reason": why.reason, "cause": str(why.cause)}
    _move(connection, Move.REOPEN, record, {**values, **said, **ledger_progress(progress)})


def settle(
    connection: Connection, record: IncrementRecord, receipt: Receipt, *, is_finished: bool
) -> IncrementRecord:
    """Take over the receipt's finish or checkpoint. `record` must have been read under lock."""
    if not is_finished:
        _move(connection, Move.SETTLE, record, ledger_progress(receipt.progress))
        return record
    values = finished_values(receipt)
    settled = replace(record, generation=receipt.generation, prior_status=receipt.outcome)
    if record.prior_status and receipt.finished_epoch <= record.queued_epoch:
        values["prior_status"] = str(receipt.outcome)  # the request came later, and still stands
    else:
        values.update(_CLOSED, status=str(receipt.outcome), message=None)
        values["instance_id"] = receipt.instance_id or record.instance_id
        settled = replace(settled, status=IncrementStatus(values["status"]), in_doubt=False)
    _move(connection, Move.SETTLE, record, values, "receipted_at", "ended_at")
    return settled


def fence(connection: Connection, record: IncrementRecord) -> IncrementRecord | None:
    """Give an increment that an operator closed a new epoch, to shut out its last attempt."""
    epoch = next_id(connection)
    fenced = _move(connection, Move.SETTLE, record, {"epoch": epoch})
    return replace(record, epoch=epoch) if fenced else None


def end_doubt(connection: Connection, record: IncrementRecord) -> None:
    _move(connection, Move.CONFIRM, record, _CLOSED)
