"""`target_changed` for a consumer: its redo would lose rows that were removed upstream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check, is_upstream
from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import increments
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.ledger.redo import replays
from etlmanage.model.records import IncrementRecord
from etlmanage.model.wording import counted
from etlmanage.sources.base import Source
from etlmanage.targets.removed import removed_rows, removed_since

Pruned = list[tuple[IncrementRecord, int]]
"""The consumer's increments, each with the rows that its input has lost."""


class PrunedInput(Check):
    kind = Kind.TARGET_CHANGED

    def before_redoing(self, source: Source, records: Sequence[IncrementRecord]) -> None:
        if not is_upstream(source):
            return
        unasked = [r for r in records if not r.is_asked_for and (r.is_open or source.follows)]
        by_table = self._pruned(unasked)
        for table, pruned in by_table.items():
            self.findings.stop(self._finding(source, table, pruned), LedgerMismatch)
        for table, pruned in by_table.items():  # so it was accepted
            why = f"It keeps its old output: rows of its input were removed from {table}."
            for record, _ in pruned:
                if record.is_open:
                    self.ledger.write_if_alive(replays.withdraw, record, self.ledger.id, why)

    def after_loading(self, source: Source) -> None:
        """Nothing has stopped this run. An accepted finding stays, since it holds from then on."""
        for known in self.findings.of_kind(self.kind, source.record.id):
            if known.table_name and not known.accepted_at:
                self.findings.close(known)

    def _pruned(self, records: list[IncrementRecord]) -> dict[str, Pruned]:
        taken = {record.piece.upstream_id or 0: record for record in records}
        removed = removed_rows(self.ledger, self.run.output.target, taken, self.run.lock_wait())
        by_table: dict[str, Pruned] = defaultdict(list)
        pruned = [id for id, tables in removed.items() if tables]
        for upstream in self.ledger.read(increments.listed, pruned) if pruned else ():
            record, tables = taken[upstream.id], removed[upstream.id]
            if rows := removed_since(record, upstream.generation, sum(tables.values())):
                for table in tables:
                    by_table[table].append((record, min(rows, tables[table])))
        return by_table

    def _finding(self, source: Source, table: str, pruned: Pruned) -> Finding:
        job, first = self.ledger.job, pruned[0][0]
        rows = counted(sum(rows for _, rows in pruned), "row")
        accept = accepting(job, source.name, kind=self.kind)
        replay = self.ledger.read(
            advice.replaying, job, [record.id for record, _ in pruned], allow_shrink=True
        )
        return self.finding(
            source.record,
            table_name=table,
            message=f"{job.label} must do {counted(len(pruned), 'increment')} again, beginning "
            f"with {first.id}, and someone has removed {rows} of that input from {table}.",
            move="Neither way on is exact. To keep the old output wherever rows were removed from "
            f"{table}, so that a sum counts an updated row twice: {accept}. "
            f"To drop the removed rows from the output: {replay}",
        )
