"""`table_gone`: the source no longer has a table that a mirror has copied."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection

from etlmanage.checks.common.base import Check
from etlmanage.ledger.findings import Kind, accept_command
from etlmanage.model.records import SourceRecord


class TableGone(Check):
    kind = Kind.TABLE_GONE

    def after_looking(self, source: SourceRecord, dropped_columns: Sequence[str] | None) -> None:
        if dropped_columns is not None:
            self.findings.close(self.finding(source))
            return
        accept = accept_command(self.ledger.job, source.name, kind=self.kind)
        finding = self.finding(
            source,
            message=f"The source no longer has the table {source.tracked_by}, or this role may no "
            f"longer see it. Its mirror {source.name} stays as it was.",
            move=f"If it comes back, it is mirrored again. If it is gone for good: {accept}",
        )
        self.findings.report(finding)

    def with_success(self, connection: Connection) -> None:
        # A job that has not missed the table again no longer asks for it.
        self.close_earlier_findings(connection)
