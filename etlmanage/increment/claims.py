"""Getting sole hold of an increment: first in the ledger, then in the target."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from etlmanage.errors import EtlManageError, Locked, Superseded, UsageError
from etlmanage.increment import overtaken
from etlmanage.increment.run import Run
from etlmanage.instance.ending import describe
from etlmanage.records import (
    Action,
    IncrementRecord,
    IncrementStatus,
    InstanceStatus,
    Piece,
    Progress,
    Receipt,
    SourceRecord,
    add_counts,
)
from etlmanage.store import instances, jobs, ledger, moves
from etlmanage.target import receipts


@dataclass(frozen=True, kw_only=True)
class Claim:
    record: IncrementRecord
    """With the piece as it is now, and the progress that this attempt builds on."""
    source: SourceRecord | None
    has_receipt: bool = False
    left_output: bool = False
    """An earlier attempt committed something."""
    outdated: bool = False
    """The progress was made on other content than the piece now has."""


class _Taken(Exception):
    pass


def claim_new(
    run: Run,
    source: SourceRecord | None,
    piece: Piece,
    reserve: Callable[[Connection], bool] | None = None,
    id: int | None = None,
) -> Claim | None:
    """None if another instance got there first: `reserve` said so, or the piece's key is taken."""
    me = run.instance
    targeted = run.output.target is not None

    def work(connection: Connection) -> IncrementRecord:
        me.hold(connection)
        if reserve and not reserve(connection):
            raise _Taken
        try:
            source_id = source.id if source else None
            return moves.claim_new(
                connection, me.job, source_id, piece, me.id, targeted=targeted, id=id
            )
        except IntegrityError:
            if piece.key_hash is None:
                raise
            raise _Taken from None

    run.check()
    try:
        return Claim(record=me.write(work, _landed), source=source)
    except _Taken:
        return None


def claim_again(
    run: Run, source: SourceRecord | None, seen: IncrementRecord, piece: Piece
) -> Claim | None:
    """None if another instance holds the increment, or it turns out to be finished."""
    me = run.instance
    targeted = run.output.target is not None

    def work(connection: Connection) -> IncrementRecord | None:
        me.hold(connection)
        found = ledger.get(connection, seen.id, lock=True)
        if found and found.is_open and found.in_doubt and not targeted:
            raise UsageError(
                f"Increment {seen.id} was begun with a target, and only its receipt there says how "
                f"far it got. Run once more with target=, or: etlmanage skip {me.job.arguments} "
                f"--increment {seen.id} --reason ..."
            )
        return found and moves.claim(connection, found, me.id, targeted=targeted)

    run.check()
    record = me.write(work, _landed)
    if record is None:
        return None
    before, progress = record.piece, record.progress
    if targeted:
        record, receipt = _take_over(run, source, record)
        if record.status is not IncrementStatus.RUNNING:
            return None
        before, progress = receipt.piece, receipt.progress
    resumes = record.action is Action.LOAD and progress.is_checkpoint
    # A cursor reads on from its position, even when the rows before it are retracted.
    blank = Progress(position=progress.position if record.action is Action.RETRACT else None)
    return Claim(
        record=replace(record, piece=piece, progress=progress if resumes else blank),
        source=source,
        has_receipt=targeted,
        left_output=progress.is_checkpoint or (record.generation > 0 and not record.is_abandoned),
        outdated=resumes and not piece.same_content(before),
    )


def accept(run: Run, claim: Claim) -> Claim | None:
    """Take a claim that the parent made. If a worker has died with it, claim it anew."""
    me = run.instance

    def work(connection: Connection) -> bool:
        me.hold(connection)
        return moves.hand_over(connection, claim.record, me.id)

    if me.write(work):
        return replace(claim, record=replace(claim.record, instance_id=me.id))
    return claim_again(run, claim.source, claim.record, claim.record.piece)


def raise_epoch(run: Run, source: SourceRecord | None, record: IncrementRecord) -> Receipt:
    blank = Receipt(increment_id=record.id, epoch=record.epoch, piece=record.piece)
    label = run.label(record, source)
    try:
        receipt = run.write_target(lambda db: receipts.take_over(db, blank, label), record)
    except Locked as error:
        raise behind_the_dead(record, error) from None
    run.contested.discard(record.id)
    if receipt.epoch != record.epoch:
        raise taken_over(record)
    return receipt


def settle(connection: Connection, id: int, receipt: Receipt) -> IncrementRecord:
    """Write into the ledger what an attempt committed without living to tell."""
    record = ledger.get(connection, id, lock=True)
    assert record
    settled = moves.settle(connection, record, receipt)
    finished = receipt.is_ahead_of(record)
    if receipt.instance_id and (finished or record.is_loading):
        known = record.counts if record.action is Action.LOAD else {}
        gained = add_counts(receipt.progress.counts, {name: -n for name, n in known.items()})
        instances.credit(connection, receipt.instance_id, gained)
        if finished:
            is_done = receipt.outcome is IncrementStatus.DONE
            _note_success(connection, receipt.instance_id, is_own=is_done and not record.source_id)
            if is_done and jobs.get(connection, record.job_id).upserts:
                overtaken.redo_later(connection, record, receipt.instance_id)
    return settled


def _note_success(connection: Connection, id: int, *, is_own: bool) -> None:
    """A run that is this increment has succeeded; so have those that shared its commit."""
    message = "It ended after its last commit, before it could say so."
    run = instances.get(connection, id)
    shared = run.atomic_target if run else None
    while run and (run.atomic_target == shared if shared else is_own and run.id == id):
        instances.correct(connection, run.id, InstanceStatus.SUCCEEDED, message)
        run = instances.get(connection, run.parent_id) if run.parent_id else None


def taken_over(record: IncrementRecord) -> Superseded:
    return Superseded(
        f"Increment {record.id} of {record.job} was taken over after instance {record.instance_id} "
        "had been declared dead, so this attempt committed nothing more. Let this process end."
    )


def behind_the_dead(record: IncrementRecord, error: BaseException) -> Locked:
    return Locked(
        f"Increment {record.id} of {record.job} cannot be taken over: a process that was declared "
        "dead may be frozen and still hold locks in the target. End that process or its database "
        f"session (etlmanage list shows its host and pid), then run again. {describe(error)}"
    )


def _take_over(
    run: Run, source: SourceRecord | None, record: IncrementRecord
) -> tuple[IncrementRecord, Receipt]:
    try:
        receipt = raise_epoch(run, source, record)
        if receipt.has_news_for(record):
            record = run.instance.write(lambda db: settle(db, record.id, receipt))
    except EtlManageError as error:
        message = describe(error)
        with suppress(EtlManageError):  # else the instance's end frees it
            run.instance.write(lambda db: moves.fail(db, record, message, None))
        raise
    return record, receipt


def _landed(connection: Connection, record: IncrementRecord | None) -> bool:
    found = record and ledger.get(connection, record.id)
    return bool(
        record and found and (found.epoch, found.instance_id) == (record.epoch, record.instance_id)
    )
