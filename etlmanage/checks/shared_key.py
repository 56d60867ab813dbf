"""`shared_key`: a write meets a key that another work item of the job holds."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.checks.common.base import Check
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import UsageError
from etlmanage.ledger import findings, jobs
from etlmanage.ledger.findings import Finding, Kind, accepting, c
from etlmanage.model.records import IncrementRecord, JobRecord
from etlmanage.runtime.run import Run
from etlmanage.targets.base import TableName


class SharedKey(Check):
    """The finding is about one work item and table. Once accepted, it speaks for all work items."""

    kind = Kind.SHARED_KEY

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._shared: set[str] = set()

    def before_taking(self, record: IncrementRecord, table: TableName, other: JobRecord) -> None:
        name = str(table).lower()
        if name not in self._shared:
            self._shared = self.ledger.read(_accepted_tables, other.name)
        if name in self._shared:
            return
        own = self.ledger.read(jobs.get, record.family_id)
        seen = Finding(
            kind=self.kind,
            job_id=own.id,
            table_name=name,
            message=f"{own.label} would overwrite a row of {other.label} in {table}, with "
            f"{record.label}.",
            move="If these are different rows, add a column that tells them apart to the key, or "
            "use a table for each. If rows move between work items, let the last load win, in "
            f"this table and for all work items: {accepting(own, kind=self.kind)}",
        )
        self.findings.stop(seen, UsageError, "Nothing was overwritten")

    def with_success(self, connection: Connection) -> None:
        """A job that succeeds has loaded what an earlier run was stopped at, or given it up."""
        self.close_earlier_stops(connection)


def _accepted_tables(connection: Connection, name: str) -> set[str]:
    accepted = findings.where(
        connection, c.kind == Kind.SHARED_KEY.value, c.accepted_at.is_not(None)
    )
    own = (known for known in accepted if jobs.get(connection, known.job_id).name == name)
    return {str(known.table_name) for known in own}
