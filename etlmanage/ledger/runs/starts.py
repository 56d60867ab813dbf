"""Putting a start on record, with one live instance for each job and work item."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, Select, exists, func, select

from etlmanage.db import Fault
from etlmanage.db.statements import Statement
from etlmanage.errors import AlreadyRunning, DatabaseError, Superseded, UsageError
from etlmanage.ledger import former_names, ids, jobs
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, liveness
from etlmanage.ledger.schema import revisions, tables
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    ExpectedRows,
    InstanceRecord,
    InstanceStatus,
    JobRecord,
    Link,
    job_label,
)
from etlmanage.system import process

_RETRY_PAUSE = 0.1


@frozen
class Start:
    """What a run asks to have recorded."""

    name: str
    shown_name: str | None = None
    """For a step whose name holds a secret that its text alone may not show."""
    work_item: str | None
    declared: Mapping[str, Any]
    """Columns of the job."""
    values: Mapping[str, Any]
    """Columns of the instance."""
    parent: Link | None = None
    owner_id: int | None = None
    scope_id: int | None = None
    concurrent: bool = False
    wait: timedelta = timedelta(0)
    expected_rows: ExpectedRows | None = None
    beside: Collection[int] = ()
    """Instances that have left their block and only wait for a shared commit."""


@frozen
class Started:
    job: JobRecord
    link: Link
    control_guid: str
    has_history: bool
    """Whether the job has open work on record."""
    has_findings: bool


@Statement
def _job_at_start() -> Select[Any]:
    job, increment = tables.job.c, tables.increment.c
    is_open = exists().where(instances.c.job_id == job.id, instances.OPEN)
    to_replay = exists().where(
        increment.family_id == job.id,
        increment.open_since.is_not(None),
        increment.source_id.is_(None),
    )
    has_findings = exists().where(tables.finding.c.family_id == func.coalesce(job.owner_id, job.id))
    return select(
        *jobs.COLUMNS,
        (is_open | to_replay).label("has_history"),
        has_findings.label("has_findings"),
        select(tables.control.c.guid).label("control_guid"),
    ).where(jobs.BY_KEY)


def record(ledger: Ledger, start: Start, guid: str, lease: float) -> Started:
    """Raises AlreadyRunning once `start.wait` is over."""
    began = time.monotonic()
    liveness.here.add(guid)  # first, so that no other thread takes the new row for a dead one
    try:
        while not isinstance(found := _try(ledger, start, guid, lease), Started):
            if found:
                # A step without its job is about to stop, or its lease to run out.
                wait = max(start.wait.total_seconds(), 1.5 * lease if found.scope_id else 0)
                if time.monotonic() - began >= wait:
                    raise _refusal(found, wait)
                time.sleep(min(_RETRY_PAUSE + (time.monotonic() - began) / 10, 2))
    except BaseException:
        liveness.here.discard(guid)
        raise
    return found


def _try(ledger: Ledger, start: Start, guid: str, lease: float) -> Started | InstanceRecord | None:
    """The start, or the run that is in its way, or None if the job's row had to be made first."""

    def work(connection: Connection) -> Started | InstanceRecord | None:
        row = jobs.ask(connection, _job_at_start, start.name, start.work_item, lock=True)
        if row is None:
            former = (
                former_names.job_key(start.name),
                former_names.item_key(start.name, start.work_item),
            )
            if told := former_names.successor(connection, *former):
                raise UsageError(f"{told} Use that name in the script.")
            # In a transaction of its own: consumers wait for a job's starts by locking this row.
            jobs.create(connection, start.name, start.work_item, start.owner_id, start.shown_name)
            return None
        job = jobs.record(row)
        if job.owner_id != start.owner_id:
            taken = "a job" if job.owner_id is None else "another job's step"
            raise UsageError(f"The name {job.shown!r} already belongs to {taken}. Choose another.")
        if row["has_history"] and (blocker := _blocker(connection, job, start)):
            return blocker
        job, link = _insert(connection, job, start, guid, lease)
        facts = {name: row[name] for name in ("control_guid", "has_history", "has_findings")}
        return Started(job=job, link=link, **facts)

    def was_committed(connection: Connection, found: object) -> bool:
        jobs.find(connection, start.name, start.work_item, lock=True)  # it may be on its way
        run = instances.get(connection, found.link.id) if isinstance(found, Started) else None
        return bool(run and run.guid == guid)

    database = revisions.ready(ledger.database)
    try:
        return ledger.commit("start", work, was_committed)
    except DatabaseError as error:
        if database.fault(error) is not Fault.NO_TABLE:
            raise
        database.facts.clear()  # it was emptied since this process first used it
        revisions.ready(database)
        return ledger.commit("start", work, was_committed)


def _blocker(connection: Connection, job: JobRecord, start: Start) -> InstanceRecord | None:
    live = liveness.declare_deaths(connection, instances.running(connection, job.id))
    if start.scope_id is not None:
        rivals = [run for run in live if run.scope_id == start.scope_id and not start.concurrent]
    else:
        tended = {run.origin_id for run in live if run.scope_id is None}
        rivals = [run for run in live if run.scope_id is None and not start.concurrent]
        rivals += [run for run in live if run.scope_id is not None and run.scope_id not in tended]
    return next((run for run in rivals if run.id not in start.beside), None)


def _insert(
    connection: Connection, job: JobRecord, start: Start, guid: str, lease: float
) -> tuple[JobRecord, Link]:
    parent = start.parent
    if start.scope_id is not None and parent:
        found = instances.get(connection, parent.id)
        if found is None or found.status is not InstanceStatus.RUNNING:
            raise Superseded(f"Step {job.shown} cannot start: instance {parent.id} has ended.")
    declared: dict[str, Any] = {**start.declared, "retired_at": None}
    if any(getattr(job, name) != value for name, value in declared.items()):
        jobs.change(connection, job.id, **{**declared, "clearing": str(declared["clearing"])})
        job = replace(job, **declared)
    id = ids.next_id(connection)
    root_id, root_guid = (parent.root_id, parent.root_guid) if parent else (id, guid)
    link = Link(id=id, guid=guid, root_id=root_id, root_guid=root_guid)
    family = {"parent_id": parent.id, "parent_guid": parent.guid} if parent else {}
    row = {
        **process.facts(),
        **start.values,
        **vars(link),
        **family,
        "scope_id": start.scope_id,
        "origin_id": id,
    }
    instances.start(connection, job, row, lease)
    return job, link


def _refusal(run: InstanceRecord, waited: float) -> AlreadyRunning:
    name = job_label(run.job, run.work_item)
    move = f"Waited {waited:g} s. Wait longer" if waited else "Pass wait= to queue behind it"
    return AlreadyRunning(
        f"{name} is already running as instance {run.id} (host {run.host}, pid {run.pid}, since "
        f"{run.started_at:%Y-%m-%d %H:%M:%S} UTC). {move}, or run: etlmanage stop {run.id}"
    )
