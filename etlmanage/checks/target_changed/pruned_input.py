"""`target_changed` for a consumer: its redo would lose rows that were removed upstream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_upstream
from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import increments
from etlmanage.ledger.findings import Finding, Kind, accept_command
from etlmanage.ledger.redo import replays
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord
from etlmanage.model.wording import counted
from etlmanage.sources.base import Source
from etlmanage.targets.removed import removed_after_reading, removed_rows


@frozen
class _Pruned:
    """An increment of the consumer whose input has lost rows in one table."""

    record: IncrementRecord
    removed_rows: int


class PrunedInput(Check):
    kind = Kind.TARGET_CHANGED

    def before_redoing(self, source: Source, records: Sequence[IncrementRecord]) -> None:
        """Stop before a redo that nobody asked for and would lose rows. If accepted, drop it."""
        if not is_upstream(source):
            return
        unasked = [
            record
            for record in records
            if not record.is_asked_for and (record.is_open or source.follows)
        ]
        by_table = self._pruned_by_table(unasked)
        for table, all_pruned in by_table.items():
            self.findings.stop(self._finding(source, table, all_pruned), LedgerMismatch)
        # None of those has raised, so all were accepted.
        for table, all_pruned in by_table.items():
            why = f"It keeps its old output: rows of its input were removed from {table}."
            for pruned in all_pruned:
                if pruned.record.is_open:
                    self.ledger.write_if_alive(replays.withdraw, pruned.record, self.ledger.id, why)

    def after_loading(self, source: Source) -> None:
        """Close the open findings, since nothing has stopped this run.

        An accepted finding stays, since it holds from then on.
        """
        for known in self.findings.of_kind(self.kind, source.record.id):
            if known.table_name and not known.accepted_at:
                self.findings.close(known)

    def _pruned_by_table(self, records: list[IncrementRecord]) -> dict[str, list[_Pruned]]:
        """By upstream table, those of the increments whose input has lost rows there."""
        by_upstream_id = {record.piece.upstream_id or 0: record for record in records}
        target = self.run.output.target
        removed = removed_rows(self.ledger, target, by_upstream_id, self.run.lock_wait())
        upstream_ids = [id for id, rows_by_table in removed.items() if rows_by_table]
        if not upstream_ids:
            return {}
        by_table: dict[str, list[_Pruned]] = defaultdict(list)
        for upstream in self.ledger.read(increments.listed, upstream_ids):
            record = by_upstream_id[upstream.id]
            rows_by_table = removed[upstream.id]
            lost_rows = removed_after_reading(
                record, upstream.generation, sum(rows_by_table.values())
            )
            if not lost_rows:
                continue
            for table, rows in rows_by_table.items():
                by_table[table].append(_Pruned(record=record, removed_rows=min(lost_rows, rows)))
        return by_table

    def _finding(self, source: Source, table: str, all_pruned: list[_Pruned]) -> Finding:
        job = self.ledger.job
        ids = [pruned.record.id for pruned in all_pruned]
        rows = counted(sum(pruned.removed_rows for pruned in all_pruned), "row")
        accept = accept_command(job, source.name, kind=self.kind)
        replay = self.ledger.read(advice.replaying, job, ids, allow_shrink=True)
        return self.finding(
            source.record,
            table_name=table,
            message=f"{job.label} must do {counted(len(ids), 'increment')} again, beginning "
            f"with {ids[0]}, and someone has removed {rows} of that input from {table}.",
            move="Neither way on is exact. To keep the old output wherever rows were removed from "
            f"{table}, so that a sum counts an updated row twice: {accept}. "
            f"To drop the removed rows from the output: {replay}",
        )
