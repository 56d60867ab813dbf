"""Runs that were imported from Talend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from etlmanage.db.types import now
from etlmanage.ledger import jobs
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema.tables import (
    increment,
    instance,
    job,
    named_counter,
    talend_instance,
    talend_zone,
)
from etlmanage.model.records import InstanceStatus

i, t = instance.c, talend_instance.c
KEPT_AS_THEY_ARE = [one.name for one in t if one.name not in ("instance_id", "counts_are_null")]
_MAY_CHANGE = ("status", "return_code", "started_at", "ended_at")


class Run(NamedTuple):
    job: str
    work_item: str | None
    instance: Values
    extra: Values
    counters: Mapping[tuple[str, str], int]


class RangeEnd(NamedTuple):
    job_id: int
    job: str
    work_item: str | None
    instance_id: int
    time: datetime | None
    value: str | None


def has_any(connection: Connection) -> bool:
    return connection.scalar(select(t.instance_id).limit(1)) is not None


def first_taken(connection: Connection, guids: Mapping[int, str]) -> tuple[int, str] | None:
    """An id that is anything else than the run with that GUID from an earlier import, and what."""
    runs = (
        select(i.id, i.guid, t.instance_id, job.c.name)
        .join_from(instance, job)
        .outerjoin(talend_instance)
    )
    for id, guid, imported, name in connection.execute(runs.where(i.id.in_(guids)).order_by(i.id)):
        if imported is None or guid != guids[id]:
            return id, f"a run of {name}"
    loads = select(increment.c.id, job.c.name).join_from(increment, job)
    found = connection.execute(loads.where(increment.c.id.in_(guids)).limit(1)).first()
    return (found[0], f"an increment of {found[1]}") if found else None


def store(connection: Connection, runs: Sequence[Run]) -> tuple[int, int]:
    """Returns how many were new, and how many had changed."""
    there = select(i.id, *(i[name] for name in _MAY_CHANGE)).where(
        i.id.in_([run.instance["id"] for run in runs])
    )
    known = {id: state for id, *state in connection.execute(there)}
    runs = [
        run
        for run in runs
        if known.get(run.instance["id"]) != [run.instance[name] for name in _MAY_CHANGE]
    ]
    changed = [run.instance["id"] for run in runs if run.instance["id"] in known]
    if changed:
        connection.execute(delete(instance).where(i.id.in_(changed)))  # with what hangs on them
    job_ids = {key: _job_id(connection, *key) for key in dict.fromkeys(run[:2] for run in runs)}
    tables = {
        instance: [{**run.instance, "job_id": job_ids[run[:2]]} for run in runs],
        talend_instance: [{**run.extra, "instance_id": run.instance["id"]} for run in runs],
        named_counter: [
            {"instance_id": run.instance["id"], "name": name, "kind": kind, "value": value}
            for run in runs
            for (name, kind), value in run.counters.items()
        ],
    }
    for table, rows in tables.items():
        if rows:
            connection.execute(insert(table), rows)
    return len(runs) - len(changed), len(changed)


def _job_id(connection: Connection, name: str, work_item: str | None) -> int:
    """A new job is retired, so that `check` leaves its old failures alone until it runs here."""
    if found := jobs.find(connection, name, work_item):
        return found.id
    id = jobs.create(connection, name, work_item).id
    jobs.change(connection, id, retired_at=now())
    return id


def set_zone(connection: Connection, offsets: Sequence[tuple[datetime, int]]) -> None:
    connection.execute(delete(talend_zone))
    rows = [{"valid_from": since, "offset_seconds": seconds} for since, seconds in offsets]
    connection.execute(insert(talend_zone), rows)


def last_range_ends(connection: Connection, after_job: int) -> list[RangeEnd]:
    """For the next thousand jobs, the latest successful run that has a range end."""
    ranged = t.time_range_end.is_not(None) | t.value_range_end.is_not(None)
    latest = (
        select(func.max(i.id).label("id"))
        .join_from(instance, talend_instance)
        .where(i.job_id > after_job, i.status == InstanceStatus.SUCCEEDED.value, ranged)
        .group_by(i.job_id)
        .order_by(i.job_id)
        .limit(1000)
        .subquery()
    )
    found = (
        select(job.c.id, job.c.name, job.c.work_item, i.id, t.time_range_end, t.value_range_end)
        .join_from(latest, instance, i.id == latest.c.id)
        .join(job)
        .join(talend_instance)
    )
    return [RangeEnd(*row) for row in connection.execute(found.order_by(job.c.id))]
