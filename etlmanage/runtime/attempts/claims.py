"""Getting sole hold of an increment: first in the ledger, then in the target."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import EtlManageError, Locked
from etlmanage.ledger import entries, sources
from etlmanage.ledger.compare import UNHEARD, compare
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
from etlmanage.targets.base import (
    TAKEOVER_WAIT,
    Assignment,
    Target,
    locked_by_dead,
    taken_over,
)


@frozen
class Claim:
    """The right to make one attempt at an increment."""

    record: IncrementRecord
    """With the piece as it is now, and the progress that this attempt builds on."""
    source: SourceRecord | None
    last: IncrementRecord | None = None
    """As the ledger had it before this attempt, with the evidence of its last load."""
    has_receipt: bool = False
    left_output: bool = False
    """An earlier attempt committed something."""
    outdated: bool = False
    """The progress was made on other content than the piece now has."""


class Claims:
    """Makes the claims of one run. `check` raises once that run may begin nothing more."""

    def __init__(
        self, ledger: RunLedger, target: Target, family: str, check: Callable[[], None]
    ) -> None:
        self.ledger, self.target, self.family = ledger, target, family
        self.contested: set[int] = set()
        """Increments whose last holder was declared dead without proof, and may hold locks."""
        self._check = check

    def new(
        self,
        source: SourceRecord | None,
        piece: Piece,
        reserve: Callable[[Connection, Piece], bool] | None = None,
        id: int | None = None,
    ) -> Claim | None:
        """None if another run got there first."""
        self._check()
        in_doubt = self.target.promises.receipts
        record = self.ledger.claim_new(source, piece, reserve, in_doubt=in_doubt, id=id)
        return Claim(record=record, source=source) if record else None

    def again(self, source: SourceRecord | None, id: int, piece: Piece) -> Claim | None:
        """None if another run holds the increment, or it turns out to be finished."""
        self._check()
        record = self.ledger.claim_again(id, in_doubt=self.target.promises.receipts)
        if record is None:
            return None
        try:
            receipt = self._take_over(source, record)
            if compare(record, receipt) & UNHEARD:
                record = self.ledger.write(entries.settle, record, receipt)
        except EtlManageError as error:
            with suppress(EtlManageError):  # else the run's end frees it
                self.ledger.record(entries.fail(record, describe(error)))
            raise
        if record.status is not IncrementStatus.RUNNING or record.epoch != receipt.epoch:
            return None
        progress = receipt.progress
        resumes = record.action is Action.LOAD and progress.is_checkpoint
        # A cursor reads on from its position, even when the rows before it are retracted.
        position = progress.position if record.action is Action.RETRACT else None
        dropped = progress.evidence.dropped if record.action is Action.LOAD else 0
        lasting = Evidence(taken=progress.evidence.taken, dropped=dropped)
        blank = Progress(position=position, evidence=lasting)
        return Claim(
            record=replace(record, piece=piece, progress=progress if resumes else blank),
            source=source,
            last=record,
            has_receipt=True,
            left_output=progress.is_checkpoint
            or bool(record.generation and not record.is_abandoned),
            outdated=resumes and not piece.same_content(receipt.piece),
        )

    def accept(self, claim: Claim) -> Claim | None:
        """Take a claim that the parent made. If a worker has died with it, claim it anew."""
        if self.ledger.take_from_parent(claim.record):
            return replace(claim, record=replace(claim.record, instance_id=self.ledger.id))
        return self.again(claim.source, claim.record.id, claim.record.piece)

    def skip(self, id: int, reason: str) -> None:
        """Give up an increment whose attempt has failed."""
        self._check()
        record = self.ledger.write_if_alive(replays.skip_if_open, id, reason)
        if record and record.in_doubt and record.is_closed:
            self.close_in_target(record)

    def close_in_target(self, record: IncrementRecord) -> None:
        """Shut out the last attempt at a skipped increment, and note the skip in its receipt."""
        if not self.target.promises.checkpoints or not (fenced := self.ledger.fence(record)):
            return  # an atomic job commits nothing early; the doubt keeps until another kind of run
        source = self.ledger.read(sources.get, record.source_id) if record.source_id else None
        receipt = self._take_over(source, fenced)
        if receipt.generation <= record.generation and record.status is IncrementStatus.SKIPPED:
            is_marked = record.progress.evidence.is_marked
            evidence = replace(receipt.progress.evidence, is_marked=is_marked)
            receipt = replace(
                receipt,
                progress=replace(receipt.progress, evidence=evidence),
                instance_id=None,
                generation=record.generation + 1,
                finished_epoch=fenced.epoch,
                outcome=record.status,
                retracted=record.retracted,
            )
            write = self.target.write(
                Assignment(
                    record=fenced, ledger=self.ledger, has_receipt=True, lock_wait=TAKEOVER_WAIT
                )
            )
            try:
                write.commit(receipt)
            finally:
                write.close()
        self.ledger.write(entries.confirm, fenced, receipt)

    def receipt(
        self, record: IncrementRecord, source: SourceRecord | None, **state: Any
    ) -> Receipt:
        label = Label(
            control_guid=self.ledger.control_guid,
            family=self.family,
            job=record.job,
            work_item=record.work_item,
            source=source,
        )
        return Receipt(
            increment_id=record.id, epoch=record.epoch, piece=record.piece, label=label, **state
        )

    def lock_wait(self, record: IncrementRecord | None = None) -> float | None:
        """Waits have no limit of ours, unless a run that was declared dead may still hold locks."""
        return TAKEOVER_WAIT if self.contested or (record and record.contested) else None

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
