"""No target: the output goes where etlmanage cannot see it, and the ledger keeps the progress."""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

from etlmanage.errors import UsageError
from etlmanage.ledger import entries
from etlmanage.model.records import IncrementRecord, Receipt
from etlmanage.targets.base import Promises, Target
from etlmanage.targets.base_write import Assignment, Write
from etlmanage.targets.table_names import Keys, TableName


class NoWrite(Write):
    _outputs = 0

    def commit(self, receipt: Receipt) -> None:
        if receipt.outcome is None:  # a finish goes to the ledger anyway
            entry = entries.checkpoint(self.assignment.record, receipt.progress)
            self.assignment.ledger.record(entry)

    def is_dirty(self) -> bool:
        return False

    def note_output(self) -> None:
        """Note that the script says it has written, which nothing else would show."""
        self._outputs += 1

    def write_marker(self) -> object:
        return self._outputs

    def wrote_since(self, marker: object) -> bool:
        return marker != self._outputs


class NoTarget(Target):
    name = None
    promises = Promises(receipts=False)

    def write(self, assignment: Assignment) -> Write:
        return NoWrite(assignment)

    def take_over(self, blank: Receipt, record: IncrementRecord, wait: float | None) -> Receipt:
        return replace(blank, generation=record.generation, progress=record.progress)

    def check_tables(self, tables: tuple[TableName, ...], keys: Keys) -> None:
        if tables:
            argument = "keys" if keys else "tables"
            raise UsageError(
                f"{argument}= names tables of the target. Pass target= too, or use cleanup=."
            )

    def share(self, clock: object) -> NoReturn:
        raise UsageError("atomic=True shares one transaction on the target. Pass target= too.")
