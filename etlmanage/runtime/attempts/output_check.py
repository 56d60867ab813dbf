"""Checking, before a commit, that an attempt's output is really in the target."""

from __future__ import annotations

from etlmanage.errors import ReplayRefused, UsageError
from etlmanage.ledger.redo import taken_rows
from etlmanage.model.records import Action, Cause, Clearing
from etlmanage.model.wording import counted
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.attempts.clearing import Clearer
from etlmanage.sources.base import Reading
from etlmanage.targets.base_write import RowCounts, Write
from etlmanage.targets.job_output import Output
from etlmanage.writing.writer import Writer


class OutputCheck:
    """Refuses a commit whose counted rows were never written, or a replay that would lose rows."""

    def __init__(
        self,
        *,
        claim: Claim,
        output: Output,
        reading: Reading,
        write: Write,
        writer: Writer,
        clearer: Clearer,
    ) -> None:
        self._record = claim.record
        self._last_load = claim.last_load
        self._reading = reading
        self._write = write
        self._writer = writer
        self._clearer = clearer
        self._trusts_counts = (
            claim.record.progress.is_checkpoint or output.clearing is not Clearing.TABLES
        )
        """Set once a write has been seen, or if the output may go where none can be seen."""

    def trust_counts(self) -> None:
        """Accept any count of output: etlmanage makes it, wherever the script sends the items."""
        self._trusts_counts = True

    def require_written(self, output_count: int) -> None:
        """Raise UsageError if the script has counted output, and written nothing to the target."""
        self._trusts_counts = self._trusts_counts or self._write.has_output()
        if output_count > 0 and not self._trusts_counts:
            record = self._record
            raise UsageError(
                f"{record.job} counted {output_count:,} output rows in {record.label}, and wrote "
                "nothing through its connection. Write through that, not through a connection of "
                "your own, and commit an ORM Session before the block ends. For output that goes "
                "elsewhere, count it under another name, or pass cleanup= to job_instance."
            )

    def before_finish(self, output_count: int, *, may_count_for_others: bool) -> RowCounts | None:
        """Check all of the output. Returns the increment's rows, if they had to be counted."""
        if mending := self._writer.mending:
            mending.require_done()
            self._write.end_in_place(delete=False)
            rows_after = self._write.count_rows()
            self._writer.note(kept=mending.count_kept(rows_after))
            return rows_after
        if self._record.action is not Action.LOAD and self._clearer.cleared:
            self._writer.note(kept=self._clearer.end_in_place())
            rows_after = self._check_replay(output_count, self._writer.copies.key)
            self._reading.verify_replay(self._clearer.cleared, rows_after)
            self.require_covered_replayable()
            return rows_after
        if output_count > 0 and not may_count_for_others:
            self.require_written(output_count)
        return None

    def require_covered_replayable(self) -> None:
        """Raise ReplayRefused if deleted keyed rows covered older ones that cannot come back.

        The increments from which this one had taken those rows over must be loaded again.
        """
        if self._clearer.dropped and self._record.cause is not Cause.RESET:
            ledger = self._write.assignment.ledger
            covered = ledger.read(taken_rows.covered_by, self._record, self._writer.evidence.taken)
            self._reading.require_replayable(covered)

    def _check_replay(self, output_count: int, source_key: tuple[str, ...]) -> RowCounts:
        """Count the increment's rows. Raises ReplayRefused if fewer were put back than cleared.

        `source_key` is empty unless this attempt was a plain copy.
        """
        record = self._record
        rows_after = self._write.count_rows()
        rolled_back = f"The replay of increment {record.id} of {record.job} was rolled back"
        if output_count > 0 and not any(rows_after.values()):
            raise ReplayRefused(
                f"{rolled_back}: it counted {output_count:,} output rows, and no row in tables= "
                "carries its id, so they could never be cleared. Write the id into each row's "
                "increment_id."
            )
        for table, before in self._clearer.cleared.items():
            after = rows_after[table]
            if after < before and not record.allow_shrink and not self._clearer.has_key(table):
                raise ReplayRefused(
                    f"{rolled_back}: it would have replaced {counted(before, 'row')} with "
                    f"{after:,} in {table}. The source may have expired or moved on. If fewer rows "
                    "are right, replay it with --allow-shrink."
                )
        has_same_key = self._last_load and source_key == self._last_load.progress.evidence.key
        for table, forgotten in self._write.count_forgotten().items():
            if forgotten and has_same_key:
                raise ReplayRefused(
                    f"{rolled_back}: {table} would have lost {counted(forgotten, 'row')} that the "
                    "source no longer has in this window. If they may go, replay it with "
                    "--allow-shrink."
                )
        return rows_after
