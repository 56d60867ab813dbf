"""`etlmanage accept`, and the list of the findings that it can accept."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.lookup import find_job, find_with_steps
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import findings, requests
from etlmanage.ledger.schema import views
from etlmanage.model.limits import checked_reason
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row
from etlmanage.secrets.masking import shown
from etlmanage.system import process


class AcceptCommand(Base):
    def findings(self, job: str | None = None, *, work_item: object = None) -> list[Row]:
        """Rows of `etl_findings`, of a job with its steps or of all."""
        return self._read(open_findings, job, work_item)

    def accept(
        self,
        job: str | None = None,
        *,
        reason: str,
        source: str | None = None,
        work_item: object = None,
        kind: str | None = None,
        all: bool = False,
    ) -> list[Row]:
        """Say that the open findings of a job, or `all`, are right. Returns them.

        What the run saw becomes the baseline, and a further change is a new finding. `kind`, such
        as "volume", leaves the findings of other kinds open.
        """
        names_a_job = job is not None and not all
        is_all_alone = all and job is None and source is None and work_item is None
        if not (names_a_job or is_all_alone):
            raise UsageError("Name a job, or pass --all alone for the findings of every job.")
        checked_reason(reason, "Accepting")

        def accept_selected(connection: Connection) -> list[Row]:
            if job is not None:
                find_job(connection, job, work_item)  # refuses a name that means several
            selected = open_findings(connection, job, work_item)
            if source is not None:
                selected = [row for row in selected if row["source"] == shown(source)]
            if kind is not None:
                selected = [row for row in selected if row["kind"] == kind]
            if not selected:
                raise NotFound("No such finding is open. etlmanage check lists those that are.")
            for finding in selected:
                _accept(connection, finding, reason)
            return selected

        return self._write(accept_selected)


def open_findings(connection: Connection, job: str | None, work_item: object) -> list[Row]:
    """Read the open findings of a job and its steps or, without a job, all of them."""
    view = views.findings
    conditions = []
    if job is not None:
        job_ids = [member.id for member in find_with_steps(connection, job, work_item)]
        conditions.append(reports.of_jobs(view, job_ids))
    return reports.rows(connection, view, *conditions, order=[view.c.id])


def _accept(connection: Connection, finding: Row, reason: str) -> None:
    findings.accept(connection, [finding["id"]])
    requests.add(
        connection,
        finding["job_id"],
        "accept",
        process.actor(),
        f"{finding['kind']}: {reason}",
        increment_ids=[finding["increment_id"]],
    )
