"""`shared_key`: a write meets a key that another work item of the job holds."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.checks.common.base import Check
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import UsageError
from etlmanage.ledger import findings, jobs
from etlmanage.ledger.findings import Finding, Kind, accept_command
from etlmanage.model.records import IncrementRecord, JobRecord
from etlmanage.runtime.run import Run
from etlmanage.targets.table_names import TableName


class SharedKey(Check):
    """Its finding is about one work item and table. Once accepted, it holds for all work items."""

    kind = Kind.SHARED_KEY

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._accepted_tables: set[str] = set()

    def before_taking(self, record: IncrementRecord, table: TableName, other: JobRecord) -> None:
        name = str(table).lower()
        if name not in self._accepted_tables:
            self._accepted_tables = self.ledger.read(_read_accepted_tables, other.name)
        if name in self._accepted_tables:
            return
        job = self.ledger.read(jobs.get, record.family_id)
        finding = Finding(
            kind=self.kind,
            job_id=job.id,
            table_name=name,
            message=f"{job.label} would overwrite a row of {other.label} in {table}, with "
            f"{record.label}.",
            move="If these are different rows, add a column that tells them apart to the key, or "
            "use a table for each. If rows move between work items, let the last load win, in "
            f"this table and for all work items: {accept_command(job, kind=self.kind)}",
        )
        self.findings.stop(finding, UsageError, "Nothing was overwritten")

    def with_success(self, connection: Connection) -> None:
        # A job that succeeds has loaded what an earlier run was stopped at, or given it up.
        self.close_earlier_findings(connection)


def _read_accepted_tables(connection: Connection, job_name: str) -> set[str]:
    """The tables for which any work item of that job has had this finding accepted."""
    accepted = findings.where(
        connection, findings.c.kind == Kind.SHARED_KEY.value, findings.c.accepted_at.is_not(None)
    )
    return {
        str(finding.table_name)
        for finding in accepted
        if jobs.get(connection, finding.job_id).name == job_name
    }
