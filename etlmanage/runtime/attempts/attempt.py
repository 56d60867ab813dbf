"""One attempt at an increment, from its claim to its last commit."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import tzinfo
from enum import Enum, auto
from typing import Any, Protocol

from etlmanage.errors import EtlManageError, ReplayRefused, Superseded, UsageError, WorkFailed
from etlmanage.ledger import entries
from etlmanage.ledger.entries import Entry
from etlmanage.ledger.redo import taken_rows
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.ledger.runs.tally import Tally
from etlmanage.model import encoding
from etlmanage.model.evidence import NONE
from etlmanage.model.records import (
    Action,
    Cause,
    Counts,
    IncrementStatus,
    Progress,
    Receipt,
    add_counts,
)
from etlmanage.runtime.attempts.claims import Claim, Claims
from etlmanage.runtime.attempts.clearing import Rows
from etlmanage.runtime.exits import is_clean
from etlmanage.runtime.moments import Checked, Moments
from etlmanage.runtime.process.signals import shielded
from etlmanage.runtime.units import Unit
from etlmanage.secrets.error_text import describe, safe_text
from etlmanage.sources.base import Reading
from etlmanage.targets.base import Assignment, Output
from etlmanage.writing.writer import Writer

log = logging.getLogger("etlmanage")


class Phase(Enum):
    HANDED = auto()  # claimed, and not yet entered
    OPEN = auto()
    IN_CHUNKS = auto()
    AFTER_CHUNKS = auto()  # a chunks() loop has ended, and no checkpoint has followed
    FAILED = auto()  # it may yet be skipped
    ENDED = auto()


_INSIDE = (Phase.OPEN, Phase.IN_CHUNKS, Phase.AFTER_CHUNKS)


class Owner(Checked, Protocol):
    """What an attempt needs of its run."""

    ledger: RunLedger
    output: Output
    unit: Unit
    claims: Claims
    pid: int

    def check(self) -> None: ...
    def free_target(self, what: str) -> None: ...
    def track(self, attempt: Attempt) -> None: ...
    def note_use(self, attempt: Attempt) -> None: ...
    def failed(self, name: str, error: BaseException) -> None: ...
    def may_count_for_others(self, attempt: Attempt) -> bool: ...


class Attempt:
    """Its rows and its receipt commit together, in `write`. The ledger is told afterwards."""

    def __init__(
        self, run: Owner, claim: Claim, reading: Reading, pending: Tally | None = None
    ) -> None:
        self.run, self.reading, self.record = run, reading, claim.record
        self.kind = claim.source.kind if claim.source else None
        self.pending = pending or Tally()
        """Counts since the last commit."""
        self.progress = claim.record.progress
        """As of the last checkpoint."""
        self.thread = threading.get_ident()
        self.write = run.output.target.write(
            Assignment(
                record=claim.record,
                ledger=run.ledger,
                tables=run.output.tables,
                keys=run.output.keys,
                input_table=reading.input_table,
                has_receipt=claim.has_receipt,
                lock_wait=run.claims.lock_wait(claim.record),
            )
        )
        last = claim.last.progress.evidence if claim.last else NONE
        self.writer = Writer(run, self.write, reading, last)
        cleanup = run.output.cleanup
        self.rows = Rows(claim, run.output, self.write, lambda: cleanup and cleanup(self))
        self.is_deferred = self.is_replay or not run.output.target.promises.checkpoints
        """Whether checkpoints wait for the end: all or nothing."""
        self._has_deleted = claim.source is None and bool(claim.record.progress.evidence.taken)
        self._was_mixed = self._has_lent_connection = False
        self._may_have_output = claim.record.progress.is_checkpoint
        self._claim = claim
        self._skip_reason: str | None = None
        self._unsaved: tuple[Progress, object] | None = None
        self.phase = Phase.HANDED
        run.track(self)

    def __str__(self) -> str:
        return self.record.label

    @property
    def is_replay(self) -> bool:
        return self.record.action is not Action.LOAD

    @property
    def _is_unasked(self) -> bool:
        """Whether it is the recount's replay, which has one try and must not block the job."""
        return self.record.is_for_late_rows and self.rows.can_be_put_back

    @property
    def _can_be_undone_alone(self) -> bool:
        if not self.run.unit.target:
            return True
        mending = self.writer.mending
        return mending is not None and not mending.has_written and not self._has_lent_connection

    @property
    def is_inside(self) -> bool:
        return self.phase in _INSIDE

    @property
    def position(self) -> Any:
        if self.progress.position is None:
            return self.reading.first_position(self.progress)
        return encoding.decode(self.progress.position)

    def require_inside(self, what: str) -> None:
        if not self.is_inside or os.getpid() != self.run.pid:
            raise UsageError(f"{what} of {self} works only inside its `with` block and process.")

    def connection(self) -> Any:
        self.require_inside("connection")
        self._may_have_output = self._has_lent_connection = True
        self.writer.copies.note_other_use()
        self.run.note_use(self)
        if self.kind is None:
            self.run.unit.has_lent_connection = True
        self.rows.clear_put_off()
        return self.write.connection()

    def put(self, table: object, rows: object, timezone: tzinfo | None) -> int:
        self.require_inside("write()")
        self._may_have_output = True
        self.run.note_use(self)
        self.rows.clear_put_off()
        self.pending.add({"output": (written := self.writer.put(table, rows, timezone))})
        return written

    def delete_missing(
        self, table: object, present: object, max_share: float, timezone: tzinfo | None
    ) -> int:
        """It commits at once where that takes no other work along, and so holds no locks."""
        self.require_inside("delete_missing()")
        self._has_deleted = True
        is_alone = self.phase is Phase.OPEN and not self.is_deferred and not self.write.is_dirty()
        self.rows.clear_put_off()
        gone = self.writer.delete_missing(table, present, max_share, timezone)
        self.pending.add({"deleted": gone})
        self._was_mixed = self._was_mixed or not is_alone
        if is_alone:
            self._commit(self.progress, {"deleted": gone})
            self.write.go_on()
        return gone

    def total(self, name: str) -> int:
        """A count over all attempts, committed or not."""
        return self.progress.counts.get(name, 0) + self.pending.peek().get(name, 0)

    # The block.

    def __enter__(self) -> Attempt:
        if self.phase is not Phase.HANDED:
            raise UsageError(
                f"{self} can be entered once. To try again, iterate over its plan anew."
            )
        self.run.check()
        self.run.free_target("an increment")
        self.open(threading.get_ident())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if os.getpid() != self.run.pid:  # a forked child is leaving its parent's block
            return
        if error is not None:
            plain = self.write.explain(error)
            self.fail(plain, on_purpose=is_clean(error))
            if self._skip_reason and self.phase is Phase.FAILED and isinstance(error, Exception):
                self.skip(self._skip_reason)
            if plain is not error:
                raise plain
        elif self.phase in (Phase.FAILED, Phase.ENDED):  # a task or generator outlived its job
            raise WorkFailed(f"{self} was rolled back when its job ended. Leave its block first.")
        elif self.phase is Phase.IN_CHUNKS and not self._skip_reason:
            log.warning("%s stays unfinished: its chunks() loop was left early.", self)
            self.fail(EtlManageError("Its chunks() loop was left early."), on_purpose=True)
        else:
            try:
                with shielded():
                    self.run.unit.record(self.run.ledger, self.finish())
            except ReplayRefused:
                if not (self._is_unasked and self._can_be_undone_alone):
                    raise

    def open(self, thread: int) -> None:
        self.thread = thread
        self._become(Phase.OPEN)
        try:
            gone = self._look_at_input()
            if self._claim.outdated:
                self.start_over("its content changed after a checkpoint")
            elif self._claim.has_receipt and not self.is_replay and self.write.committed_early():
                self.start_over("an earlier attempt committed by itself, without its receipt")
            else:
                self.rows.clear_for_attempt(gone)
            self.reading.prepare(self.write)
            # So that what was done here is not taken for the script's own writes.
            if not self.is_deferred and self.write.was_used and self.write.is_dirty():
                self._commit_checkpoint(self.progress)
        except BaseException as error:
            self.fail(error)
            raise

    def _look_at_input(self) -> int:
        """Note its evidence. Returns how many rows of the last load it is known to have lost."""
        is_shared_with_script = self.run.unit.target and self.run.unit.has_lent_connection
        if self.progress.is_checkpoint or is_shared_with_script:
            self.writer.copies.note_other_use()
        if self.record.action is Action.RETRACT or self.progress.is_checkpoint:
            return 0
        self.writer.note(**self.reading.evidence())
        if self._claim.last and self.record.keep_rows and self.is_replay:
            self.writer.note_kept(self._claim.last)
        evidence, last = self.writer.evidence, self._claim.last
        self.progress = replace(self.progress, evidence=evidence)
        if last is None or not self.is_replay:
            return 0
        self.run.look(Moments.before_replay, last, evidence.source_rows)
        return self.reading.rows_gone(last, evidence)

    def finish(self, result: str | None = None) -> Entry:
        """Commit in the target. Returns what the ledger must then be told."""
        try:
            if reason := self._skip_reason:
                self.roll_back()
                entry = (
                    entries.drop(self.record, f"Skipped: {reason}")
                    if self.rows.can_be_put_back
                    else self._commit_finish(IncrementStatus.SKIPPED, reason=reason)
                )
            elif self.record.action is Action.RETRACT:
                self._check_uncovered()
                entry = self._commit_finish(IncrementStatus.SKIPPED)
            else:
                self._check_output()
                entry = self._commit_finish(IncrementStatus.DONE, result=result)
        except BaseException as error:
            self.fail(error)
            raise
        self._end(Phase.ENDED)
        return replace(entry, can_be_put_back=self.rows.can_be_put_back)

    def fail(self, error: BaseException, *, on_purpose: bool = False) -> None:
        """Never raises a database's error: the one that ended the attempt matters more."""
        if self.phase in (Phase.FAILED, Phase.ENDED):
            return
        is_tried = self._is_unasked and isinstance(error, Exception)
        is_refused = (is_tried or isinstance(error, ReplayRefused)) and self.rows.can_be_put_back
        with shielded():
            self._end(Phase.ENDED if is_refused else Phase.FAILED)
            if not self._can_be_undone_alone or not (on_purpose or is_tried):
                self.run.failed(str(self), error)
            message, progress = describe(error), None if self.is_deferred else self.progress
            try:
                self.run.ledger.record(
                    entries.drop(self.record, message)
                    if is_refused
                    else entries.fail(self.record, message, progress)
                )
                if is_refused:
                    self.run.look(Moments.after_refusal, self.record, error)
            except EtlManageError as problem:
                log.warning("The failure of %s is not on record: %s", self, problem)

    def skip(self, reason: str) -> None:
        if self.phase is Phase.ENDED:
            raise UsageError(f"{self} has ended, so it cannot be skipped. Use etlmanage retract.")
        self._skip_reason = safe_text(reason)
        if self.phase is Phase.FAILED:
            self.run.claims.skip(self.record.id, self._skip_reason)
            self._end(Phase.ENDED)
        elif self.phase is Phase.HANDED:
            self.run.free_target("skipping an increment")
            self.__exit__(None, None, None)

    def give_back(self) -> None:
        """It was handed out, and the script never entered it."""
        self._end(Phase.ENDED)
        self.run.ledger.give_back(self.record)

    # Checkpoints.

    def checkpoint(self, value: Any) -> None:
        self.require_inside("checkpoint()")
        if self.phase is Phase.IN_CHUNKS:
            raise UsageError(
                "checkpoint() inside a chunks() loop would commit part of a chunk, which a resumed "
                "run would load again. Remove it: chunks() checkpoints by itself."
            )
        self.save(Progress(position=encoding.encode(value, "The checkpoint")))
        self.phase, self._unsaved = Phase.OPEN, None

    def begin_chunks(self) -> None:
        self.require_inside("chunks()")
        if self.phase is not Phase.OPEN:
            raise UsageError(
                "A resumed run could not tell two chunks() loops apart. Chain the items into one "
                "loop, use a step for each, or call checkpoint() between them and check position."
            )
        self.phase = Phase.IN_CHUNKS

    def end_chunks(self, unsaved: Progress | None) -> None:
        """`unsaved` is where a loop ended that may have been reading ahead, or filtering."""
        if self.phase is Phase.IN_CHUNKS:
            self.phase = Phase.AFTER_CHUNKS
            self._unsaved = (unsaved, self.write.mark()) if unsaved else None

    def save(self, progress: Progress) -> None:
        """A checkpoint of the script's work."""
        if self._skip_reason:
            raise UsageError(f"{self} was skipped, so nothing more of it can be committed.")
        self.require_inside("A checkpoint")
        self.reading.verify(final=False)
        self.writer.copies.note_other_use()
        if not self.is_deferred and not self.run.may_count_for_others(self):
            self.rows.require_written(self.pending.peek().get("output", 0))
        self._commit_checkpoint(progress)

    def start_over(self, why: str) -> None:
        self.rows.clear_to_start_over(why)
        self.writer.note(target_rows=None, by_hand=False)
        self.progress = Progress(evidence=self.writer.evidence)
        heard = Progress(evidence=self.record.progress.evidence)
        self.record = replace(self.record, progress=heard)
        self._commit_checkpoint(self.progress)  # first, or a kill would resume past the cleanup
        self.rows.clean_up()

    def roll_back(self) -> None:
        """Drop the work since the last commit."""
        self.pending.reset()
        self.writer.evidence = self.progress.evidence
        self.write.roll_back()

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """A block whose writes and counts are undone if it raises."""
        counts, evidence = self.pending.peek(), self.writer.evidence
        self.rows.clear_put_off()
        try:
            with self.write.undoable():
                yield
        except Exception:
            self.pending.reset(counts)
            self.writer.evidence = evidence
            raise

    def close_if_idle(self) -> bool:
        """Let go of the target, unless that would lose work."""
        unsaved, self._unsaved = self._unsaved, None
        if unsaved and not self.write.wrote_since(unsaved[1]):  # so the loop was filtering
            self.save(unsaved[0])
        return self.write.close_if_idle()

    def _check_output(self) -> None:
        self.rows.clear_put_off()
        self.reading.verify(final=True)
        counted = self.pending.peek().get("output", 0)
        after = None
        if mending := self.writer.mending:
            mending.require_done()
            self.write.end_in_place(delete=False)
            self.writer.note(kept=mending.count_kept(after := self.write.count_rows()))
        elif self.is_replay and self.rows.cleared:
            self.writer.note(kept=self.rows.end_in_place())
            after = self.rows.check_replay(counted, self.writer.copies.key)
            self.reading.verify_replay(self.rows.cleared, after)
            self._check_uncovered()
        elif counted > 0 and not self.run.may_count_for_others(self):
            self.rows.require_written(counted)
        self.writer.note(only_deletes=self._has_deleted and not self._has_other_work())
        self.writer.count_left(after)

    def _has_other_work(self) -> bool:
        """Than `delete_missing`, which has committed its own if there was no other."""
        is_mixed = self._was_mixed or self.progress.is_checkpoint or self.write.is_dirty()
        return self._may_have_output and is_mixed

    def _check_uncovered(self) -> None:
        if self.rows.dropped and self.record.cause is not Cause.RESET:
            taken = self.writer.evidence.taken
            covered = self.run.ledger.read(taken_rows.covered_by, self.record, taken)
            self.reading.require_replayable(covered)

    def _commit_checkpoint(self, progress: Progress) -> None:
        if self.is_deferred:
            self.run.check()
            self.progress = replace(
                progress, counts=self.progress.counts, evidence=self.progress.evidence
            )
        else:
            if self.write.assignment.tables and self.write.wrote_by_hand():
                self.writer.note(by_hand=True)
            self._commit(progress)
            self.write.go_on()

    def _commit_finish(
        self, outcome: IncrementStatus, *, result: str | None = None, reason: str | None = None
    ) -> Entry:
        record, generation = self.record, self.record.generation + 1
        shrinks = record.allow_shrink and self.is_replay
        receipt = self._commit(
            replace(self.progress, result=result),
            generation=generation,
            finished_epoch=record.epoch,
            outcome=outcome,
            retracted=self.is_replay and outcome is IncrementStatus.SKIPPED,
            shrink_generation=generation if shrinks else record.shrink_generation,
        )
        return entries.finish(record, receipt, reason, upserts=self.run.output.upserts)

    def _commit(self, progress: Progress, counts: Counts | None = None, **state: Any) -> Receipt:
        run, counts = self.run, self.pending.peek() if counts is None else counts
        self.writer.note(dropped=self.record.progress.evidence.dropped + self.rows.dropped)
        total = add_counts(self.progress.counts, counts)
        progress = replace(progress, counts=total, evidence=self.writer.evidence)
        receipt = run.claims.receipt(
            self.record, self._claim.source, instance_id=run.ledger.id, progress=progress, **state
        )
        self.write.begin()
        with shielded():
            run.check()
            try:
                self.write.commit(receipt)
            except Superseded:
                run.ledger.lost()
                raise
            self.progress = progress
            self.pending.remove(counts)
        return receipt

    def _end(self, phase: Phase) -> None:
        self._become(phase)
        try:
            self.reading.close()
        finally:
            self.write.close()

    def _become(self, phase: Phase) -> None:
        self.phase = phase
        self.run.track(self)
