"""An attempt's output: taking the old back, and checking that the new is there."""

from __future__ import annotations

import logging
from collections.abc import Callable

from etlmanage.errors import CannotClear, ReplayRefused, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo import consumers, losses
from etlmanage.model import callbacks
from etlmanage.model.records import Action, Cause, Clearing
from etlmanage.model.wording import counted
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.targets.base import Output, RowCounts, Write
from etlmanage.targets.removed import unexplained

log = logging.getLogger("etlmanage")


class Rows:
    """`clean_up` calls the script's cleanup=, if it has one."""

    def __init__(
        self, claim: Claim, output: Output, write: Write, clean_up: Callable[[], object]
    ) -> None:
        self._claim, self._output, self._write, self._call_cleanup = claim, output, write, clean_up
        self.cleared: RowCounts = {}
        self.dropped = 0
        """How many of its rows it has deleted from tables with a key."""
        self._is_put_off = False
        self._was_cleaned_up = False
        self._is_borne_out = claim.record.progress.is_checkpoint or (
            output.clearing is not Clearing.TABLES
        )

    @property
    def can_be_put_back(self) -> bool:
        """Whether it is a replay whose rollback leaves the increment as it was."""
        return self._claim.record.action is not Action.LOAD and not self._was_cleaned_up

    def clear_for_attempt(self, gone: int) -> None:
        """Take back what a replay replaces, or what a failed attempt may have left.

        `gone` is how many rows of its last load the input is known to have lost.
        """
        record, left_output = self._claim.record, self._claim.left_output
        if record.action is Action.LOAD:
            if record.attempts > 1 and not record.progress.is_checkpoint:
                self._delete(required=False)
                self.clean_up()
        elif record.is_mending:
            self._write.begin_mending()
        elif not record.keep_rows and (left_output or record.attempts > 1):
            if left_output:
                self._require_clearing()
            left_output = left_output and record.cause is not Cause.RESET  # its table may be gone
            # A job's own rows go when it first needs the target, which its steps use first.
            self._is_put_off = record.id == record.piece.scope_id and record.action is Action.REPLAY
            if not self._is_put_off:
                self._remember_keys()
                self._delete(required=left_output)
            if gone and self._must_lose_nothing and self._would_drop(gone):
                raise ReplayRefused(
                    f"The replay of {record.label} of {record.job} was refused: its input has lost "
                    f"{counted(gone, 'row')} since it was loaded, which the replay would drop for "
                    "good. Nothing was cleared. If they may go, replay it with --allow-shrink."
                )
            self.clean_up()

    def clear_put_off(self) -> None:
        if self._is_put_off:
            self._delete(required=self._claim.left_output)
            self._is_put_off = False

    def clear_to_start_over(self, why: str) -> None:
        if not self._can_clear():
            raise self._cannot_clear(why)
        log.warning("%s starts over, because %s.", self._claim.record.label, why)
        self._delete(required=True)

    def clean_up(self) -> None:
        if self._output.cleanup:
            self._was_cleaned_up = True
            callbacks.refuse_lazy(self._call_cleanup(), "cleanup=")

    def end_in_place(self) -> int:
        """Deal with keyed rows that a replay has not written again. Returns how many stay."""
        shrinks = self._claim.record.allow_shrink
        left = self._write.end_in_place(delete=shrinks) if self.cleared else 0
        self.dropped += left * shrinks
        return left * (not shrinks)

    def check_replay(self, output: int, key: tuple[str, ...]) -> RowCounts:
        """Raise ReplayRefused unless the replay has put as much back as it took.

        `key` is the source's, if this attempt was a plain copy.
        """
        record, rows = self._claim.record, self._write.count_rows()
        undone = f"The replay of increment {record.id} of {record.job} was rolled back"
        if output > 0 and not any(rows.values()):
            raise ReplayRefused(
                f"{undone}: it counted {output:,} output rows, and no row in tables= carries its "
                "id, so they could never be cleared. Write the id into each row's increment_id."
            )
        for name, before in self.cleared.items():
            if rows[name] < before and not record.allow_shrink and not self._has_key(name):
                raise ReplayRefused(
                    f"{undone}: it would have replaced {before:,} rows with {rows[name]:,} in "
                    f"{name}. The source may have expired or moved on. If fewer rows are right, "
                    "replay it with --allow-shrink."
                )
        for name, forgotten in self._write.count_forgotten().items():
            if forgotten and self._claim.last and key == self._claim.last.progress.evidence.key:
                raise ReplayRefused(
                    f"{undone}: {name} would have lost {counted(forgotten, 'row')} that the source "
                    "no longer has in this window. If they may go, replay it with --allow-shrink."
                )
        return rows

    def require_written(self, output: int) -> None:
        """Refuse a count of output that the target does not bear out."""
        self._is_borne_out = self._is_borne_out or self._write.has_output()
        if output > 0 and not self._is_borne_out:
            record = self._claim.record
            raise UsageError(
                f"{record.job} counted {output:,} output rows in {record.label}, and wrote "
                "nothing through its connection. Write through that, not through a connection of "
                "your own, and commit an ORM Session before the block ends. For output that goes "
                "elsewhere, count it under another name, or pass cleanup= to job_instance."
            )

    def trust_counts(self) -> None:
        """For counts that etlmanage makes itself, wherever the script sends the items."""
        self._is_borne_out = True

    @property
    def _must_lose_nothing(self) -> bool:
        record = self._claim.record
        return record.action is Action.REPLAY and not record.allow_shrink

    def _remember_keys(self) -> None:
        """New rows can make up the number of a plain copy, but not its keys."""
        if self._must_lose_nothing and self._claim.last:
            evidence, output = self._claim.last.progress.evidence, self._output
            unkeyed = (table for table in output.tables if table not in output.keys)
            copied = [table for table in unkeyed if str(table).lower() in evidence.copied]
            self._write.remember_keys(copied, evidence.key)

    def _would_drop(self, gone: int) -> bool:
        """Whether the job or a consumer still has output from those rows, and would lose it."""
        last, ledger = self._claim.last, self._write.assignment.ledger
        assert last
        if self._output.cleanup:  # after an earlier try, the output may be gone already
            return not ledger.read(increments.first_failure, self._claim.record)
        if self._output.upserts:  # rows that were updated have moved on with their values
            return False
        if any(rows for name, rows in self.cleared.items() if not self._has_key(name)):
            return True
        still_there = {name.lower(): rows for name, rows in self.cleared.items()}
        is_pruned = unexplained(ledger.job, last, still_there) or not any(still_there.values())
        if is_pruned and gone > losses.taken_over(ledger.job, last):
            return ledger.read(consumers.has_followers, [last.id])
        return False

    def _delete(self, *, required: bool) -> None:
        in_place = self._claim.record.action is Action.REPLAY
        self.cleared = self._write.clear(required=required, in_place=in_place)
        if not in_place:
            self.dropped += sum(rows for name, rows in self.cleared.items() if self._has_key(name))

    def _has_key(self, name: str) -> bool:
        return name.lower() in (str(one).lower() for one in self._output.keys)

    def _can_clear(self) -> bool:
        output, spared = self._output, self._write.assignment.input_table
        return bool(output.cleanup or output.upserts or set(output.tables) - {spared})

    def _require_clearing(self) -> None:
        output, record = self._output, self._claim.record
        if record.is_abandoned:
            if output.target.promises.receipts and not self._can_clear():
                raise self._cannot_clear("its run was abandoned")
        elif not self._can_clear() or (
            record.action is Action.RETRACT and output.clearing is Clearing.UPSERTS
        ):
            raise self._cannot_clear(f"it is due for a {record.action}")

    def _cannot_clear(self, why: str) -> CannotClear:
        record, job = self._claim.record, self._write.assignment.ledger.job.arguments
        move = f"etlmanage skip {job} --increment {record.id} --reason ..."
        if record.source_id is None and (record.is_loading or record.is_abandoned):
            move = f"etlmanage abandon {record.piece.scope_id} --keep-rows"
        elif record.action is Action.REPLAY:
            move += f", or: etlmanage replay {job} --increment {record.id} --keep-rows"
        return CannotClear(
            f"Increment {record.id} of {record.job} must be cleared, because {why}, and the job "
            "declares no way to do that. Pass tables= or cleanup= to job_instance, or keep its "
            f"rows: {move}"
        )
