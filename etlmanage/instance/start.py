"""Putting a start on record, with one live instance for each job and work item."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection

from etlmanage.db import Fault
from etlmanage.errors import AlreadyRunning, DatabaseError, Superseded, UsageError
from etlmanage.instance import heartbeat, liveness, process
from etlmanage.instance.live import Instance
from etlmanage.records import InstanceRecord, InstanceStatus, JobRecord
from etlmanage.store import ids, instances, jobs, schema

_RETRY_PAUSE = 0.1


@dataclass(frozen=True, kw_only=True)
class Start:
    name: str
    work_item: str | None
    declared: Mapping[str, Any]
    """Columns of the job."""
    values: Mapping[str, Any]
    """Columns of the instance."""
    params_hash: str
    shown_name: str | None = None
    """For a step whose name holds a secret that its text alone may not show."""
    owner_id: int | None = None
    scope_id: int | None = None
    concurrent: bool = False
    wait: timedelta = timedelta(0)
    beside: Collection[int] = ()
    """Instances that have left their block and only wait for a shared commit."""


@dataclass(frozen=True)
class _Try:
    blocker: InstanceRecord | None = None
    has_history: bool = False


def start(instance: Instance, wanted: Start) -> bool:
    """Record the start, or raise AlreadyRunning. Returns whether the job has open work."""
    began = time.monotonic()
    heartbeat.watch(instance)  # first, so that no other thread takes the new row for a dead one
    try:
        while (outcome := _try(instance, wanted)).blocker:
            # A step without its job is about to stop, or its lease to run out.
            orphan = outcome.blocker.scope_id is not None
            wait = max(wanted.wait.total_seconds(), 1.5 * instance.lease if orphan else 0)
            if time.monotonic() - began >= wait:
                raise _refusal(outcome.blocker, wait)
            time.sleep(min(_RETRY_PAUSE + (time.monotonic() - began) / 10, 2))
    except BaseException:
        heartbeat.forget(instance)
        raise
    return outcome.has_history


def _try(instance: Instance, wanted: Start) -> _Try:
    def work(connection: Connection) -> _Try | None:
        job = jobs.find(connection, wanted.name, wanted.work_item, lock=True)
        if job is None:
            # In a transaction of its own: consumers wait for a job's starts by locking this row.
            jobs.create(
                connection, wanted.name, wanted.work_item, wanted.owner_id, wanted.shown_name
            )
            return None
        _check_kind(job, wanted)
        has_history = instances.has_open_work(connection, job.id)
        if has_history and (blocker := _blocker(connection, job, wanted)):
            return _Try(blocker)
        _record(connection, instance, job, wanted)
        return _Try(None, has_history)

    def was_committed(connection: Connection, outcome: _Try | None) -> bool:
        jobs.find(connection, wanted.name, wanted.work_item, lock=True)  # it may be on its way
        found = outcome and not outcome.blocker and instances.get(connection, instance.id)
        return bool(found and found.guid == instance.guid)

    control = schema.ready(instance.control)
    try:
        outcome = control.transact(work, was_committed=was_committed)
    except DatabaseError as error:
        if control.fault(error) is not Fault.NO_TABLE:
            raise
        control.facts.clear()  # it was emptied since this process first used it
        outcome = schema.ready(control).transact(work, was_committed=was_committed)
    return outcome or _try(instance, wanted)


def _check_kind(job: JobRecord, wanted: Start) -> None:
    if job.owner_id != wanted.owner_id:
        taken = "a job" if job.owner_id is None else "another job's step"
        raise UsageError(f"The name {job.name!r} already belongs to {taken}. Choose another.")


def _blocker(connection: Connection, job: JobRecord, wanted: Start) -> InstanceRecord | None:
    live = liveness.bury(connection, instances.running(connection, job.id))
    if wanted.scope_id is not None:
        rivals = [run for run in live if run.scope_id == wanted.scope_id and not wanted.concurrent]
    else:
        tended = {run.origin_id for run in live if run.scope_id is None}
        rivals = [run for run in live if run.scope_id is None and not wanted.concurrent]
        rivals += [run for run in live if run.scope_id is not None and run.scope_id not in tended]
    return next((run for run in rivals if run.id not in wanted.beside), None)


def _record(connection: Connection, instance: Instance, job: JobRecord, wanted: Start) -> None:
    if wanted.scope_id is not None and instance.parent:
        parent = instances.get(connection, instance.parent.id)
        if parent is None or parent.status is not InstanceStatus.RUNNING:
            raise Superseded(
                f"Step {job.name} cannot start: instance {instance.parent.id} has ended."
            )
    declared: dict[str, Any] = {**wanted.declared, "retired_at": None}
    if any(getattr(job, name) != value for name, value in declared.items()):
        jobs.change(connection, job.id, **{**declared, "clearing": str(declared["clearing"])})
        job = replace(job, **declared)
    instance.job = job
    instance.id = ids.next_id(connection)
    link, parent_link = instance.link, instance.parent
    row = {
        **process.facts(),
        **wanted.values,
        "id": instance.id,
        "guid": instance.guid,
        "job_id": job.id,
        "params_hash": wanted.params_hash,
        "parent_id": parent_link and parent_link.id,
        "parent_guid": parent_link and parent_link.guid,
        "root_id": link.root_id,
        "root_guid": link.root_guid,
        "origin_id": instance.id,
        "scope_id": wanted.scope_id,
    }
    instances.start(connection, row, instance.lease)


def _refusal(run: InstanceRecord, waited: float) -> AlreadyRunning:
    name = run.job if run.work_item is None else f"{run.job} [{run.work_item}]"
    move = f"Waited {waited:g} s. Wait longer" if waited else "Pass wait= to queue behind it"
    return AlreadyRunning(
        f"{name} is already running as instance {run.id} (host {run.host}, pid {run.pid}, since "
        f"{run.started_at:%Y-%m-%d %H:%M:%S} UTC). {move}, or run: etlmanage stop {run.id}"
    )
