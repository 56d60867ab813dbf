"""`etlmanage stop`, `resume` and `abandon`: ending a run, and deciding what becomes of its work."""

from __future__ import annotations

import time

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.lookup import find_instance
from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs, requests
from etlmanage.ledger.runs import instances, liveness, resume
from etlmanage.model.records import Action, InstanceRecord, InstanceStatus
from etlmanage.runtime.process import heartbeat
from etlmanage.system import process

_STOP_WAIT = 3 * heartbeat.POLL
"""Seconds for which `stop` waits for the run to notice the request and end."""


class StopResumeAbandonCommands(Base):
    def stop(self, id: int, *, force: bool = False, reason: str | None = None) -> InstanceRecord:
        """Ask a run and its children, on any host, to roll back and end. Returns it a moment later.

        With `force`, declare it and its steps dead instead, and send no signal: for a lost host or
        a frozen process. Should it wake up, it can change nothing that a successor has taken over.
        """

        def request_stop(connection: Connection) -> None:
            run = find_instance(connection, id)
            if run.status is not InstanceStatus.RUNNING:
                raise UsageError(
                    f"Instance {id} of {run.job} is not running: its status is {run.status}."
                )
            descendants = instances.descendants(connection, id)
            unended = [child for child in descendants if not child.ended_at]
            if force:
                _declare_dead(connection, run, unended)
            else:
                instances.request_stop(connection, [id, *(child.id for child in unended)])
            action = "force" if force else "stop"
            requests.add(connection, run.job_id, action, process.actor(), reason, instance_id=id)

        self._refresh_and_write(request_stop)
        return self._wait_for_end(id)

    def resume(self, id: int, *, reason: str | None = None) -> InstanceRecord:
        """Let the next run with the same params resume this one, and skip its finished steps."""

        def approve_resume(connection: Connection) -> InstanceRecord:
            run = find_instance(connection, id)
            parts = increments.in_scope(connection, run.job_id, id)
            waits_for_replay = any(part.is_open and part.action is Action.REPLAY for part in parts)
            if not waits_for_replay:
                run = _lock_unresolved(connection, id)
            instances.change(connection, [id], resume_approved=True)
            requests.add(connection, run.job_id, "resume", process.actor(), reason, instance_id=id)
            return run

        return self._refresh_and_write(approve_resume)

    def abandon(self, id: int, *, keep_rows: bool = False, reason: str | None = None) -> list[int]:
        """Give an unsuccessful run up, so that the next one starts afresh.

        Returns the increments that it left half done. The next run first clears them, unless
        `keep_rows`. Unfinished increments of sources are not affected: they always resume.
        """

        def abandon_run(connection: Connection) -> list[int]:
            run = find_instance(connection, id)
            parts = increments.in_scope(connection, run.job_id, run.origin_id)
            waits_for_clearing = any(part.is_abandoned for part in parts)
            if not waits_for_clearing:
                run = _lock_unresolved(connection, id)
            return resume.abandon(connection, run, process.actor(), reason, keep_rows=keep_rows)

        return self._refresh_and_write(abandon_run)

    def _wait_for_end(self, id: int) -> InstanceRecord:
        """Return the run once it has ended, or as it is after `_STOP_WAIT`."""
        deadline = time.monotonic() + _STOP_WAIT
        while True:
            run = self._read(find_instance, id)
            if run.status is not InstanceStatus.RUNNING or time.monotonic() > deadline:
                return run
            time.sleep(0.05)


def _declare_dead(
    connection: Connection, run: InstanceRecord, descendants: list[InstanceRecord]
) -> None:
    """Declare a run dead, after those of its descendants that are steps or atomic."""
    message = f"Declared dead by {process.actor()} with stop --force."
    parts = [child for child in descendants if child.scope_id or child.atomic_target]
    for instance in reversed([run, *parts]):
        liveness.declare_dead(connection, instance, message, proven=False)


def _lock_unresolved(connection: Connection, id: int) -> InstanceRecord:
    """Lock a run's job and return the run, which must be waiting to be resumed or abandoned."""
    run = find_instance(connection, id)
    jobs.find(connection, run.job, run.work_item, lock=True)  # against a start that would resume it
    run = find_instance(connection, id)  # as it is under the lock
    subject = f"Instance {id} of {run.job}"
    if run.scope_id is not None:
        raise UsageError(
            f"{subject} is a step. Name its job's instance, which etlmanage show {id} lists."
        )
    if run.status is InstanceStatus.RUNNING:
        raise UsageError(f"{subject} is still running. Wait for it, or run: etlmanage stop {id}")
    if run.resumed_by:
        raise UsageError(
            f"{subject} was resumed by instance {run.resumed_by}. Name that one instead."
        )
    if run.open_since is None:
        raise UsageError(
            f"{subject} has nothing left open: it succeeded, was abandoned, or never began its "
            "work."
        )
    return run
