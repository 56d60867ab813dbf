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
from etlmanage.model.masks import without_numbers
from etlmanage.model.records import (
    ExpectedRows,
    InstanceRecord,
    InstanceStatus,
    JobRecord,
    Link,
    job_label,
)
from etlmanage.system import process

# Seconds between two tries at a start.
_LEAST_PAUSE = 0.1
_LONGEST_PAUSE = 2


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
    """Set for a step."""
    job_run_id: int | None = None
    """The run of the job that this is a step of, or whose transaction it shares."""
    concurrent: bool = False
    wait: timedelta = timedelta(0)
    expected_rows: ExpectedRows | None = None
    beside: Collection[int] = ()
    """Instances that have left their block and only wait for a shared commit."""


@frozen
class Started:
    """What a run learns from its start."""

    job: JobRecord
    link: Link
    control_guid: str
    has_history: bool
    """Whether the job has open work on record."""
    has_findings: bool


_Outcome = Started | InstanceRecord | None
"""Of one try: the start, the run that is in its way, or None if the job had to be made first."""


@Statement
def _job_at_start() -> Select[Any]:
    """The job's row, with all else that a start must know, so that one query is enough."""
    job = tables.job.c
    increment = tables.increment.c
    has_open_run = exists().where(instances.c.job_id == job.id, instances.OPEN)
    has_run_to_replay = exists().where(
        increment.family_id == job.id,
        increment.open_since.is_not(None),
        increment.source_id.is_(None),
    )
    has_findings = exists().where(tables.finding.c.family_id == func.coalesce(job.owner_id, job.id))
    return select(
        *jobs.COLUMNS,
        (has_open_run | has_run_to_replay).label("has_history"),
        has_findings.label("has_findings"),
        select(tables.control.c.guid).label("control_guid"),
    ).where(jobs.BY_KEY)


def record(ledger: Ledger, start: Start, guid: str, lease: float) -> Started:
    """Record the start once no run is in its way. Raises AlreadyRunning after `start.wait`."""
    # This comes first, so that no other thread takes the new row for a dead one.
    liveness.guids_in_this_process.add(guid)
    try:
        return _start_when_free(ledger, start, guid, lease)
    except BaseException:
        liveness.guids_in_this_process.discard(guid)
        raise


def _start_when_free(ledger: Ledger, start: Start, guid: str, lease: float) -> Started:
    began = time.monotonic()
    while True:
        outcome = _try_to_start(ledger, start, guid, lease)
        if isinstance(outcome, Started):
            return outcome
        if outcome is None:
            continue
        blocker = outcome
        # A step without its job is about to stop, or its lease to run out.
        least_wait = 1.5 * lease if blocker.scope_id else 0
        wait = max(start.wait.total_seconds(), least_wait)
        waited = time.monotonic() - began
        if waited >= wait:
            raise _refusal(blocker, wait)
        time.sleep(min(_LEAST_PAUSE + waited / 10, _LONGEST_PAUSE))


def _try_to_start(ledger: Ledger, start: Start, guid: str, lease: float) -> _Outcome:
    def start_if_free(connection: Connection) -> _Outcome:
        row = jobs.fetch_row(connection, _job_at_start, start.name, start.work_item, lock=True)
        if row is None:
            # In a transaction of its own: consumers wait for a job's starts by locking this row.
            _create_job(connection, start)
            return None
        job = jobs.from_row(row)
        if job.owner_id != start.owner_id:
            owner = "a job" if job.owner_id is None else "another job's step"
            raise UsageError(f"The name {job.shown!r} already belongs to {owner}. Choose another.")
        if row["has_history"] and (blocker := _blocker(connection, job, start)):
            return blocker
        _refuse_step_of_ended_run(connection, job, start)
        job = _store_declarations(connection, job, start)
        link = _add_instance(connection, job, start, guid, lease)
        return Started(
            job=job,
            link=link,
            control_guid=row["control_guid"],
            has_history=row["has_history"],
            has_findings=row["has_findings"],
        )

    def was_committed(connection: Connection, outcome: _Outcome) -> bool:
        # The lock waits for that commit, should the server still be at it.
        jobs.find(connection, start.name, start.work_item, lock=True)
        if not isinstance(outcome, Started):
            return False
        run = instances.get(connection, outcome.link.id)
        return run is not None and run.guid == guid

    database = revisions.ready(ledger.database)
    try:
        return ledger.commit("start", start_if_free, was_committed)
    except DatabaseError as error:
        if database.fault(error) is not Fault.NO_TABLE:
            raise
        database.facts.clear()  # it was emptied since this process first used it
        revisions.ready(database)
        return ledger.commit("start", start_if_free, was_committed)


def _create_job(connection: Connection, start: Start) -> None:
    """Make the job's row, unless its name or its work item has been renamed."""
    renamed = former_names.rename_message(
        connection,
        former_names.job_key(start.name),
        former_names.item_key(start.name, start.work_item),
    )
    if renamed:
        raise UsageError(f"{renamed} Use that name in the script.")
    jobs.create(
        connection,
        start.name,
        start.work_item,
        owner_id=start.owner_id,
        shown_name=start.shown_name,
    )


def _blocker(connection: Connection, job: JobRecord, start: Start) -> InstanceRecord | None:
    """A live run that is in the way of this start. Runs that have died are declared dead first."""
    live = liveness.declare_deaths(connection, instances.running(connection, job.id))
    rivals = []
    if not start.concurrent:
        # For a job these are its other runs, and for a step its other runs in the same scope.
        rivals += [run for run in live if run.scope_id == start.scope_id]
    if start.scope_id is None:
        live_scopes = {run.origin_id for run in live if run.scope_id is None}
        steps = [run for run in live if run.scope_id is not None]
        rivals += [step for step in steps if step.scope_id not in live_scopes]  # its job is gone
    return next((run for run in rivals if run.id not in start.beside), None)


def _refuse_step_of_ended_run(connection: Connection, job: JobRecord, start: Start) -> None:
    if start.scope_id is None or start.parent is None:
        return
    parent = instances.get(connection, start.parent.id)
    if parent is None or parent.status is not InstanceStatus.RUNNING:
        raise Superseded(f"Step {job.shown} cannot start: instance {start.parent.id} has ended.")


def _store_declarations(connection: Connection, job: JobRecord, start: Start) -> JobRecord:
    """Update the job's row to what this run declares, and return it. It is no longer retired."""
    declared: dict[str, Any] = {**start.declared, "retired_at": None}
    # `reconcile` masks a step's name as a whole. Only a run knows its parts, and a key's fields.
    if start.shown_name and without_numbers(start.shown_name) != without_numbers(job.shown):
        declared["shown_name"] = jobs.unique_shown_name(connection, job.name, start.shown_name)
    if all(getattr(job, name) == value for name, value in declared.items()):
        return job
    columns = {**declared, "clearing": str(declared["clearing"])}
    jobs.change(connection, job.id, **columns)
    return replace(job, **declared)


def _add_instance(
    connection: Connection, job: JobRecord, start: Start, guid: str, lease: float
) -> Link:
    id = ids.next_id(connection)
    values = {**process.facts(), **start.values, "scope_id": start.scope_id, "origin_id": id}
    if parent := start.parent:
        link = Link(id=id, guid=guid, root_id=parent.root_id, root_guid=parent.root_guid)
        values.update(parent_id=parent.id, parent_guid=parent.guid)
    else:
        link = Link(id=id, guid=guid, root_id=id, root_guid=guid)
    values.update(vars(link))
    instances.start(connection, job.id, values, lease)
    return link


def _refusal(run: InstanceRecord, waited: float) -> AlreadyRunning:
    name = job_label(run.job, run.work_item)
    move = f"Waited {waited:g} s. Wait longer" if waited else "Pass wait= to queue behind it"
    return AlreadyRunning(
        f"{name} is already running as instance {run.id} (host {run.host}, pid {run.pid}, since "
        f"{run.started_at:%Y-%m-%d %H:%M:%S} UTC). {move}, or run: etlmanage stop {run.id}"
    )
