"""Which instance the caller is inside: by nesting, or through the environment of a subprocess."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from etlmanage.db import Database, Fault, Role, open_database
from etlmanage.errors import DatabaseError
from etlmanage.ledger import events, jobs
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, resume, run_ledger
from etlmanage.ledger.runs.log_tail import Tail
from etlmanage.ledger.schema import revisions
from etlmanage.model.records import InstanceRecord, InstanceStatus
from etlmanage.runtime.exits import skip_behind
from etlmanage.runtime.process import logs, signals
from etlmanage.runtime.run import Run, RunPhase
from etlmanage.secrets.masking import mask, names_secret
from etlmanage.system import process

PARENT = "ETLMANAGE_PARENT"
PARENT_URL = "ETLMANAGE_PARENT_URL"
PARENT_ATOMIC = "ETLMANAGE_PARENT_ATOMIC"
_NAMES = (PARENT, PARENT_URL, PARENT_ATOMIC)

current: ContextVar[Run | None] = events.current_run

_exported: list[Run] = []
"""The main thread's open instances. Under asyncio they need not nest."""
_inherited: dict[str, str | None] = {}
"""The variables as they were before the first of those."""
_withheld: WeakValueDictionary[str, Database] = WeakValueDictionary()
"""By their URL without its password, for a forked child: it has this memory anyway."""


def enter(run: Run) -> None:
    current.set(run)
    logs.listen(_tails)
    if signals.on_main_thread():  # the environment belongs to all threads
        if not _exported:
            _inherited.update({name: os.environ.get(name) for name in _NAMES})
        _exported.append(run)
        _export()


def leave(run: Run, error: BaseException | None, **how: Any) -> None:
    """End the run, as `Run.end` does."""
    if run.pid != os.getpid():  # a forked child is leaving its parent's block
        return
    try:
        if error is None or skip_behind(error) is None:
            run.end(error, **how)
        else:
            _end_skipped(run, error)
    finally:
        current.set(run.outer)
        if run in _exported:
            _exported.remove(run)
            _export()


def _end_skipped(run: Run, error: BaseException) -> None:
    """A skip rolls back what is open, as any exception does, but leaves nothing to resume."""
    if any(skip_behind(one) is None for one in run.failures.values()):
        run.end(None)  # raises WorkFailed: a skip must not hide a failure that the script caught
        return
    me = run.ledger

    def close_skipped(connection: Connection) -> None:
        jobs.find(connection, me.job.name, me.job.work_item, lock=True)  # as a resuming run does
        found = instances.get(connection, me.id)
        if found and found.open_since and found.status is InstanceStatus.SUCCEEDED:
            resume.abandon(connection, found, process.actor(), found.message)

    run.end(error)
    if me.job.owner_id is None:
        with suppress(DatabaseError):  # then the next run with these params resumes it
            me.write(close_skipped)
    if (skip := skip_behind(error)) is not None and skip is not error:
        raise skip from None


def enclosing(pid: int | None = None) -> Run | None:
    """Not one that a fork inherited, or that a task outlived."""
    run = current.get()
    is_here = run and run.pid == (pid or os.getpid()) and run.phase is not RunPhase.ENDED
    return run if is_here else None


def _tails() -> list[Tail]:
    """A helper thread is in no run, and logs for those of the main thread."""
    run, found = enclosing() or next(reversed(_exported), None), []
    while run:
        found.append(run.ledger.log)
        run = run.outer
    return found


def log_filter(record: logging.LogRecord) -> bool:
    """A filter for a logging handler: gives records `job_id` and `job_name`, or None for each."""
    run = enclosing()
    vars(record).setdefault("job_id", run and run.ledger.id)
    vars(record).setdefault("job_name", run and run.ledger.job.name)
    return True


def environ(run: Run, *, with_password: bool = False) -> dict[str, str]:
    """Any program can read these, so by default they reveal no password."""
    me, control, url = run.ledger, run.spec.control, run.spec.control.full_url
    if not with_password and not all(map(_is_in_environment, control.secrets)):
        url = control.url_without_secrets
        _withheld[url] = control
    atomic = {PARENT_ATOMIC: str(run.unit.target.name)} if run.unit.target else {}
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
    if here := run_ledger.live.get(_variable(PARENT).partition(":")[2]):
        return here.database  # it may be an engine that its URL alone would not rebuild
    if not (url := _variable(PARENT_URL)):
        return None
    control = _withheld.get(url) or open_database(url, Role.CONTROL)
    try:
        return revisions.ready(control)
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
    found = Ledger(revisions.ready(control)).read(instances.get, int(id))
    return found if found and found.guid == guid else None


def _variable(name: str) -> str:
    """Other threads are inside the main thread's instance. Other tasks on that thread are not."""
    beside = _exported and signals.on_main_thread()
    return (_inherited if beside else os.environ).get(name) or ""


def _export() -> None:
    variables = dict(_inherited)
    for run in _exported:
        variables.update(environ(run))
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _mask_record(record: logging.LogRecord) -> bool:
    if (masked := mask(text := record.getMessage())) != text:
        record.msg, record.args = masked, ()
    return True


def hand_down() -> None:
    """In a forked child. Only the thread that forked is left, so its run is the parent here."""
    _exported.clear()
    if run := enclosing(os.getppid()):
        os.environ.update(environ(run))


logging.getLogger("etlmanage").addFilter(log_filter)
logging.getLogger("etlmanage").addFilter(_mask_record)
