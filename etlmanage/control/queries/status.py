"""`etlmanage status`: which jobs there are, and how each stands."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.queries import filters
from etlmanage.ledger import jobs
from etlmanage.ledger.schema import views
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row


class StatusCommand(Base):
    def status(
        self, job: str | None = None, *, work_item: object = None, retired: bool = False
    ) -> list[Row]:
        """Rows of `etl_job_status`, by name. A retired job shows if named, or with `retired`."""
        view = views.job_status

        def read_statuses(connection: Connection) -> list[Row]:
            filters.refuse_step(connection, job)
            conditions = filters.job_conditions(connection, view, job, work_item)
            if job is None and not retired:
                conditions.append(view.c.retired_at.is_(None))
            return reports.sorted_by_job(reports.rows(connection, view, *conditions))

        return self._refresh_and_read(read_statuses)

    def job_names(self) -> list[str]:
        """The name of every job and step."""
        return sorted(self._read(jobs.names))
