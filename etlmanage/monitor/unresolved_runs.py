"""The unsuccessful runs that nobody has resumed or abandoned, and what each has left behind."""

from __future__ import annotations

from collections import defaultdict

from sqlalchemy import ColumnElement, Connection, exists, select

from etlmanage.db.id_lists import among
from etlmanage.ledger import increments
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import increment, instance, job, request
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Clearing, IncrementStatus, InstanceRecord
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row

UNSUCCESSFUL = ("failed", "dead", "stopped", "rolled_back")


@frozen
class UnresolvedRun:
    row: Row
    """Its row of `etl_instances`."""
    rebuilt: InstanceRecord | None
    """Its record, if `reconcile` has made it to stand for an earlier run."""
    has_finished_steps: bool
    cannot_clear: bool
    """Whether it has left work half done, in a job that has no way to take those rows back."""


def by_job(connection: Connection, statuses: list[Row]) -> dict[int, list[UnresolvedRun]]:
    """Find the unresolved runs of the jobs with these rows of `etl_job_status`, oldest first."""
    candidates = reports.by_ids(connection, views.instances, _candidate_ids(connection, statuses))
    rows = [row for row in candidates if row["status"] in UNSUCCESSFUL]
    ids = [row["id"] for row in rows]
    rebuilt = _rebuilt(connection, ids)
    with_finished_steps = _with_own_increment(
        connection,
        ids,
        increment.c.status == IncrementStatus.DONE.value,
        increment.c.result.is_not(None),
    )
    unclearable = _with_own_increment(
        connection,
        ids,
        increments.OPEN,
        # After `reconcile`, whose runs had no process, the ledger does not know how the job clears.
        instance.c.pid.is_not(None),
        job.c.clearing == Clearing.NONE.value,
        job.c.target.is_not(None),
    )
    runs = defaultdict(list)
    for row in rows:
        run = UnresolvedRun(
            row=row,
            rebuilt=rebuilt.get(row["id"]),
            has_finished_steps=row["id"] in with_finished_steps,
            cannot_clear=row["id"] in unclearable,
        )
        runs[row["job_id"]].append(run)
    return runs


def _candidate_ids(connection: Connection, statuses: list[Row]) -> list[int]:
    """Each job's open runs, and its last one if that was unsuccessful and is not abandoned."""
    job_ids = [row["job_id"] for row in statuses if row["unresolved_runs"]]
    open_runs = select(instance.c.id).where(among(instance.c.job_id, job_ids), instances.OPEN)
    open_ids = set(connection.scalars(open_runs))
    # A run that failed before its work began was never open.
    last_by_job = {
        row["job_id"]: row["last_instance_id"] for row in statuses if row["status"] in UNSUCCESSFUL
    }
    abandoned = select(request.c.instance_id).where(
        among(request.c.job_id, last_by_job), request.c.action == "abandon"
    )
    last_ids = set(last_by_job.values()) - set(connection.scalars(abandoned))
    return sorted(open_ids | last_ids)


def _rebuilt(connection: Connection, ids: list[int]) -> dict[int, InstanceRecord]:
    """The runs that `reconcile` has made. Each stands for an earlier run, and had no process."""
    records = instances.where(
        connection,
        among(instance.c.id, ids),
        instance.c.pid.is_(None),
        instance.c.origin_id != instance.c.id,
    )
    return {record.id: record for record in records}


def _with_own_increment(
    connection: Connection, ids: list[int], *conditions: ColumnElement[bool]
) -> set[int]:
    """The runs for which the conditions hold of an increment in their scope, such as a step's."""
    if not ids:
        return set()
    has_increment = exists().where(
        increment.c.scope_id == instance.c.origin_id,
        increment.c.family_id == instance.c.job_id,
        increment.c.job_id == job.c.id,
        *conditions,
    )
    query = select(instance.c.id).where(among(instance.c.id, ids), has_increment)
    return set(connection.scalars(query))
