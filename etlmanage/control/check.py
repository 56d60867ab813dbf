"""What is wrong right now."""

from __future__ import annotations

from dataclasses import replace

from etlmanage.control.reports import Reports
from etlmanage.ledger.ledger import Ledger
from etlmanage.monitor import listeners, problems
from etlmanage.monitor.problems import Checked, Problem


class Checks(Reports):
    def check(self, job: str | None = None, *, work_item: object = None) -> list[Problem]:
        """The problems of one job or of all, by job. Retired jobs have none.

        An unsuccessful run is one until it is resumed or abandoned, whatever has succeeded since.
        """
        return self._check(job, work_item).problems

    def notify(self, job: str | None = None, *, work_item: object = None) -> Checked:
        """Tell the receivers in ETLMANAGE_NOTIFY, if any, of what `check` finds new or over.

        Returns what it saw: `statuses` as from `status`, and `problems` as from `check`.
        """
        checked = self._check(job, work_item)
        if alerts := listeners.module(listeners.NOTIFY):
            alerts.tell_all(Ledger(self._database()), checked)
        listed = [row for row in checked.statuses if job is not None or not row["retired_at"]]
        return replace(checked, statuses=listed)

    def _check(self, job: str | None, work_item: object) -> Checked:
        return self._read(problems.check, self.status(job, work_item=work_item, retired=True))
