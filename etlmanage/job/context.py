"""Which instance the caller is inside: by nesting, or through the environment of a subprocess."""

from __future__ import annotations

import logging
import os
import re
from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import unquote
from weakref import WeakValueDictionary

from etlmanage.db import Database, Fault, Role, open_database
from etlmanage.errors import DatabaseError, UsageError
from etlmanage.increment.run import Run
from etlmanage.instance import heartbeat, signals
from etlmanage.instance.live import Link
from etlmanage.masking import mask, names_secret
from etlmanage.records import InstanceRecord
from etlmanage.store import instances, schema

if TYPE_CHECKING:
    from etlmanage.job.job import Job

PARENT = "ETLMANAGE_PARENT"
PARENT_URL = "ETLMANAGE_PARENT_URL"
PARENT_ATOMIC = "ETLMANAGE_PARENT_ATOMIC"
_NAMES = (PARENT, PARENT_URL, PARENT_ATOMIC)

current: ContextVar[Job | None] = ContextVar("etlmanage_job", default=None)

_exported: list[Job] = []
"""The main thread's open instances. Under asyncio they need not nest."""
_inherited: dict[str, str | None] = {}
"""The variables as they were before the first of those."""
_withheld: WeakValueDictionary[str, Database] = WeakValueDictionary()
"""By their URL without its password, for a forked child: it has this memory anyway."""


def enter(job: Job) -> None:
    job._outer = current.get()
    current.set(job)
    if signals.on_main_thread():  # the environment belongs to all threads
        if not _exported:
            _inherited.update({name: os.environ.get(name) for name in _NAMES})
        _exported.append(job)
        _export()


def leave(job: Job) -> None:
    current.set(job._outer)
    if job in _exported:
        _exported.remove(job)
        _export()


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


def environ(run: Run, *, with_password: bool = False) -> dict[str, str]:
    """Any program can read these, so by default they reveal no password."""
    me, url = run.instance, run.instance.control.full_url
    if not with_password and not all(map(_is_in_environment, me.control.secrets)):
        url = me.control.url_without_secrets
        _withheld[url] = me.control
    atomic = {PARENT_ATOMIC: run.atomic.target.name} if run.atomic else {}
    return {PARENT: f"{me.id}:{me.guid}", PARENT_URL: url, **atomic}


def _is_in_environment(secret: str) -> bool:
    """As a variable that is named for it, or in a URL."""

    def holds_it(name: str) -> bool:
        value = os.environ.get(name) or ""
        if value == secret:
            return names_secret(name)
        return "://" in value and any(
            one in unquote(value) for one in (f":{secret}@", f"={secret}")
        )

    return any(map(holds_it, ["ETLMANAGE_URL", *os.environ]))


def inherited_control() -> Database | None:
    if here := heartbeat.find(_variable(PARENT).partition(":")[2]):
        return here.control  # it may be an engine that its URL alone would not rebuild
    if not (url := _variable(PARENT_URL)):
        return None
    control = _withheld.get(url) or open_database(url, Role.CONTROL)
    try:
        return schema.ready(control)
    except DatabaseError as error:
        if control.secrets or control.path or control.fault(error) is not Fault.NO_LOGIN:
            raise
        raise DatabaseError(
            f"{error} The parent job does not hand its password to every subprocess: start this "
            "one with env=os.environ | job.environ, pass url=, or give the parent ETLMANAGE_URL."
        ) from None


def inherited_parent(control: Database) -> InstanceRecord | None:
    """The instance that the environment names, if it is one of this control database's."""
    id, _, guid = _variable(PARENT).partition(":")
    if not re.fullmatch(r"[0-9]{1,18}", id):
        return None
    found = schema.ready(control).transact(lambda db: instances.get(db, int(id)), write=False)
    return found if found and found.guid == guid else None


def link_to(run: InstanceRecord) -> Link:
    return Link(id=run.id, guid=run.guid, root_id=run.root_id, root_guid=run.root_guid)


def _variable(name: str) -> str:
    """Other threads are inside the main thread's instance. Other tasks on that thread are not."""
    beside = _exported and signals.on_main_thread()
    return (_inherited if beside else os.environ).get(name) or ""


def _export() -> None:
    variables = dict(_inherited)
    for job in _exported:
        variables.update(environ(job._run))
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _mask_record(record: logging.LogRecord) -> bool:
    if (masked := mask(text := record.getMessage())) != text:
        record.msg, record.args = masked, ()
    return True


def _in_child() -> None:
    """The thread that forked is all that is left, so its instance is the parent here."""
    _exported.clear()
    if (job := current.get()) and job._run.pid == os.getppid() and not job._has_ended:
        os.environ.update(environ(job._run))


logging.getLogger("etlmanage").addFilter(log_filter)
logging.getLogger("etlmanage").addFilter(_mask_record)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
