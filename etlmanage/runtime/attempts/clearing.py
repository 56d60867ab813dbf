"""Clearing what an increment wrote before: for a replay, a retraction or another try."""

from __future__ import annotations

import logging
from collections.abc import Callable

from etlmanage.errors import CannotClear, ReplayRefused
from etlmanage.ledger import increments
from etlmanage.ledger.redo import consumers, losses
from etlmanage.model import callbacks
from etlmanage.model.records import Action, Cause, Clearing
from etlmanage.model.wording import counted
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.targets.base_write import RowCounts, Write
from etlmanage.targets.job_output import Output
from etlmanage.targets.removed import unexplained_losses

log = logging.getLogger("etlmanage")


class Clearer:
    """Clears an increment's old output for one attempt.

    `cleanup` calls the script's cleanup= with that attempt, if the job has one.
    """

    def __init__(
        self, claim: Claim, output: Output, write: Write, cleanup: Callable[[], object] | None
    ) -> None:
        self._claim = claim
        self._record = claim.record
        self._output = output
        self._write = write
        self._cleanup = cleanup
        self._is_postponed = False
        self._was_cleaned_up = False
        self.cleared: RowCounts = {}
        """The rows that the increment had when it was cleared."""
        self.dropped = 0
        """How many of the increment's rows have been deleted from tables with a key."""

    @property
    def can_be_put_back(self) -> bool:
        """Whether the attempt is a replay whose rollback leaves the increment as it was."""
        return self._record.action is not Action.LOAD and not self._was_cleaned_up

    def has_key(self, table_name: str) -> bool:
        return any(str(table).lower() == table_name.lower() for table in self._output.keys)

    def clear_for_attempt(self, rows_gone: int) -> None:
        """Clear what a replay replaces, or what a failed attempt may have left.

        `rows_gone` is how many rows of its last load the input is known to have lost.
        """
        record = self._record
        was_tried = record.attempts > 1
        if self._output.is_mirror:
            return
        if record.action is Action.LOAD:
            if was_tried and not record.progress.is_checkpoint:
                self._delete(required=False)
                self.clean_up()
        elif record.is_mending:
            self._write.begin_mending()
        elif not record.keep_rows and (self._claim.left_output or was_tried):
            self._clear_last_load(rows_gone)

    def clear_postponed(self) -> None:
        """Clear a job's own rows, if that has waited for the job's first use of the target."""
        if self._is_postponed:
            self._delete(required=self._claim.left_output)
            self._is_postponed = False

    def clear_to_start_over(self, why: str) -> None:
        if not self._can_clear():
            raise self._cannot_clear(why)
        log.warning("%s starts over, because %s.", self._record.label, why)
        self._delete(required=True)

    def clean_up(self) -> None:
        if self._cleanup:
            self._was_cleaned_up = True
            callbacks.refuse_lazy(self._cleanup(), "cleanup=")

    def end_in_place(self) -> int:
        """Keep or delete the keyed rows that a replay has not written again.

        They are deleted if the replay may shrink. Returns how many are kept.
        """
        may_shrink = self._record.allow_shrink
        not_rewritten = self._write.end_in_place(delete=may_shrink)
        if not may_shrink:
            return not_rewritten
        self.dropped += not_rewritten
        return 0

    def _clear_last_load(self, rows_gone: int) -> None:
        """Clear for a replay or a retraction."""
        record = self._record
        if self._claim.left_output:
            self._require_way_to_clear()
        # A job's own rows go when it first needs the target, which its steps use first.
        self._is_postponed = record.id == record.piece.scope_id and record.action is Action.REPLAY
        if not self._is_postponed:
            self._remember_keys()
            # After a reset, the table may be gone.
            self._delete(required=self._claim.left_output and record.cause is not Cause.RESET)
        if rows_gone and self._must_lose_nothing and self._would_drop(rows_gone):
            raise ReplayRefused(
                f"The replay of {record.label} of {record.job} was refused: its input has lost "
                f"{counted(rows_gone, 'row')} since it was loaded, which the replay would drop for "
                "good. Nothing was cleared. If they may go, replay it with --allow-shrink."
            )
        self.clean_up()

    @property
    def _must_lose_nothing(self) -> bool:
        return self._record.action is Action.REPLAY and not self._record.allow_shrink

    def _remember_keys(self) -> None:
        """Note the keys of a plain copy. New rows can make up its number of rows, but not those."""
        last_load = self._claim.last_load
        if not self._must_lose_nothing or not last_load:
            return
        evidence = last_load.progress.evidence
        copied_tables = [
            table
            for table in self._output.tables
            if table not in self._output.keys and str(table).lower() in evidence.copied
        ]
        self._write.remember_keys(copied_tables, evidence.key)

    def _would_drop(self, rows_gone: int) -> bool:
        """Whether the job or a consumer still has output from those rows, and would lose it."""
        last_load = self._claim.last_load
        assert last_load
        ledger = self._write.assignment.ledger
        if self._output.cleanup:  # after an earlier try, the output may be gone already
            return not ledger.read(increments.first_failure, self._record)
        if self._output.upserts:  # rows that were updated have moved on with their values
            return False
        if any(rows for table, rows in self.cleared.items() if not self.has_key(table)):
            return True
        still_there = {table.lower(): rows for table, rows in self.cleared.items()}
        is_emptied = not any(still_there.values())
        is_pruned = unexplained_losses(ledger.job, last_load, still_there) or is_emptied
        if is_pruned and rows_gone > losses.taken_over(ledger.job, last_load):
            return ledger.read(consumers.has_followers, [last_load.id])
        return False

    def _delete(self, *, required: bool) -> None:
        in_place = self._record.action is Action.REPLAY
        self.cleared = self._write.clear(required=required, in_place=in_place)
        if not in_place:
            self.dropped += sum(rows for table, rows in self.cleared.items() if self.has_key(table))

    def _can_clear(self) -> bool:
        output = self._output
        clearable_tables = set(output.tables) - {self._write.assignment.input_table}
        return bool(output.cleanup or output.upserts or clearable_tables)

    def _require_way_to_clear(self) -> None:
        record = self._record
        if record.is_abandoned:
            if self._output.target.promises.receipts and not self._can_clear():
                raise self._cannot_clear("its run was abandoned")
            return
        retracts_upserts = (
            record.action is Action.RETRACT and self._output.clearing is Clearing.UPSERTS
        )
        if retracts_upserts or not self._can_clear():
            raise self._cannot_clear(f"it is due for a {record.action}")

    def _cannot_clear(self, why: str) -> CannotClear:
        record = self._record
        job = self._write.assignment.ledger.job.arguments
        command = f"etlmanage skip {job} --increment {record.id} --reason ..."
        if record.source_id is None and (record.is_loading or record.is_abandoned):
            command = f"etlmanage abandon {record.piece.scope_id} --keep-rows"
        elif record.action is Action.REPLAY:
            command += f", or: etlmanage replay {job} --increment {record.id} --keep-rows"
        return CannotClear(
            f"Increment {record.id} of {record.job} must be cleared, because {why}, and the job "
            "declares no way to do that. Pass tables= or cleanup= to job_instance, or keep its "
            f"rows: {command}"
        )
