"""`etlmanage list`: the history of runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.queries import filters
from etlmanage.control.queries.filters import When, checked_limit, parse_when
from etlmanage.ledger.schema import views
from etlmanage.model.records import InstanceStatus
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row


class ListCommand(Base):
    def instances(
        self,
        job: str | None = None,
        *,
        work_item: object = None,
        status: str | Iterable[str] = (),
        since: When | None = None,
        until: When | None = None,
        steps: bool | None = None,
        limit: int | None = None,
    ) -> Iterator[Row]:
        """Rows of `etl_instances`, newest first, with `since <= started_at < until`.

        Steps are listed unless a job is named, or as `steps` says. Rows are fetched as they are
        asked for.
        """
        view = views.instances

        def read_ids(connection: Connection) -> list[int]:
            conditions = filters.job_conditions(
                connection, view, job, work_item, with_steps=bool(steps)
            )
            conditions += filters.status_conditions(view, status, InstanceStatus)
            if job is None and steps is False:
                conditions.append(~view.c.is_step)
            if since is not None:
                conditions.append(view.c.started_at >= parse_when(connection, since, "--since"))
            if until is not None:
                conditions.append(view.c.started_at < parse_when(connection, until, "--until"))
            return reports.newest_ids(connection, view, *conditions, limit=checked_limit(limit))

        newest_first = self._refresh_and_read(read_ids)
        return self._read_in_batches(view, newest_first)
