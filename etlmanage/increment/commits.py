"""The commits of one attempt. With a target the receipt decides, and the ledger is told after."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from sqlalchemy import Connection

from etlmanage.errors import DatabaseError, EtlManageError, UsageError
from etlmanage.increment import overtaken
from etlmanage.increment.claims import Claim, taken_over
from etlmanage.increment.run import Run
from etlmanage.increment.tally import Tally
from etlmanage.instance.live import Entry
from etlmanage.instance.signals import shielded
from etlmanage.records import Action, Counts, IncrementStatus, Progress, Receipt, add_counts
from etlmanage.store import ledger, moves
from etlmanage.target import receipts
from etlmanage.target.load import Load

log = logging.getLogger("etlmanage")


class Commits:
    def __init__(self, run: Run, claim: Claim, pending: Tally) -> None:
        self.pending = pending
        self.progress = claim.record.progress
        """As of the last checkpoint."""
        self.deferred = bool(run.atomic) or claim.record.action is not Action.LOAD
        """Whether checkpoints wait for the end: all or nothing."""
        self.used_target = False
        self._run = run
        self._claim = claim
        self._record = claim.record
        self._has_receipt = claim.has_receipt
        self._load: Load | None = None
        self._writes_before: object = None  # in an atomic job, those of its earlier parts
        self._unrecorded: Counts = {}  # committed by this attempt, and not yet in the ledger

    def load(self) -> Load:
        if self._load is None:
            run, wait = self._run, self._run.lock_wait(self._record)
            assert run.output.target
            self._load = run.atomic.load(wait) if run.atomic else Load(run.output.target, wait)
            self.used_target = True
            if run.atomic and run.output.tables:
                self._writes_before = self._load.writes()
                self._load.connection.changed_rows = None
        return self._load

    @property
    def is_dirty(self) -> bool:
        """Whether a rollback may lose work."""
        return self._load is not None and self._load.is_dirty

    def may_have_written(self) -> bool:
        """Whether this attempt may have written since its last commit, or has tried to."""
        if (load := self._load) is None or (reported := load.connection.changed_rows) is False:
            return False
        is_alone = self._writes_before is None
        return reported or load.wrote_since(self._writes_before) or (is_alone and load.is_dirty)

    def writes(self) -> tuple[Load | None, object]:
        """For `wrote_since`."""
        return self._load, self._load and self._load.writes()

    def wrote_since(self, writes: tuple[Load | None, object]) -> bool:
        load, before = writes
        return bool(self._load and self._load.wrote_since(before if load is self._load else None))

    def explain(self, error: BaseException) -> BaseException:
        """The error or, if the server has refused a commit or rollback, one that says so."""
        plain = self._load.explain(error) if self._load else None
        if plain is None:
            return error
        plain.__cause__ = error
        return plain

    def total(self, name: str) -> int:
        """A count over all attempts, committed or not."""
        return self.progress.counts.get(name, 0) + self.pending.peek().get(name, 0)

    def checkpoint(self, progress: Progress) -> None:
        if self.deferred:
            self._run.check()
            self.progress = replace(progress, counts=self.progress.counts)
            return
        counts = self.pending.peek()
        progress = replace(progress, counts=add_counts(self.progress.counts, counts))
        if self._run.output.target:
            self._write_receipt(self._receipt(progress))
        with shielded():
            self._run.check()
            if self._run.output.target:
                self.load().commit()
                self._has_receipt = True
                self._unrecorded = add_counts(self._unrecorded, counts)
            else:
                self._tell_ledger(lambda db: moves.checkpoint(db, self._record, progress), counts)
            self.progress = progress
            self.pending.remove(counts)
        if self._load:
            self._load.begin()

    def commit_clearing(self) -> None:
        """Commit what was done on entry, so that it is not taken for the script's own writes."""
        if not self.deferred and self.is_dirty:
            self.checkpoint(self.progress)

    def forget_progress(self) -> None:
        self.progress = Progress()
        self.checkpoint(self.progress)

    def finish(
        self,
        outcome: IncrementStatus,
        *,
        result: str | None = None,
        reason: str | None = None,
        retracted: bool = False,
    ) -> Entry:
        run, record = self._run, self._record
        counts = self.pending.peek()
        generation = record.generation + 1
        shrinks = record.allow_shrink and record.action is not Action.LOAD
        progress = replace(
            self.progress, counts=add_counts(self.progress.counts, counts), result=result
        )
        receipt = replace(
            self._receipt(progress),
            generation=generation,
            finished_epoch=record.epoch,
            outcome=outcome,
            retracted=retracted,
            shrink_generation=generation if shrinks else record.shrink_generation,
        )
        if run.output.target:
            self._write_receipt(receipt)
        run.check()
        if run.atomic:
            if outcome is IncrementStatus.DONE:
                run.atomic.finished.append(
                    replace(record, generation=generation, progress=progress)
                )
        elif run.output.target:
            self.load().commit()
        self._unrecorded = add_counts(self._unrecorded, counts)
        self.pending.remove(counts)

        def entry(connection: Connection) -> None:
            if not moves.finish(connection, record, receipt, reason):
                raise run.instance.lost()
            if run.output.upserts and outcome is IncrementStatus.DONE:
                overtaken.redo_later(connection, record, run.instance.id)

        return entry

    def record(self, entry: Entry) -> None:
        """Tell the ledger how the attempt ended: now or, in an atomic job, after its commit."""
        if self._run.atomic:
            self._run.atomic.entries.append(entry)
            self._run.recorded.add(self.take_counts())
        else:
            self._tell_ledger(entry, self.take_counts(), ends=True)

    def take_counts(self) -> Counts:
        counts, self._unrecorded = self._unrecorded, {}
        return counts

    def fail(self, message: str, instead: Entry | None) -> None:
        """Never raises: the error that ended the attempt matters more."""
        progress = None if self.deferred else self.progress

        def entry(connection: Connection) -> None:
            moves.fail(connection, self._record, message, progress)

        try:
            self._tell_ledger(instead or entry, self.take_counts())
        except EtlManageError as error:
            log.warning("The failure of increment %s is not on record: %s", self._record.id, error)

    def roll_back(self) -> None:
        """Drop the work since the last commit."""
        self.pending.reset()
        if self._load and self._run.atomic:
            raise UsageError(
                "In an atomic job an increment's writes cannot be undone alone. Call skip() before "
                "you use its connection."
            )
        if self._load:
            self._load.rollback()
            self._load.begin()

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """A block whose writes and counts are undone if it raises."""
        target, counts = self._run.output.target, self.pending.peek()
        nests = target is not None and target.server.target.has_savepoints
        earlier_work = not nests and (self.deferred or self.is_dirty)
        try:
            with self.load().connection.begin_nested() if nests else nullcontext():
                yield
        except Exception as error:
            if self._load and nests:
                self._load.connection.require_transaction()  # an error may have ended all of it
            if target and not nests:
                if earlier_work:
                    raise DatabaseError(
                        f"A write failed, and {target} has no savepoints with which to undo it "
                        "alone."
                    ) from error
                self.roll_back()
            self.pending.reset(counts)
            raise

    def close_if_idle(self) -> bool:
        if self._load:
            self._load.check()
            if not self._load.may_discard():
                return False
        # The script may have kept the driver's connection, and what it wrote there would be lost.
        self.close(disconnect=True)
        return True

    def close(self, *, disconnect: bool = False) -> None:
        load, self._load = self._load, None
        if load and not self._run.atomic:
            load.close(disconnect=disconnect)

    def _receipt(self, progress: Progress) -> Receipt:
        record = self._record
        return Receipt(
            increment_id=record.id,
            epoch=record.epoch,
            instance_id=self._run.instance.id,
            piece=record.piece,
            progress=progress,
        )

    def _write_receipt(self, receipt: Receipt) -> None:
        load, label = self.load(), self._run.label(self._record, self._claim.source)
        load.check()
        with load.own() as connection:
            if not receipts.write(connection, receipt, label, exists=self._has_receipt):
                self._run.instance.superseded = True
                raise taken_over(self._record)

    def _tell_ledger(self, entry: Entry, counts: Counts, *, ends: bool = False) -> None:
        run = self._run

        def work(connection: Connection) -> None:
            if counts:  # so that they survive a kill
                run.instance.hold(connection, add_counts(run.recorded.peek(), counts))
            if entry(connection) is False:
                raise run.instance.lost()

        def landed(connection: Connection, _: None) -> bool:
            found = ledger.get(connection, self._record.id, lock=True)  # it may be on its way
            return bool(found and found.generation > self._record.generation)

        run.instance.write(work, landed if ends else None)
        run.recorded.add(counts)
