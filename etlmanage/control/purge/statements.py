"""Finding the instances that nothing needs any more, and dropping them."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    case,
    delete,
    exists,
    func,
    select,
    type_coerce,
    union,
    update,
)

from etlmanage.db.id_lists import among
from etlmanage.ledger import jobs
from etlmanage.ledger.runs.instances import OPEN, RUNNING
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import (
    attempt,
    counter,
    finding,
    increment,
    instance,
    job,
    partition,
    purged_day,
    talend_instance,
)
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import STANDARD_COUNTS, InstanceStatus
from etlmanage.servers import server_of

_COUNT_COLUMNS = [f"count_{name}" for name in STANDARD_COUNTS]
_IS_STEP = instance.c.scope_id.is_not(None)
_IS_OPEN_INCREMENT = increment.c.open_since.is_not(None)


@frozen
class Needed:
    """The instances that stay, however old they are."""

    ids: set[int]
    open_origins: set[int]
    """The origins of open work. Their every try and step stays."""
    latest_origins: set[int]
    """The origins of each job's latest runs. Their steps stay."""

    def includes(self, run: Any) -> bool:
        """Whether this row from `old_runs` stays."""
        is_of_open_work = (run.scope_id or run.origin_id) in self.open_origins
        is_step_of_latest = run.scope_id in self.latest_origins
        return run.id in self.ids or is_of_open_work or is_step_of_latest


def find_needed(connection: Connection, cutoff: datetime) -> Needed:
    """Find the instances that open work, `job.previous()` and `status` rest on."""
    latest_runs = _latest_runs(connection)
    latest_origins: set[int] = set()
    for batch in batches(latest_runs):
        origins = select(instance.c.origin_id).where(instance.c.id.in_(batch), ~_IS_STEP)
        latest_origins.update(connection.scalars(origins))

    open_origins = set(connection.scalars(select(instance.c.origin_id).where(OPEN)))
    ids: set[int] = set()
    unfinished = select(increment.c.instance_id, increment.c.scope_id).where(_IS_OPEN_INCREMENT)
    for instance_id, scope_id in connection.execute(unfinished):
        ids.add(instance_id)  # a receipt may yet correct its status and counts
        if scope_id is not None:
            open_origins.add(scope_id)

    is_recent = instance.c.ended_at >= cutoff
    stays = OPEN | is_recent | among(instance.c.scope_id, latest_origins | open_origins)
    past_partitions = _past_partitions(connection, stays)
    ids.update(id for id, job_id in latest_runs.items() if job_id not in past_partitions)
    return Needed(ids=ids, open_origins=open_origins, latest_origins=latest_origins)


def _latest_runs(connection: Connection) -> dict[int, int]:
    """Find each job's latest run of each status, and the same as of the start of each live run.

    Returns the job's id by the run's.
    """
    newest = select(func.max(instance.c.id), instance.c.job_id)
    newest = newest.group_by(instance.c.job_id, instance.c.status)
    latest = dict(connection.execute(newest).all())
    live = select(instance.c.job_id, instance.c.id).where(OPEN, RUNNING)
    for job_id, live_id in connection.execute(live).all():
        before_it = newest.where(instance.c.job_id == job_id, instance.c.id < live_id)
        for id in connection.scalars(before_it):
            latest[id] = job_id
    return latest


def _past_partitions(connection: Connection, stays: ColumnElement[bool]) -> set[int]:
    """Find the partitions, and steps inside them, that no run which stays has worked on.

    Their latest runs go too, or a job whose keys change with each run would never lose one.
    """
    in_use = union(
        select(instance.c.job_id).where(_IS_STEP, stays),
        select(increment.c.job_id).where(_IS_OPEN_INCREMENT),
        select(finding.c.job_id),  # a later success is all that says that a stop is over
    )
    used_ids = set(connection.scalars(in_use))
    partitioned_names = set(connection.scalars(select(partition.c.name).distinct()))
    steps = select(job.c.id, job.c.name).where(job.c.owner_id.is_not(None))
    past = set()
    for id, name in connection.execute(steps):
        owner_names = jobs.with_owners(name)[:-1]
        if id not in used_ids and partitioned_names.intersection(owner_names):
            past.add(id)
    return past


def old_runs(connection: Connection, cutoff: datetime, below: int, limit: int) -> list[Any]:
    """Read closed instances that ended before `cutoff`: newest first, so parents after children."""
    # An imported instance is all that says what its id in a row means.
    is_imported = exists().where(talend_instance.c.instance_id == instance.c.id)
    query = (
        select(instance.c.id, instance.c.parent_id, instance.c.origin_id, instance.c.scope_id)
        .where(instance.c.id < below, instance.c.ended_at < cutoff, ~OPEN, ~is_imported)
        .order_by(instance.c.id.desc())
        .limit(limit)
    )
    return list(connection.execute(query))


def children_of(connection: Connection, ids: Collection[int]) -> dict[int, set[int]]:
    children: dict[int, set[int]] = {id: set() for id in ids}
    query = select(instance.c.parent_id, instance.c.id).where(instance.c.parent_id.in_(ids))
    for parent_id, child_id in connection.execute(query):
        children[parent_id].add(child_id)
    return children


def drop_instances(connection: Connection, ids: Collection[int]) -> int:
    """Add the instances to the daily totals, and delete them. Returns how many were still there."""
    # Locked first, or two purges at once would both add them.
    query = select(instance.c.id).where(instance.c.id.in_(ids)).order_by(instance.c.id)
    locked_ids = list(connection.scalars(query.with_for_update()))
    _add_to_daily_totals(connection, locked_ids)
    connection.execute(delete(attempt).where(attempt.c.instance_id.in_(locked_ids)))
    connection.execute(delete(instance).where(instance.c.id.in_(locked_ids)))
    return len(locked_ids)


def _add_to_daily_totals(connection: Connection, ids: list[int]) -> None:
    run = views.instances.c
    stored = purged_day.c
    succeeded = run.status == InstanceStatus.SUCCEEDED.value
    seconds = type_coerce(case((succeeded, run.duration_seconds), else_=0), Double)
    sums = {
        "runs": func.count(),
        "failures": func.count(case((~succeeded, 1))),
        "total_seconds": func.sum(seconds),
        **{name: func.sum(run[name]) for name in _COUNT_COLUMNS},
    }
    by_day = (
        select(run.job_id, run.day, func.max(seconds), *sums.values())
        .where(run.id.in_(ids), ~run.is_step)
        .group_by(run.job_id, run.day)
    )
    for job_id, day, longest, *totals in sorted(connection.execute(by_day)):
        empty_day = {"job_id": job_id, "day": day, "total_seconds": 0, "max_seconds": 0}
        connection.execute(server_of(connection).insert_if_absent(purged_day), empty_day)
        values = {name: stored[name] + total for name, total in zip(sums, totals, strict=True)}
        values["max_seconds"] = case(
            (stored.max_seconds < longest, longest), else_=stored.max_seconds
        )
        that_day = update(purged_day).where(stored.job_id == job_id, stored.day == day)
        connection.execute(that_day.values(values))


def used_ids(connection: Connection, limit: int) -> list[int]:
    """Read the oldest rows of the id counter, but never its highest, from which it goes on."""
    oldest = select(counter.c.id).order_by(counter.c.id).limit(limit + 1)
    return list(connection.scalars(oldest))[:-1]


def forget_ids(connection: Connection, ids: Collection[int]) -> None:
    connection.execute(delete(counter).where(counter.c.id.in_(ids)))
