"""Before a run loads: check that ledger and receipts agree, and let the receipts decide."""

from __future__ import annotations

import shlex
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from etlmanage.errors import LedgerMismatch
from etlmanage.increment.claims import raise_epoch, settle
from etlmanage.increment.run import Run
from etlmanage.records import (
    Action,
    IncrementRecord,
    IncrementStatus,
    InstanceStatus,
    Move,
    Receipt,
)
from etlmanage.store import ids, instances, ledger, moves, sources
from etlmanage.target import access, receipts
from etlmanage.target.connection import no_transactions


def recover(run: Run) -> None:
    """Raises LedgerMismatch if either side was lost, restored or swapped."""
    me, target = run.instance, run.output.target
    assert target
    family = me.job.family_id
    run.control_guid, doubtful, latest = me.read(
        lambda db: (
            ids.control_guid(db),
            ledger.in_doubt(db, family),
            ledger.last_receipted(db, family),
        )
    )
    run.contested.update(record.id for record in doubtful if record.contested)
    if not (run.atomic and run.atomic.checked_owner == run.control_guid):
        owner = access.owner(target, run.control_guid, run.lock_wait())
        if owner != run.control_guid:
            _raise_counter(run)
            raise _mismatch(run, "The target belongs to another control database, or to a lost one")
    if run.atomic:
        run.atomic.checked_owner = run.control_guid

    def look(connection: Connection) -> tuple[dict[int, Receipt], receipts.Found | None, int]:
        unsafe = target.facts["unsafe_tables"] = target.server.target.tables_without_transactions(
            connection
        )
        for name in map(str, run.output.tables):
            if name.lower() in unsafe:
                raise no_transactions(name)
        return (
            receipts.read(connection, [record.id for record in (*doubtful, *latest)]),
            receipts.newest(connection, run.family, me.job.work_item),
            receipts.highest_increment(connection),
        )

    found, newest, highest = run.read_target(look)
    _check_target_is_not_behind(run, latest, found)
    _check_ledger_is_not_behind(run, newest, highest, [*doubtful, *latest])
    for record in doubtful:
        if record.is_open:
            receipt = found.get(record.id)
            if receipt and receipt.has_news_for(record):
                me.write(partial(_settle_idle, record, receipt))
        else:
            close_in_target(run, record)
    _mark_rolled_back(run, doubtful, found)


def give_up(run: Run, id: int, reason: str) -> None:
    """Skip an increment whose attempt has failed."""

    def work(connection: Connection) -> IncrementRecord | None:
        run.instance.hold(connection)
        record = ledger.get(connection, id, lock=True)
        if record and record.is_open:
            skip(connection, record, reason)
        return ledger.get(connection, id)

    record = run.instance.write(work)
    if record and record.in_doubt and record.status not in (*Move.CLAIM.starts, "running"):
        close_in_target(run, record)


def skip(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    """Give up a load; drop a replay, unless cleanup= may already have taken the old output away."""
    if record.action is Action.LOAD or ledger.may_be_cleaned_up(connection, record):
        return moves.skip(connection, record, reason)
    return moves.put_back(connection, Move.CANCEL, record)


def close_in_target(run: Run, record: IncrementRecord) -> None:
    """Shut out the last attempt at a skipped increment, and note the skip in its receipt."""
    me = run.instance
    if run.atomic or not (fenced := me.write(lambda db: moves.fence(db, record))):
        return  # an atomic job commits nothing early; the doubt keeps until another kind of run
    source = me.read(partial(sources.get, id=record.source_id)) if record.source_id else None
    receipt = raise_epoch(run, source, fenced)
    if receipt.generation <= record.generation and record.status is IncrementStatus.SKIPPED:
        receipt = replace(
            receipt,
            instance_id=None,
            generation=record.generation + 1,
            finished_epoch=fenced.epoch,
            outcome=record.status,
            retracted=record.retracted,
        )
        label = run.label(record, source)
        run.write_target(lambda db: receipts.write(db, receipt, label, exists=True), record)

    def close(connection: Connection) -> None:
        _settle_idle(fenced, receipt, connection)
        moves.end_doubt(connection, fenced)

    me.write(close)


def _settle_idle(seen: IncrementRecord, receipt: Receipt, connection: Connection) -> None:
    record = ledger.get(connection, seen.id, lock=True)
    if record and record.epoch == seen.epoch:  # else a later attempt has taken it on
        settle(connection, record.id, receipt)


def _check_target_is_not_behind(
    run: Run, latest: list[IncrementRecord], found: dict[int, Receipt]
) -> None:
    for record in latest:
        receipt = found.get(record.id)
        if receipt is None or receipt.generation < record.generation:
            raise _mismatch(
                run,
                f"The ledger has increment {record.id} as finished and the target does not, so the "
                "target was restored, emptied or swapped",
            )


def _check_ledger_is_not_behind(
    run: Run, newest: receipts.Found | None, highest: int, known: list[IncrementRecord]
) -> None:
    me = run.instance
    if highest >= me.id and me.read(ids.last_id) < highest:
        _raise_counter(run)
        raise _mismatch(
            run,
            f"The target holds increment {highest}, an id that the control database has not handed "
            "out yet, so the control database was restored",
        )
    if newest is None:
        return
    receipt, label = newest
    record = next(
        (one for one in known if (one.id, one.epoch) == (receipt.increment_id, receipt.epoch)), None
    )
    record = record or me.read(lambda db: ledger.get(db, receipt.increment_id))
    same = record and (record.job, record.work_item) == (label.job, label.work_item)
    if (
        not (record and same and record.epoch >= receipt.epoch)
        or label.control_guid != run.control_guid
    ):
        raise _mismatch(
            run,
            f"The target holds work on increment {receipt.increment_id} that the ledger knows "
            "nothing of, so the control database was lost or restored",
        )


def _raise_counter(run: Run) -> None:
    """At once, because other jobs go on drawing ids until someone reconciles."""
    in_use = run.read_target(receipts.highest_id)
    run.instance.write(lambda db: ids.raise_counter(db, in_use))


def _mark_rolled_back(run: Run, doubtful: list[IncrementRecord], found: dict[int, Receipt]) -> None:
    """The steps of an atomic run that was killed were dead; the receipts now show their fate."""
    undone = [
        record.instance_id
        for record in doubtful
        if record.instance_id and record.job != run.family
        if record.id not in found or found[record.id].generation <= record.generation
    ]

    def work(connection: Connection) -> None:
        c = instances.c
        dead = (c.status == InstanceStatus.DEAD.value, c.atomic_target.is_not(None))
        for step in instances.where(connection, c.id.in_(undone), *dead):
            message = "Rolled back when its atomic job died."
            instances.correct(connection, step.id, InstanceStatus.ROLLED_BACK, message)

    if undone:
        run.instance.write(work)


def _mismatch(run: Run, facts: str) -> LedgerMismatch:
    assert run.output.target
    name = run.output.target.name
    return LedgerMismatch(
        f"{facts}. Nothing was loaded. Check that {run.instance.control} and the target {name} are "
        f"the right ones. If they are, run: etlmanage reconcile {shlex.quote(run.family)} "
        f"--target {shlex.quote(name)}"
    )
