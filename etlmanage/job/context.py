"""Which instance the caller is inside: by nesting, or through the environment of a subprocess."""

from __future__ import annotations

import logging
import os
from contextvars import ContextVar
from typing import TYPE_CHECKING

from etlmanage.db import Database, Role, open_database
from etlmanage.errors import UsageError
from etlmanage.increment.run import Run
from etlmanage.instance import heartbeat
from etlmanage.instance.live import Link
from etlmanage.records import InstanceRecord
from etlmanage.store import instances, schema

if TYPE_CHECKING:
    from etlmanage.job.job import Job

PARENT = "ETLMANAGE_PARENT"
PARENT_URL = "ETLMANAGE_PARENT_URL"
PARENT_ATOMIC = "ETLMANAGE_PARENT_ATOMIC"

current: ContextVar[Job | None] = ContextVar("etlmanage_job", default=None)


def enclosing() -> Job | None:
    """Not one that a fork inherited, or that a task outlived."""
    job = current.get()
    return job if job and job._run.pid == os.getpid() and not job._has_ended else None


def current_job() -> Job:
    """The innermost instance around the caller: for a decorated function, or code deep inside."""
    if job := enclosing():
        return job
    raise UsageError("No job is running here. Call this inside `with job_instance(...)`.")


def log_filter(record: logging.LogRecord) -> bool:
    """A filter for a logging handler: gives records `job_id` and `job_name`, or None for each."""
    job = enclosing()
    vars(record).setdefault("job_id", job and job.id)
    vars(record).setdefault("job_name", job and job.name)
    return True


def environ(run: Run) -> dict[str, str]:
    me = run.instance
    atomic = {PARENT_ATOMIC: run.atomic.target.name} if run.atomic else {}
    return {PARENT: f"{me.id}:{me.guid}", PARENT_URL: me.control.full_url, **atomic}


def export(variables: dict[str, str | None]) -> dict[str, str | None]:
    """Set or unset these. Returns what undoes it."""
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


def inherited_control() -> Database | None:
    if here := heartbeat.find(os.environ.get(PARENT, "").partition(":")[2]):
        return here.control  # it may be an engine that its URL alone would not rebuild
    url = os.environ.get(PARENT_URL)
    return open_database(url, Role.CONTROL) if url else None


def inherited_parent(control: Database) -> InstanceRecord | None:
    """The instance that the environment names, if it is one of this control database's."""
    id, _, guid = os.environ.get(PARENT, "").partition(":")
    if not id.isdecimal():
        return None
    found = schema.ready(control).transact(lambda db: instances.get(db, int(id)), write=False)
    return found if found and found.guid == guid else None


def link_to(run: InstanceRecord) -> Link:
    return Link(id=run.id, guid=run.guid, root_id=run.root_id, root_guid=run.root_guid)


logging.getLogger("etlmanage").addFilter(log_filter)
