"""`etlmanage increments`: the ledger of a job."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.lookup import find_with_steps, selects_source
from etlmanage.control.queries.filters import checked_limit, status_conditions
from etlmanage.errors import NotFound
from etlmanage.ledger import sources
from etlmanage.ledger.schema import tables, views
from etlmanage.model.records import IncrementStatus
from etlmanage.model.wording import did_you_mean
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row


class IncrementsCommand(Base):
    def increments(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        status: str | Iterable[str] = (),
        limit: int | None = None,
    ) -> Iterator[Row]:
        """Rows of `etl_increments` for a job and its steps, by id. `limit` keeps the newest."""
        view = views.increments

        def read_ids(connection: Connection) -> list[int]:
            job_ids = [member.id for member in find_with_steps(connection, job, work_item)]
            conditions = [reports.of_jobs(view, job_ids)]
            conditions += status_conditions(view, status, IncrementStatus)
            if source is not None:
                source_ids = _find_source_ids(connection, job, job_ids, source)
                conditions.append(view.c.source_id.in_(source_ids))
            return reports.newest_ids(connection, view, *conditions, limit=checked_limit(limit))

        newest_first = self._refresh_and_read(read_ids)
        return self._read_in_batches(view, newest_first[::-1])


def _find_source_ids(
    connection: Connection, job_name: str, job_ids: list[int], source_name: str
) -> list[int]:
    """Find the jobs' sources of that name, which may be the name of one that was set aside."""
    known = sources.where(connection, reports.of_jobs(tables.source, job_ids))
    source_ids = [source.id for source in known if selects_source(source_name, source.name)]
    if not source_ids:
        hint = did_you_mean(source_name, [source.name for source in known])
        raise NotFound(f"{job_name} has no source {source_name!r}.{hint}")
    return source_ids
