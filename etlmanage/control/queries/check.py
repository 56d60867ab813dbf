"""`etlmanage check`: what is wrong right now."""

from __future__ import annotations

from dataclasses import replace

from etlmanage.control.queries.status import StatusCommand
from etlmanage.ledger.ledger import Ledger
from etlmanage.monitor import listeners, problems
from etlmanage.monitor.problems import CheckResult, Problem


class CheckCommand(StatusCommand):
    def check(self, job: str | None = None, *, work_item: object = None) -> list[Problem]:
        """The problems of one job or of all, by job. Retired jobs have none.

        An unsuccessful run is one until it is resumed or abandoned, whatever has succeeded since.
        """
        return self._check(job, work_item).problems

    def notify(self, job: str | None = None, *, work_item: object = None) -> CheckResult:
        """Tell the receivers in ETLMANAGE_NOTIFY, if any, of what `check` finds new or over.

        Returns what it saw: `statuses` as from `status`, and `problems` as from `check`.
        """
        checked = self._check(job, work_item)
        if listeners.import_listener(listeners.ALERTS):
            from etlmanage.monitor.alerts.listener import send_alerts  # needs its extra

            send_alerts(Ledger(self._database()), checked)
        if job is not None:
            return checked
        not_retired = [row for row in checked.statuses if not row["retired_at"]]
        return replace(checked, statuses=not_retired)

    def _check(self, job: str | None, work_item: object) -> CheckResult:
        """Find the problems of one job or of all. Retired jobs are among the statuses."""
        statuses = self.status(job, work_item=work_item, retired=True)
        return self._read(problems.check, statuses)
