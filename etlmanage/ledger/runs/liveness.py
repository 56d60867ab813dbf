"""Deciding that an instance has died, and putting that on record."""

from __future__ import annotations

import os
from collections.abc import Iterable

from sqlalchemy import Connection

from etlmanage.ledger import moves
from etlmanage.ledger.runs import instances
from etlmanage.model.records import InstanceRecord, InstanceStatus
from etlmanage.system import process

guids_in_this_process: set[str] = set()
"""The GUIDs of the runs that this process is at work on."""


def is_alive(run: InstanceRecord) -> bool | None:
    """Whether the run's process is still at it. None where only the lease can tell."""
    if run.machine is None or run.machine != process.facts()["machine"]:
        return None
    assert run.pid is not None and run.process_start is not None
    alive = process.is_alive(run.pid, run.process_start)
    if alive and run.pid == os.getpid():
        return run.guid in guids_in_this_process
    return alive


def seems_dead(run: InstanceRecord) -> bool:
    """Whether its process is gone or, where that cannot be seen, its lease has run out."""
    alive = is_alive(run)
    return run.lease_expired if alive is None else not alive


def declare_deaths(connection: Connection, runs: Iterable[InstanceRecord]) -> list[InstanceRecord]:
    """Declare dead those of `runs`, newest first, that have died. Returns the ones still live."""
    live = []
    for run in runs:
        if run.status is not InstanceStatus.RUNNING:
            continue
        if is_alive(run) is False:
            declare_dead(connection, run, f"Process {run.pid} on {run.host} is gone.", proven=True)
        elif not seems_dead(run):
            live.append(run)
        else:
            message = f"Its lease ran out: no heartbeat came from pid {run.pid} on {run.host}."
            if not declare_dead(connection, run, message, proven=False, if_expired=True):
                live.append(run)
    return live


def declare_dead(
    connection: Connection,
    run: InstanceRecord,
    message: str,
    *,
    proven: bool,
    if_expired: bool = False,
) -> bool:
    """Record a run as dead, fail its increments, and ask its steps to stop.

    Unless the death is `proven` the process may yet wake up, so its increments are taken over with
    care. Returns False if it has ended meanwhile or, with `if_expired`, has renewed its lease.
    """
    if not instances.declare_dead(connection, run, message, if_expired=if_expired):
        return False
    moves.fail_all(connection, run.id, f"Instance {run.id} died.", contested=not proven)
    instances.credit(connection, run.id, instances.counts_of_steps(connection, run.id))
    descendants = instances.descendants(connection, run.id)
    running_step_ids = [step.id for step in descendants if step.scope_id and not step.ended_at]
    if running_step_ids:
        # Workers that outlive their job would hold up its next start.
        instances.request_stop(connection, running_step_ids)
    return True
