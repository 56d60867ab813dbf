"""`etlmanage retire`: no longer watching a job."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.lookup import find_job
from etlmanage.db.types import now
from etlmanage.errors import UsageError
from etlmanage.ledger import jobs, requests
from etlmanage.ledger.runs import instances
from etlmanage.model.records import JobRecord
from etlmanage.system import process


class RetireCommand(Base):
    def retire(
        self, job: str, *, work_item: object = None, undo: bool = False, reason: str | None = None
    ) -> JobRecord:
        """Take a job out of `status` and `check`, until it runs again. Its records all stay."""

        def retire_or_undo(connection: Connection) -> JobRecord:
            record = find_job(connection, job, work_item)
            if record.owner_id is not None:
                raise UsageError(f"{job} is a step. Retire its job, which includes it.")
            jobs.find(connection, record.name, record.work_item, lock=True)  # against a start
            if undo:
                jobs.change(connection, record.id, retired_at=None)
                requests.add(connection, record.id, "unretire", process.actor(), reason)
            else:
                _refuse_running(connection, record)
                jobs.change(connection, record.id, retired_at=now())
                requests.add(connection, record.id, "retire", process.actor(), reason)
            return jobs.get(connection, record.id)

        return self._refresh_and_write(retire_or_undo)


def _refuse_running(connection: Connection, job: JobRecord) -> None:
    if running := instances.running(connection, job.id):
        raise UsageError(
            f"{job.label} is running. Wait for it, or run: etlmanage stop {running[-1].id}"
        )
