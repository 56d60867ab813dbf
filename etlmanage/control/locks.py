"""Keeping a job from running while a command changes its ledger."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.errors import AlreadyRunning
from etlmanage.ledger import jobs
from etlmanage.ledger.runs import instances
from etlmanage.model.records import JobRecord


def keep_from_starting(connection: Connection, job: JobRecord) -> None:
    """Let no run of the job start until the transaction ends. Raises AlreadyRunning if one has."""
    jobs.find(connection, job.name, job.work_item, lock=True)
    if running := instances.running(connection, job.id):
        raise AlreadyRunning(
            f"{job.label} is running as instance {running[-1].id}. Wait for it, or run: "
            f"etlmanage stop {running[-1].id}"
        )


def keep_family_from_starting(connection: Connection, job_or_step: JobRecord) -> None:
    """Keep a job from starting or, given a step, the job that it belongs to."""
    keep_from_starting(connection, jobs.get(connection, job_or_step.family_id))
