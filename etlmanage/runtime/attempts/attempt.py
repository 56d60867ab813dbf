"""One attempt at an increment: its `with` block, and what a script may do inside that."""

from __future__ import annotations

import logging
import os
import threading
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from typing import Any, Protocol

from etlmanage.errors import EtlManageError, ReplayRefused, UsageError, WorkFailed
from etlmanage.ledger import entries
from etlmanage.ledger.entries import Entry
from etlmanage.ledger.rows import remember_secrets
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.ledger.runs.tally import Tally
from etlmanage.model import encoding
from etlmanage.model.evidence import NO_EVIDENCE
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Progress
from etlmanage.runtime.attempts.claims import Claim, Claims
from etlmanage.runtime.attempts.clearing import Clearer
from etlmanage.runtime.attempts.commits import Commits
from etlmanage.runtime.attempts.input_evidence import note_input
from etlmanage.runtime.attempts.output_check import OutputCheck
from etlmanage.runtime.attempts.phases import INSIDE_BLOCK, OVER, Phase
from etlmanage.runtime.exits import is_clean
from etlmanage.runtime.moments import Checked, Moments
from etlmanage.runtime.process.signals import shielded
from etlmanage.runtime.units import Unit
from etlmanage.secrets.error_text import describe, safe_text
from etlmanage.sources.base import Reading
from etlmanage.targets.base_write import Assignment
from etlmanage.targets.job_output import Output
from etlmanage.writing.writer import Writer

log = logging.getLogger("etlmanage")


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
    def note_target_use(self, attempt: Attempt) -> None: ...
    def note_failure(self, name: str, error: BaseException) -> None: ...
    def may_count_for_others(self, attempt: Attempt) -> bool: ...


class Attempt:
    """One try at an increment. Its rows commit with its receipt, and then the ledger records it."""

    def __init__(
        self, run: Owner, claim: Claim, reading: Reading, pending: Tally | None = None
    ) -> None:
        remember_secrets(claim.record)
        self.run = run
        self.reading = reading
        self.kind = claim.source.kind if claim.source else None
        self.pending = pending or Tally()
        """The counts since the last commit."""
        self.thread = threading.get_ident()
        self._output = output = reading.output(run.output)
        self.write = output.target.write(_assignment(run, output, claim, reading))
        last_evidence = claim.last_load.progress.evidence if claim.last_load else NO_EVIDENCE
        self.writer = Writer(run, self.write, reading, last_evidence)
        cleanup = partial(output.cleanup, self) if output.cleanup else None
        self._clearer = Clearer(claim, output, self.write, cleanup)
        self.output_check = OutputCheck(
            claim=claim,
            output=output,
            reading=reading,
            write=self.write,
            writer=self.writer,
            clearer=self._clearer,
        )
        self.commits = Commits(
            claim=claim,
            claims=run.claims,
            output=output,
            write=self.write,
            writer=self.writer,
            clearer=self._clearer,
            pending=self.pending,
            check_run=run.check,
        )
        self._claim = claim
        self._has_deleted = claim.source is None and bool(claim.record.progress.evidence.taken)
        self._deleted_amid_other_work = False
        self._has_lent_connection = False
        self._may_have_output = claim.record.progress.is_checkpoint
        self._skip_reason: str | None = None
        self._unsaved_chunks: tuple[Progress, object] | None = None
        """Where a chunks() loop ended without a checkpoint, and the write's mark at that time."""
        self.phase = Phase.HANDED_OUT
        run.track(self)

    def __str__(self) -> str:
        return self.record.label

    @property
    def record(self) -> IncrementRecord:
        return self.commits.record

    @property
    def progress(self) -> Progress:
        return self.commits.progress

    @property
    def is_replay(self) -> bool:
        return self.commits.is_replay

    @property
    def is_inside(self) -> bool:
        """Whether its block has been entered, and not yet left."""
        return self.phase in INSIDE_BLOCK

    @property
    def position(self) -> Any:
        if self.progress.position is None:
            return self.reading.first_position(self.progress)
        return encoding.decode(self.progress.position)

    def require_inside(self, what: str) -> None:
        if not self.is_inside or os.getpid() != self.run.pid:
            raise UsageError(f"{what} of {self} works only inside its `with` block and process.")

    # Using the target.

    def connection(self) -> Any:
        self.require_inside("connection")
        self._may_have_output = True
        self._has_lent_connection = True
        self.writer.copies.note_other_use()
        self.run.note_target_use(self)
        if self.kind is None:
            self.run.unit.has_lent_connection = True
        self._clearer.clear_postponed()
        return self.write.connection()

    def put(self, table: object, rows: object, timezone: tzinfo | None) -> int:
        self.require_inside("write()")
        self._may_have_output = True
        self.run.note_target_use(self)
        self._clearer.clear_postponed()
        written = self.writer.put(table, rows, timezone)
        self.pending.add({"output": written})
        return written

    def delete_missing(
        self, table: object, present: object, max_share: float, timezone: tzinfo | None
    ) -> int:
        """Delete missing rows. To hold no locks, commit at once if no other work would go along."""
        self.require_inside("delete_missing()")
        self._has_deleted = True
        can_commit_alone = (
            self.phase is Phase.OPEN and not self.commits.are_deferred and not self.write.is_dirty()
        )
        self._clearer.clear_postponed()
        deleted = self.writer.delete_missing(table, present, max_share, timezone)
        self.pending.add({"deleted": deleted})
        if can_commit_alone:
            self.commits.commit_deletion(deleted)
        else:
            self._deleted_amid_other_work = True
        return deleted

    def close_if_idle(self) -> bool:
        """Let go of the target, unless that would lose work."""
        if self._unsaved_chunks:
            progress, mark = self._unsaved_chunks
            self._unsaved_chunks = None
            if not self.write.wrote_since(mark):  # so the loop was filtering, not reading ahead
                self.save(progress)
        return self.write.close_if_idle()

    # Checkpoints.

    def checkpoint(self, value: Any) -> None:
        self.require_inside("checkpoint()")
        if self.phase is Phase.IN_CHUNKS:
            raise UsageError(
                "checkpoint() inside a chunks() loop would commit part of a chunk, which a resumed "
                "run would load again. Remove it: chunks() checkpoints by itself."
            )
        self.save(Progress(position=encoding.encode(value, "The checkpoint")))
        self.phase = Phase.OPEN
        self._unsaved_chunks = None

    def begin_chunks(self) -> None:
        self.require_inside("chunks()")
        if self.phase is not Phase.OPEN:
            raise UsageError(
                "A resumed run could not tell two chunks() loops apart. Chain the items into one "
                "loop, use a step for each, or call checkpoint() between them and check position."
            )
        self.phase = Phase.IN_CHUNKS

    def end_chunks(self, unsaved: Progress | None) -> None:
        """Leave a chunks() loop. `unsaved` is its end, if it may have read ahead or filtered."""
        if self.phase is Phase.IN_CHUNKS:
            self.phase = Phase.AFTER_CHUNKS
            self._unsaved_chunks = (unsaved, self.write.write_marker()) if unsaved else None

    def save(self, progress: Progress) -> None:
        """Check the script's work so far, and make a checkpoint of it."""
        if self._skip_reason:
            raise UsageError(f"{self} was skipped, so nothing more of it can be committed.")
        self.require_inside("A checkpoint")
        self.reading.verify(final=False)
        self.writer.copies.note_other_use()
        if not self.commits.are_deferred and not self.run.may_count_for_others(self):
            self.output_check.require_written(self.pending.peek().get("output", 0))
        self.commits.checkpoint(progress)

    # Entering the block.

    def __enter__(self) -> Attempt:
        if self.phase is not Phase.HANDED_OUT:
            raise UsageError(
                f"{self} can be entered once. To try again, iterate over its plan anew."
            )
        self.run.check()
        self.run.free_target("an increment")
        self.open(threading.get_ident())
        return self

    def open(self, thread: int) -> None:
        """Begin the work, in that thread, and clear what must not stay of earlier attempts."""
        self.thread = thread
        self._set_phase(Phase.OPEN)
        try:
            is_shared_with_script = self.run.unit.target and self.run.unit.has_lent_connection
            if self.progress.is_checkpoint or is_shared_with_script:
                self.writer.copies.note_other_use()
            rows_gone = note_input(self.run, self._claim, self.reading, self.writer)
            self.commits.progress = replace(self.progress, evidence=self.writer.evidence)
            if self._claim.is_outdated:
                self.commits.start_over("its content changed after a checkpoint")
            elif self._claim.has_receipt and not self.is_replay and self.write.committed_early():
                why = "an earlier attempt committed by itself, without its receipt"
                self.commits.start_over(why)
            else:
                self._clearer.clear_for_attempt(rows_gone)
            self.reading.prepare(self.write)
            # So that what was done here is not taken for the script's own writes.
            if not self.commits.are_deferred and self.write.was_used and self.write.is_dirty():
                self.commits.checkpoint(self.progress)
        except BaseException as error:
            self.fail(error)
            raise

    # Leaving the block.

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if os.getpid() != self.run.pid:  # a forked child is leaving its parent's block
            return
        if error is not None:
            explained = self.write.explain(error)
            self.fail(explained, on_purpose=is_clean(error))
            if self._skip_reason and self.phase is Phase.FAILED and isinstance(error, Exception):
                self.skip(self._skip_reason)
            if explained is not error:
                raise explained
        elif self.phase in OVER:  # a task or generator outlived its job
            raise WorkFailed(f"{self} was rolled back when its job ended. Leave its block first.")
        elif self.phase is Phase.IN_CHUNKS and not self._skip_reason:
            log.warning("%s stays unfinished: its chunks() loop was left early.", self)
            self.fail(EtlManageError("Its chunks() loop was left early."), on_purpose=True)
        else:
            try:
                with shielded():
                    self.run.unit.record(self.run.ledger, self.finish())
            except ReplayRefused:
                if not (self._is_automatic_replay and self._can_be_undone_alone):
                    raise

    def finish(self, result: str | None = None) -> Entry:
        """Commit in the target, and return the entry that the ledger must then record."""
        try:
            if reason := self._skip_reason:
                self.commits.roll_back()
                if self._clearer.can_be_put_back:
                    entry = entries.drop(self.record, f"Skipped: {reason}")
                else:
                    entry = self.commits.finish(IncrementStatus.SKIPPED, reason=reason)
            elif self.record.action is Action.RETRACT:
                self.output_check.require_covered_replayable()
                entry = self.commits.finish(IncrementStatus.SKIPPED)
            else:
                self._check_load()
                entry = self.commits.finish(IncrementStatus.DONE, result=result)
        except BaseException as error:
            self.fail(error)
            raise
        self._end(Phase.ENDED)
        return replace(entry, can_be_put_back=self._clearer.can_be_put_back)

    def fail(self, error: BaseException, *, on_purpose: bool = False) -> None:
        """Roll back, and record the failure. Unless it is `on_purpose`, it fails the run too.

        This never raises a database's error: the one that ended the attempt matters more.
        """
        if self.phase in OVER:
            return
        used_its_only_try = self._is_automatic_replay and isinstance(error, Exception)
        is_refused = isinstance(error, ReplayRefused) and self._clearer.can_be_put_back
        is_withdrawn = used_its_only_try or is_refused
        with shielded():
            self._end(Phase.ENDED if is_withdrawn else Phase.FAILED)
            spares_run = self._can_be_undone_alone and (on_purpose or used_its_only_try)
            if not spares_run:
                self.run.note_failure(str(self), error)
            message = describe(error)
            try:
                if is_withdrawn:
                    self.run.ledger.record(entries.drop(self.record, message))
                    self.run.run_checks(Moments.after_refusal, self.record, error)
                else:
                    committed = None if self.commits.are_deferred else self.progress
                    self.run.ledger.record(entries.fail(self.record, message, committed))
            except EtlManageError as problem:
                log.warning("The failure of %s is not on record: %s", self, problem)

    def skip(self, reason: str) -> None:
        if self.phase is Phase.ENDED:
            raise UsageError(f"{self} has ended, so it cannot be skipped. Use etlmanage retract.")
        self._skip_reason = safe_text(reason)
        if self.phase is Phase.FAILED:
            self.run.claims.skip(self.record.id, self._skip_reason)
            self._end(Phase.ENDED)
        elif self.phase is Phase.HANDED_OUT:
            self.run.free_target("skipping an increment")
            self.__exit__(None, None, None)

    def give_back(self) -> None:
        """Release an increment that was handed out, and that the script never entered."""
        self._end(Phase.ENDED)
        self.run.ledger.give_back(self.record)

    @property
    def _is_automatic_replay(self) -> bool:
        """Whether it is the recount's replay, which has one try and must not block the job."""
        return self.record.is_for_late_rows and self._clearer.can_be_put_back

    @property
    def _can_be_undone_alone(self) -> bool:
        """Whether its rollback leaves the other work of an atomic job as it is."""
        if not self.run.unit.target:
            return True
        mending = self.writer.mending
        return mending is not None and not mending.has_written and not self._has_lent_connection

    def _check_load(self) -> None:
        """Check the input and the output, and complete the evidence, for the last commit."""
        self._clearer.clear_postponed()
        self.reading.verify(final=True)
        rows_after = self.output_check.before_finish(
            self.pending.peek().get("output", 0),
            may_count_for_others=self.run.may_count_for_others(self),
        )
        only_deletes = self._has_deleted and not self._did_more_than_delete()
        self.writer.note_target_rows(rows_after)
        if self._output.is_mirror:
            only_deletes = not any((self.writer.evidence.target_rows or {}).values())
        self.writer.note(only_deletes=only_deletes)

    def _did_more_than_delete(self) -> bool:
        # A delete_missing() that was the only work has committed, so the write is not dirty.
        has_other_work = (
            self._deleted_amid_other_work or self.progress.is_checkpoint or self.write.is_dirty()
        )
        return self._may_have_output and has_other_work

    def _end(self, phase: Phase) -> None:
        self._set_phase(phase)
        try:
            self.reading.close()
        finally:
            self.write.close()

    def _set_phase(self, phase: Phase) -> None:
        self.phase = phase
        self.run.track(self)


def _assignment(run: Owner, output: Output, claim: Claim, reading: Reading) -> Assignment:
    return Assignment(
        record=claim.record,
        ledger=run.ledger,
        tables=output.tables,
        keys=output.keys,
        input_table=reading.input_table,
        has_receipt=claim.has_receipt,
        lock_wait=run.claims.lock_wait(claim.record),
    )
