"""Finding the instances that nothing needs any more, and dropping them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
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

from etlmanage.ledger import jobs
from etlmanage.ledger.rows import among
from etlmanage.ledger.runs.instances import OPEN, RUNNING, c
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
from etlmanage.model.records import STANDARD_COUNTS, InstanceStatus
from etlmanage.servers import server_of

_COUNTS = [f"count_{name}" for name in STANDARD_COUNTS]
_IS_STEP = c.scope_id.is_not(None)


@dataclass(frozen=True)
class Needed:
    ids: set[int]
    open_work: set[int]
    """Origins whose every try and step stays."""
    whole: set[int]
    """Origins whose steps stay."""

    def has(self, run: Any) -> bool:
        """For a row from `old`."""
        in_open_work = (run.scope_id or run.origin_id) in self.open_work
        return run.id in self.ids or in_open_work or run.scope_id in self.whole


def needed(connection: Connection, cutoff: datetime) -> Needed:
    """What open work, `job.previous()` and `status` rest on."""
    newest = select(func.max(c.id), c.job_id).group_by(c.job_id, c.status)
    latest = dict(connection.execute(newest).all())
    for job_id, id in connection.execute(select(c.job_id, c.id).where(OPEN, RUNNING)).all():
        before = connection.scalars(newest.where(c.job_id == job_id, c.id < id))
        latest.update(dict.fromkeys(before, job_id))
    whole: set[int] = set()
    for batch in batches(latest):
        whole.update(connection.scalars(select(c.origin_id).where(c.id.in_(batch), ~_IS_STEP)))
    i = increment.c
    open_work = set(connection.scalars(select(c.origin_id).where(OPEN)))
    ids: set[int] = set()
    unfinished = select(i.instance_id, i.scope_id).where(i.open_since.is_not(None))
    for instance_id, scope_id in connection.execute(unfinished):
        ids.add(instance_id)  # a receipt may yet correct its status and counts
        open_work.add(scope_id)
    open_work -= {None}
    stays = OPEN | (c.ended_at >= cutoff) | among(c.scope_id, whole | open_work)
    past = _past_partitions(connection, stays)
    ids.update(id for id, job_id in latest.items() if job_id not in past)
    return Needed(ids, open_work, whole)


def _past_partitions(connection: Connection, stays: ColumnElement[bool]) -> set[int]:
    """The partitions, and steps inside them, that no run which stays has worked on.

    Their latest runs go too, or a job whose keys change with each run would never lose one.
    """
    in_use = union(
        select(c.job_id).where(_IS_STEP, stays),
        select(increment.c.job_id).where(increment.c.open_since.is_not(None)),
        select(finding.c.job_id),  # a later success is all that says that a stop is over
    )
    used = set(connection.scalars(in_use))
    split = set(connection.scalars(select(partition.c.name).distinct()))
    steps = connection.execute(select(job.c.id, job.c.name).where(job.c.owner_id.is_not(None)))
    return {
        id
        for id, name in steps
        if id not in used and split.intersection(jobs.with_owners(name)[:-1])
    }


def old(connection: Connection, cutoff: datetime, below: int, limit: int) -> list[Any]:
    """Closed instances that ended before `cutoff`, newest first, so children before parents."""
    # An imported instance is all that says what its id in a row means.
    imported = exists().where(talend_instance.c.instance_id == c.id)
    found = select(c.id, c.parent_id, c.origin_id, c.scope_id).where(
        c.id < below, c.ended_at < cutoff, ~OPEN, ~imported
    )
    return list(connection.execute(found.order_by(c.id.desc()).limit(limit)))


def children(connection: Connection, ids: Collection[int]) -> dict[int, set[int]]:
    found: dict[int, set[int]] = {id: set() for id in ids}
    for parent, child in connection.execute(select(c.parent_id, c.id).where(c.parent_id.in_(ids))):
        found[parent].add(child)
    return found


def drop(connection: Connection, ids: Collection[int]) -> int:
    """Add the instances to the daily totals, and delete them. Returns how many were still there."""
    # Locked first, or two purges at once would both add them.
    locked = select(c.id).where(c.id.in_(ids)).order_by(c.id).with_for_update()
    there = list(connection.scalars(locked))
    _add_to_days(connection, there)
    connection.execute(delete(attempt).where(attempt.c.instance_id.in_(there)))
    connection.execute(delete(instance).where(c.id.in_(there)))
    return len(there)


def _add_to_days(connection: Connection, ids: list[int]) -> None:
    v, p = views.instances.c, purged_day.c
    good = v.status == InstanceStatus.SUCCEEDED.value
    seconds = type_coerce(case((good, v.duration_seconds), else_=0), Double)
    sums = {
        "runs": func.count(),
        "failures": func.count(case((~good, 1))),
        "total_seconds": func.sum(seconds),
        **{name: func.sum(v[name]) for name in _COUNTS},
    }
    days = select(v.job_id, v.day, func.max(seconds), *sums.values())
    days = days.where(v.id.in_(ids), ~v.is_step).group_by(v.job_id, v.day)
    for job_id, day, longest, *totals in sorted(connection.execute(days)):
        empty = {"job_id": job_id, "day": day, "total_seconds": 0, "max_seconds": 0}
        connection.execute(server_of(connection).insert_if_absent(purged_day), empty)
        added = {name: p[name] + total for name, total in zip(sums, totals, strict=True)}
        added["max_seconds"] = case((p.max_seconds < longest, longest), else_=p.max_seconds)
        connection.execute(update(purged_day).where(p.job_id == job_id, p.day == day).values(added))


def used_ids(connection: Connection, limit: int) -> list[int]:
    """Rows of the id counter, but for its highest, from which the counter goes on."""
    oldest = select(counter.c.id).order_by(counter.c.id).limit(limit + 1)
    return list(connection.scalars(oldest))[:-1]


def forget_ids(connection: Connection, ids: Collection[int]) -> None:
    connection.execute(delete(counter).where(counter.c.id.in_(ids)))
