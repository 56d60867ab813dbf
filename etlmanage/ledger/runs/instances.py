"""Instances. An instance leaves `running` once, by an update on condition of that status."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Float,
    RowMapping,
    Select,
    bindparam,
    func,
    insert,
    or_,
    select,
    update,
)

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import events
from etlmanage.ledger.rows import Values, count_values, named_counts, read_counts
from etlmanage.ledger.schema.tables import instance, job, named_counter
from etlmanage.model.records import (
    DEAD_CODE,
    STANDARD_COUNTS,
    Counts,
    Ending,
    InstanceRecord,
    InstanceStatus,
    Link,
)
from etlmanage.servers import server_of

c = instance.c
RUNNING = c.status == InstanceStatus.RUNNING.value
OPEN = c.open_since.is_not(None)
EXPIRED = c.lease_expires_at < now()

_COUNT_COLUMNS = [c[f"count_{name}"] for name in STANDARD_COUNTS]
_RECORD_COLUMNS = [name for name in InstanceRecord.__dataclass_fields__ if name in c]
_IS_STEP = c.scope_id.is_not(None)
_LEASE_END = now(bindparam("lease", type_=Float))
_STILL_RUNNING = (c.id == bindparam("wanted_id"), c.guid == bindparam("wanted_guid"), RUNNING)


# Reading.


@cache
def _select() -> Select[Any]:
    """The query for records: instances, with the name of their job."""
    return select(
        *(c[name] for name in _RECORD_COLUMNS),
        *_COUNT_COLUMNS,
        job.c.name.label("job"),
        job.c.work_item,
        EXPIRED.label("lease_expired"),
    ).join_from(instance, job)


def _from_row(row: RowMapping) -> InstanceRecord:
    values: dict[str, Any] = {name: row[name] for name in (*_RECORD_COLUMNS, "job", "work_item")}
    values.update(
        status=InstanceStatus(row["status"]),
        params=json.loads(row["params"] or "{}", parse_constant=str),  # 0.2 stored a bare NaN
        lease_expired=bool(row["lease_expired"]),
        counts=read_counts(row),
    )
    return InstanceRecord(**values)


def where(
    connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[InstanceRecord]:
    """The instances that meet the conditions, newest first."""
    query = _select().where(*conditions)
    if limit:
        query = query.order_by(c.id.desc()).limit(limit)
    runs = [_from_row(row) for row in connection.execute(query).mappings()]
    # Sorted here, because ORDER BY would lure the planner away from the index of open rows.
    return sorted(runs, key=lambda run: run.id, reverse=True)


def get(connection: Connection, id: int) -> InstanceRecord | None:
    runs = where(connection, c.id == id)
    return runs[0] if runs else None


def previous(
    connection: Connection, job_id: int, before: int, status: InstanceStatus | None
) -> InstanceRecord | None:
    """The job's last run before the instance `before`, with its named counts too."""
    conditions = [c.job_id == job_id, c.id < before]
    if status:
        conditions.append(c.status == status.value)
    runs = where(connection, *conditions, limit=1)
    if not runs:
        return None
    [run] = runs
    return replace(run, counts={**counters(connection, run.id), **run.counts})


def counters(connection: Connection, id: int) -> dict[str, int]:
    """The instance's named counts."""
    counter = named_counter.c
    query = select(counter.name, func.sum(counter.value)).where(counter.instance_id == id)
    return {name: int(total) for name, total in connection.execute(query.group_by(counter.name))}


def counts_of_steps(connection: Connection, id: int) -> dict[str, int]:
    """The totals of an instance's own steps, which already hold those of their steps."""
    is_its_step = (c.parent_id == id, _IS_STEP)
    standard = connection.execute(select(*map(func.sum, _COUNT_COLUMNS)).where(*is_its_step)).one()
    counter = named_counter.c
    named = connection.execute(
        select(counter.name, func.sum(counter.value))
        .join_from(named_counter, instance)
        .where(*is_its_step)
        .group_by(counter.name)
    )
    totals = [*zip(STANDARD_COUNTS, standard, strict=True), *named]
    return {name: int(total) for name, total in totals if total}


def unresolved(
    connection: Connection, job_id: int, params_hashes: Collection[str]
) -> list[InstanceRecord]:
    """Unsuccessful runs of one piece of work that were neither resumed nor abandoned."""
    return where(connection, c.job_id == job_id, OPEN, ~RUNNING, c.params_hash.in_(params_hashes))


def tries(connection: Connection, job_id: int, origin_id: int) -> list[int]:
    """The ids of all runs at one piece of work."""
    query = select(c.id).where(c.job_id == job_id, c.id >= origin_id, c.origin_id == origin_id)
    return list(connection.scalars(query))


def running(connection: Connection, job_id: int | None = None) -> list[InstanceRecord]:
    """All running instances, or those of one job and its steps."""
    job_ids = select(job.c.id)
    if job_id:
        job_ids = job_ids.where(or_(job.c.id == job_id, job.c.owner_id == job_id))
    return where(connection, c.job_id.in_(job_ids), OPEN, RUNNING)


def descendants(connection: Connection, id: int) -> list[InstanceRecord]:
    """The instance's children, theirs, and so on; parents come before their children."""
    tree = select(c.id).where(c.parent_id == id).cte("tree", recursive=True)
    # Without ALL, because imported parents may form a circle.
    tree = tree.union(select(c.id).join(tree, c.parent_id == tree.c.id))
    newest_first = where(connection, c.id.in_(select(tree.c.id)), c.id != id)
    return list(reversed(newest_first))


def read_stop_requests(connection: Connection, ids: Collection[int]) -> dict[str, bool]:
    """Whether each of these was asked to stop, by GUID. Those that have ended are left out."""
    query = select(c.guid, c.stop_requested_at).where(c.id.in_(ids), RUNNING)
    return {guid: requested_at is not None for guid, requested_at in connection.execute(query)}


# What a run records of itself.

_INSERT = Statement(
    lambda: insert(instance).values(started_at=now(), open_since=now(), lease_expires_at=_LEASE_END)
)
_RENEW = Statement(
    lambda: update(instance).where(*_STILL_RUNNING).values(lease_expires_at=_LEASE_END)
)
_END_TIME = now(bindparam("shift", type_=Float))
_END = Statement(lambda: update(instance).where(*_STILL_RUNNING).values(ended_at=_END_TIME))


def start(connection: Connection, job_id: int, values: Values, lease: float) -> None:
    """Add a running instance. The statement may wait to be sent."""
    row = {name: value for name, value in values.items() if value is not None}
    row.update(status=InstanceStatus.RUNNING.value, job_id=job_id, lease=lease)
    _INSERT.send(connection, row)


def renew(
    connection: Connection,
    id: int,
    guid: str,
    lease: float,
    counts: Counts | None = None,
    if_ended: Callable[[], Exception] | None = None,
) -> None:
    """Extend the lease, and keep the instance from being declared dead until the commit.

    `if_ended` gives the error for an instance that is no longer running.
    """
    values: Values = {"wanted_id": id, "wanted_guid": guid, "lease": lease}
    if counts:
        values.update(count_values(counts))
    _RENEW.send(connection, values, or_raise=if_ended)


def keep_log(connection: Connection, id: int, text: str | None) -> None:
    """Store the last lines of a running instance's log."""
    if text:
        text = server_of(connection).control.storable(connection, text)
    connection.execute(update(instance).where(c.id == id, RUNNING).values(log=text))


def end(
    connection: Connection,
    job_id: int,
    link: Link,
    ending: Ending,
    *,
    counts: Counts,
    log: str | None,
    peak_memory_bytes: int | None,
    seconds_ago: float,
    stays_open: bool,
    if_ended: Callable[[], Exception],
) -> None:
    """Record that a run has ended `seconds_ago`.

    `if_ended` gives the error for an instance that has ended already, or was declared dead.
    """
    values: Values = {
        "wanted_id": link.id,
        "wanted_guid": link.guid,
        "status": ending.status.value,
        "return_code": ending.code,
        "peak_memory_bytes": peak_memory_bytes,
        "log": log,
        "shift": -seconds_ago,
    }
    if not stays_open:
        values["open_since"] = None
    if ending.message:
        values.update(message=ending.message, traceback=ending.traceback or "")
    for name in ("message", "traceback", "log"):
        if values.get(name):
            values[name] = server_of(connection).control.storable(connection, values[name])
    if counts:
        values.update(count_values(counts))
    _END.send(connection, values, or_raise=if_ended)

    counter_rows = [
        {"instance_id": link.id, "name": name, "value": value}
        for name, value in named_counts(counts).items()
    ]
    if counter_rows:
        connection.execute(insert(named_counter), counter_rows)
    events.note_run_ended(connection, job_id, link.id, ending.status, ending.message)


# What others record of a run.


def change(connection: Connection, /, ids: Collection[int], **values: Any) -> None:
    connection.execute(update(instance).where(c.id.in_(ids)).values(values))


def request_stop(connection: Connection, ids: Collection[int]) -> None:
    connection.execute(
        update(instance).where(c.id.in_(ids), RUNNING).values(stop_requested_at=now())
    )


def declare_dead(
    connection: Connection, run: InstanceRecord, message: str, *, if_expired: bool
) -> bool:
    """Record a run as dead.

    Returns False if it has ended meanwhile or, with `if_expired`, has renewed its lease.
    """
    statement = update(instance).where(c.id == run.id, RUNNING)
    if if_expired:
        statement = statement.where(EXPIRED)
    values: Values = {
        "status": InstanceStatus.DEAD.value,
        "return_code": DEAD_CODE,
        "ended_at": now(),
        "message": message,
    }
    if run.scope_id is not None:  # a step is resumed through its job
        values["open_since"] = None
    if connection.execute(statement.values(values)).rowcount != 1:
        return False
    events.note_run_ended(connection, run.job_id, run.id, InstanceStatus.DEAD, message)
    return True


def correct(
    connection: Connection, run: InstanceRecord, status: InstanceStatus, message: str
) -> None:
    """Rewrite how a run ended, once the target has shown what became of its last commit."""
    values: Values = {"status": status.value, "return_code": 1, "message": message}
    if status is InstanceStatus.SUCCEEDED:
        values.update(return_code=0, open_since=None)
    statement = update(instance).where(c.id == run.id, ~RUNNING, c.status != status.value)
    if connection.execute(statement.values(values)).rowcount:
        events.note_run_ended(connection, run.job_id, run.id, status, message)


def note_rolled_back(connection: Connection, ids: Collection[int]) -> None:
    """Record as rolled back those of these steps that died inside an atomic job."""
    died_in_atomic_job = (c.status == InstanceStatus.DEAD.value, c.atomic_target.is_not(None))
    message = "Rolled back when its atomic job died."
    for step in where(connection, c.id.in_(ids), *died_in_atomic_job):
        correct(connection, step, InstanceStatus.ROLLED_BACK, message)


def credit(connection: Connection, id: int, counts: Counts) -> None:
    """Add to the counts of an instance that has ended, and of the ended ones that it is a step of.

    A running one sums its steps when it ends.
    """
    sums = {
        f"count_{name}": c[f"count_{name}"] + counts[name]
        for name in STANDARD_COUNTS
        if counts.get(name)
    }
    if not sums:
        return
    if not connection.execute(update(instance).where(c.id == id, ~RUNNING).values(sums)).rowcount:
        return
    if parent_id := connection.scalar(select(c.parent_id).where(c.id == id, _IS_STEP)):
        credit(connection, parent_id, counts)
