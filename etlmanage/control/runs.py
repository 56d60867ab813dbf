"""Stopping, resuming and abandoning runs."""

from __future__ import annotations

import time

from sqlalchemy import Connection

from etlmanage.control.base import Base, find_instance
from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs, requests
from etlmanage.ledger.runs import instances, liveness, resume
from etlmanage.model.records import Action, InstanceRecord, InstanceStatus
from etlmanage.runtime.process import heartbeat
from etlmanage.system import process

_STOP_WAIT = 3 * heartbeat.POLL


class Runs(Base):
    def stop(self, id: int, *, force: bool = False, reason: str | None = None) -> InstanceRecord:
        """Ask a run and its children, on any host, to roll back and end. Returns it a moment later.

        With `force`, declare it and its steps dead instead, and send no signal: for a lost host or
        a frozen process. Should it wake up, it can change nothing that a successor has taken over.
        """

        def work(connection: Connection) -> None:
            run = find_instance(connection, id)
            if run.status is not InstanceStatus.RUNNING:
                raise UsageError(
                    f"Instance {id} of {run.job} is not running: its status is {run.status}."
                )
            below = [one for one in instances.descendants(connection, id) if not one.ended_at]
            if force:
                message = f"Declared dead by {process.actor()} with stop --force."
                parts = [child for child in below if child.scope_id or child.atomic_target]
                for one in reversed([run, *parts]):
                    liveness.declare_dead(connection, one, message, proven=False)
            else:
                instances.request_stop(connection, [id, *(child.id for child in below)])
            action = "force" if force else "stop"
            requests.add(connection, run.job_id, action, process.actor(), reason, instance_id=id)

        self._act(work)
        deadline = time.monotonic() + _STOP_WAIT
        while True:
            run = self._read(find_instance, id)
            if run.status is not InstanceStatus.RUNNING or time.monotonic() > deadline:
                return run
            time.sleep(0.05)

    def resume(self, id: int, *, reason: str | None = None) -> InstanceRecord:
        """Let the next run with the same params resume this one, and skip its finished steps."""

        def work(connection: Connection) -> InstanceRecord:
            run = find_instance(connection, id)
            parts = increments.in_scope(connection, run.job_id, id)
            if not any(one.is_open and one.action is Action.REPLAY for one in parts):
                run = _unresolved(connection, id)
            instances.change(connection, [id], resume_approved=True)
            requests.add(connection, run.job_id, "resume", process.actor(), reason, instance_id=id)
            return run

        return self._act(work)

    def abandon(self, id: int, *, keep_rows: bool = False, reason: str | None = None) -> list[int]:
        """Give an unsuccessful run up, so that the next one starts afresh.

        Returns the increments that it left half done. The next run first clears them, unless
        `keep_rows`. Unfinished increments of sources are not affected: they always resume.
        """

        def work(connection: Connection) -> list[int]:
            run = find_instance(connection, id)
            uncleared = any(
                one.is_abandoned
                for one in increments.in_scope(connection, run.job_id, run.origin_id)
            )
            if not uncleared:
                run = _unresolved(connection, id)
            return resume.abandon(connection, run, process.actor(), reason, keep_rows=keep_rows)

        return self._act(work)


def _unresolved(connection: Connection, id: int) -> InstanceRecord:
    run = find_instance(connection, id)
    jobs.find(connection, run.job, run.work_item, lock=True)  # against a start that would resume it
    run = find_instance(connection, id)
    what = f"Instance {id} of {run.job}"
    if run.scope_id is not None:
        raise UsageError(
            f"{what} is a step. Name its job's instance, which etlmanage show {id} lists."
        )
    if run.status is InstanceStatus.RUNNING:
        raise UsageError(f"{what} is still running. Wait for it, or run: etlmanage stop {id}")
    if run.resumed_by:
        raise UsageError(f"{what} was resumed by instance {run.resumed_by}. Name that one instead.")
    if run.open_since is None:
        raise UsageError(
            f"{what} has nothing left open: it succeeded, was abandoned, or never began its work."
        )
    return run
