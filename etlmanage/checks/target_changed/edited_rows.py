"""`target_changed` for a mirror: `etlmanage verify` has found rows that someone has edited."""

from __future__ import annotations

from etlmanage.checks.common.base import Check
from etlmanage.ledger.findings import Kind
from etlmanage.model.encoding import digest
from etlmanage.model.records import SourceRecord
from etlmanage.model.wording import counted
from etlmanage.runtime.moments import EditedRows


class Edited(Check):
    kind = Kind.TARGET_CHANGED

    def after_comparing(self, source: SourceRecord, edited: EditedRows) -> None:
        if not edited.rows:
            self.findings.close(self.finding(source))
            return
        names = "; ".join(edited.names)
        if edited.rows > len(edited.names):
            names += f"; and {edited.rows - len(edited.names):,} more"
        replay = f"etlmanage replay {self.ledger.job.arguments_with_source(source.name)} --all"
        finding = self.finding(
            source,
            seen=digest(str(edited.rows), names),  # it outlasts a purge, so it holds no key
            message=f"In {source.name}, {counted(edited.rows, 'row')} had other values than in the "
            f"source: {names}.",
            move=f"To load the table afresh: {replay}",
        )
        self.findings.report(finding)
