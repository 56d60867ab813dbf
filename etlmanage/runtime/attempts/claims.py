"""Getting sole hold of an increment: first in the ledger, then in the target."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import EtlManageError, Locked
from etlmanage.ledger import entries, sources
from etlmanage.ledger.compare import UNRECORDED, compare
from etlmanage.ledger.redo import replays
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.evidence import Evidence
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Action,
    IncrementRecord,
    IncrementStatus,
    Label,
    Piece,
    Progress,
    Receipt,
    SourceRecord,
)
from etlmanage.secrets.error_text import describe
from etlmanage.targets.base import TAKEOVER_WAIT, Target
from etlmanage.targets.base_write import Assignment, locked_by_dead, taken_over


@frozen
class Claim:
    """The right to make one attempt at an increment."""

    record: IncrementRecord
    """The increment, with its piece as it is now and the progress that this attempt builds on."""
    source: SourceRecord | None
    last_load: IncrementRecord | None = None
    """The increment as the ledger had it before this attempt, with its last load's evidence."""
    has_receipt: bool = False
    left_output: bool = False
    """Whether an earlier attempt has committed something."""
    is_outdated: bool = False
    """Whether the progress was made on other content than the piece now has."""


class Claims:
    """Makes the claims of one run. `check_run` raises once that run may begin nothing more."""

    def __init__(
        self, ledger: RunLedger, target: Target, family: str, check_run: Callable[[], None]
    ) -> None:
        self.ledger = ledger
        self.target = target
        self.family = family
        self.contested: set[int] = set()
        """Increments whose last holder was declared dead without proof, and may hold locks."""
        self._check_run = check_run

    def new(
        self,
        source: SourceRecord | None,
        piece: Piece,
        reserve: Callable[[Connection, Piece], bool] | None = None,
        id: int | None = None,
    ) -> Claim | None:
        """Claim a piece as a new increment. Returns None if another run got there first."""
        self._check_run()
        in_doubt = self.target.promises.receipts
        record = self.ledger.claim_new(source, piece, reserve, in_doubt=in_doubt, id=id)
        return Claim(record=record, source=source) if record else None

    def again(self, source: SourceRecord | None, id: int, piece: Piece) -> Claim | None:
        """Claim an open increment. Returns None if another run holds it, or it proves finished."""
        self._check_run()
        record = self.ledger.claim_again(id, in_doubt=self.target.promises.receipts)
        if record is None:
            return None
        try:
            receipt = self._take_over(source, record)
            if compare(record, receipt) & UNRECORDED:
                record = self.ledger.write(entries.settle, record, receipt)
        except EtlManageError as error:
            with suppress(EtlManageError):  # else the run's end frees it
                self.ledger.record(entries.fail(record, describe(error)))
            raise
        if record.status is not IncrementStatus.RUNNING or record.epoch != receipt.epoch:
            return None
        resumes = record.action is Action.LOAD and receipt.progress.is_checkpoint
        progress = receipt.progress if resumes else _fresh_progress(record, receipt.progress)
        was_finished = bool(record.generation) and not record.is_abandoned
        return Claim(
            record=replace(record, piece=piece, progress=progress),
            source=source,
            last_load=record,
            has_receipt=True,
            left_output=receipt.progress.is_checkpoint or was_finished,
            is_outdated=resumes and not piece.same_content(receipt.piece),
        )

    def take_from_parent(self, claim: Claim) -> Claim | None:
        """Take a claim that the parent made. If a worker has died with it, claim it anew."""
        if self.ledger.take_from_parent(claim.record):
            return replace(claim, record=replace(claim.record, instance_id=self.ledger.id))
        return self.again(claim.source, claim.record.id, claim.record.piece)

    def skip(self, id: int, reason: str) -> None:
        """Give up an increment whose attempt has failed."""
        self._check_run()
        record = self.ledger.write_if_alive(replays.skip_if_open, id, reason)
        if record and record.in_doubt and record.is_closed:
            self.close_in_target(record)

    def close_in_target(self, record: IncrementRecord) -> None:
        """Shut out the last attempt at a skipped increment, and note the skip in its receipt."""
        if not self.target.promises.checkpoints:
            return  # an atomic job commits nothing early; the doubt keeps until another kind of run
        fenced = self.ledger.fence(record)
        if not fenced:
            return
        source = self.ledger.read(sources.get, record.source_id) if record.source_id else None
        receipt = self._take_over(source, fenced)
        if receipt.generation <= record.generation and record.status is IncrementStatus.SKIPPED:
            receipt = _with_skip(receipt, record, fenced.epoch)
            self._commit_receipt(fenced, receipt)
        self.ledger.write(entries.confirm, fenced, receipt)

    def receipt(
        self, record: IncrementRecord, source: SourceRecord | None, **fields: Any
    ) -> Receipt:
        """Build a receipt for the increment under its present epoch."""
        label = Label(
            control_guid=self.ledger.control_guid,
            family=self.family,
            job=record.job,
            work_item=record.work_item,
            source=source,
        )
        return Receipt(
            increment_id=record.id, epoch=record.epoch, piece=record.piece, label=label, **fields
        )

    def lock_wait(self, record: IncrementRecord | None = None) -> float | None:
        """The limit on lock waits: none, unless a run that was declared dead may hold locks."""
        is_contested = self.contested or (record and record.contested)
        return TAKEOVER_WAIT if is_contested else None

    def _take_over(self, source: SourceRecord | None, record: IncrementRecord) -> Receipt:
        blank = self.receipt(record, source)
        try:
            receipt = self.target.take_over(blank, record, self.lock_wait(record))
        except Locked as error:
            raise locked_by_dead(record, error) from None
        self.contested.discard(record.id)
        if receipt.epoch != record.epoch:
            raise taken_over(record)
        return receipt

    def _commit_receipt(self, record: IncrementRecord, receipt: Receipt) -> None:
        """Commit a receipt by itself, with no rows."""
        assignment = Assignment(
            record=record, ledger=self.ledger, has_receipt=True, lock_wait=TAKEOVER_WAIT
        )
        write = self.target.write(assignment)
        try:
            write.commit(receipt)
        finally:
            write.close()


def _fresh_progress(record: IncrementRecord, earlier: Progress) -> Progress:
    """The progress of an attempt that starts from the beginning: only what outlasts a clearing."""
    # A cursor reads on from its position, even when the rows before it are retracted.
    position = earlier.position if record.action is Action.RETRACT else None
    dropped = earlier.evidence.dropped if record.action is Action.LOAD else 0
    evidence = Evidence(taken=earlier.evidence.taken, dropped=dropped)
    return Progress(position=position, evidence=evidence)


def _with_skip(receipt: Receipt, skipped: IncrementRecord, epoch: int) -> Receipt:
    """The receipt, changed to say that its increment was skipped under that epoch."""
    evidence = replace(receipt.progress.evidence, is_marked=skipped.progress.evidence.is_marked)
    return replace(
        receipt,
        progress=replace(receipt.progress, evidence=evidence),
        instance_id=None,
        generation=skipped.generation + 1,
        finished_epoch=epoch,
        outcome=skipped.status,
        retracted=skipped.retracted,
    )
