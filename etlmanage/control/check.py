"""What is wrong right now."""

from __future__ import annotations

from etlmanage import listeners
from etlmanage.control.reports import Reports
from etlmanage.ledger import problems
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.problems import Problem


class Checks(Reports):
    def check(self, job: str | None = None, *, work_item: object = None) -> list[Problem]:
        """The problems of one job or of all, by job. Retired jobs have none.

        An unsuccessful run is one until it is resumed or abandoned, whatever has succeeded since.
        """
        return self._read(problems.of_jobs, self.status(job, work_item=work_item))

    def notify(self, job: str | None = None, *, work_item: object = None) -> None:
        """Tell the receivers in ETLMANAGE_NOTIFY, if any, of what `check` finds new or over."""
        if alerts := listeners.module(listeners.NOTIFY):
            statuses = self.status(job, work_item=work_item, retired=True)
            alerts.tell_all(Ledger(self._database()), [row["job_id"] for row in statuses])
