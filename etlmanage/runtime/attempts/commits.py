"""An attempt's commits in the target: its checkpoints and its finish, each with a receipt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from etlmanage.errors import Superseded
from etlmanage.ledger import entries
from etlmanage.ledger.entries import Entry
from etlmanage.ledger.runs.tally import Tally
from etlmanage.model.records import Action, Counts, IncrementStatus, Progress, Receipt, add_counts
from etlmanage.runtime.attempts.claims import Claim, Claims
from etlmanage.runtime.attempts.clearing import Clearer
from etlmanage.runtime.process.signals import shielded
from etlmanage.targets.base_write import Write
from etlmanage.targets.job_output import Output
from etlmanage.writing.writer import Writer


class Commits:
    """Commits and rolls back the work of one attempt, and knows how far that has got.

    `check_run` raises once the run may commit nothing more.
    """

    def __init__(
        self,
        *,
        claim: Claim,
        claims: Claims,
        output: Output,
        write: Write,
        writer: Writer,
        clearer: Clearer,
        pending: Tally,
        check_run: Callable[[], None],
    ) -> None:
        self._source = claim.source
        self._claims = claims
        self._output = output
        self._write = write
        self._writer = writer
        self._clearer = clearer
        self._pending = pending
        self._check_run = check_run
        self.record = claim.record
        """The increment, with the progress that the attempt builds on."""
        self.progress = claim.record.progress
        """The progress at the last checkpoint."""
        self.is_replay = claim.record.action is not Action.LOAD
        self.are_deferred = self.is_replay or not output.target.promises.checkpoints
        """Whether checkpoints wait for the end, so that all of the work commits or none."""

    def total(self, name: str) -> int:
        """Add up a count over all attempts, committed or not."""
        return self.progress.counts.get(name, 0) + self._pending.peek().get(name, 0)

    def checkpoint(self, progress: Progress) -> None:
        """Commit the work so far with this progress. A deferred checkpoint is only remembered."""
        if self.are_deferred:
            self._check_run()
            self.progress = replace(
                progress, counts=self.progress.counts, evidence=self.progress.evidence
            )
            return
        if self._write.assignment.tables and self._write.wrote_by_hand():
            self._writer.note(by_hand=True)
        self._commit(progress, self._pending.peek())
        self._write.begin_next()

    def commit_deletion(self, rows: int) -> None:
        """Commit a `delete_missing`. The position stays, and the other counts stay pending."""
        self._commit(self.progress, {"deleted": rows})
        self._write.begin_next()

    def finish(
        self, outcome: IncrementStatus, *, result: str | None = None, reason: str | None = None
    ) -> Entry:
        """Make the last commit, and return the entry that records it in the ledger."""
        record = self.record
        generation = record.generation + 1
        # After a restore, a mirror's increment is loaded again with whatever has changed by then.
        is_mirrored_again = self._output.is_mirror and generation > 1
        may_shrink = (record.allow_shrink and self.is_replay) or is_mirrored_again
        receipt = self._commit(
            replace(self.progress, result=result),
            self._pending.peek(),
            generation=generation,
            finished_epoch=record.epoch,
            outcome=outcome,
            retracted=self.is_replay and outcome is IncrementStatus.SKIPPED,
            shrink_generation=generation if may_shrink else record.shrink_generation,
        )
        return entries.finish(record, receipt, reason, upserts=self._output.upserts)

    def start_over(self, why: str) -> None:
        """Clear what earlier attempts have committed, and go back to the increment's beginning."""
        self._clearer.clear_to_start_over(why)
        self._writer.note(target_rows=None, by_hand=False)
        self.progress = Progress(evidence=self._writer.evidence)
        evidence_on_record = self.record.progress.evidence
        self.record = replace(self.record, progress=Progress(evidence=evidence_on_record))
        self.checkpoint(self.progress)  # first, or a kill would resume past the cleanup
        self._clearer.clean_up()

    def roll_back(self) -> None:
        """Drop the work since the last commit."""
        self._pending.reset()
        self._writer.evidence = self.progress.evidence
        self._write.roll_back()

    @contextmanager
    def undoable(self) -> Iterator[None]:
        """A block whose writes and counts are undone if it raises."""
        counts = self._pending.peek()
        evidence = self._writer.evidence
        self._clearer.clear_postponed()
        try:
            with self._write.undoable():
                yield
        except Exception:
            self._pending.reset(counts)
            self._writer.evidence = evidence
            raise

    def _commit(self, progress: Progress, counts: Counts, **receipt_fields: Any) -> Receipt:
        ledger = self._claims.ledger
        self._writer.note(dropped=self.record.progress.evidence.dropped + self._clearer.dropped)
        total_counts = add_counts(self.progress.counts, counts)
        progress = replace(progress, counts=total_counts, evidence=self._writer.evidence)
        receipt = self._claims.receipt(
            self.record, self._source, instance_id=ledger.id, progress=progress, **receipt_fields
        )
        self._write.begin()
        with shielded():
            self._check_run()
            try:
                self._write.commit(receipt)
            except Superseded:
                ledger.note_superseded()
                raise
            self.progress = progress
            self._pending.remove(counts)
        return receipt
