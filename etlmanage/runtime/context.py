"""Which instance the caller is inside: by nesting, or through the environment of a subprocess."""

from __future__ import annotations

import logging
import os
import re
from contextvars import ContextVar
from urllib.parse import unquote
from weakref import WeakValueDictionary

from etlmanage.db import Database, Fault, Role, open_database
from etlmanage.errors import DatabaseError
from etlmanage.ledger import events
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, run_ledger
from etlmanage.ledger.runs.log_tail import Tail
from etlmanage.ledger.schema import revisions
from etlmanage.model.records import InstanceRecord
from etlmanage.runtime.ending import end_run, end_skipped_run
from etlmanage.runtime.exits import skip_behind
from etlmanage.runtime.process import kept_log, signals
from etlmanage.runtime.run import Run, RunPhase
from etlmanage.secrets.masking import mask, names_secret

PARENT = "ETLMANAGE_PARENT"
PARENT_URL = "ETLMANAGE_PARENT_URL"
PARENT_ATOMIC = "ETLMANAGE_PARENT_ATOMIC"
_VARIABLES = (PARENT, PARENT_URL, PARENT_ATOMIC)

current: ContextVar[Run | None] = events.current_run

_main_thread_runs: list[Run] = []
"""The main thread's open runs, which the environment names. Under asyncio they need not nest."""
_inherited_variables: dict[str, str | None] = {}
"""The variables as they were before the first of those runs."""
_controls_with_password: WeakValueDictionary[str, Database] = WeakValueDictionary()
"""Control databases by their URL without its password. A forked child has this memory anyway."""


# Nesting.


def enter(run: Run) -> None:
    """Make this the run that the caller, and the subprocesses that it starts, are inside."""
    current.set(run)
    kept_log.collect_into(_enclosing_tails)
    if signals.on_main_thread():  # the environment belongs to all threads
        if not _main_thread_runs:
            _inherited_variables.update({name: os.environ.get(name) for name in _VARIABLES})
        _main_thread_runs.append(run)
        _update_environment()


def leave(
    run: Run, error: BaseException | None, *, result: str | None = None, is_increment: bool = True
) -> None:
    """End the run, and go back to the one around it. The arguments are those of `end_run`."""
    if run.pid != os.getpid():  # a forked child is leaving its parent's block
        return
    try:
        if error is None or skip_behind(error) is None:
            end_run(run, error, result=result, is_increment=is_increment)
        else:
            end_skipped_run(run, error)
    finally:
        current.set(run.outer)
        if run in _main_thread_runs:
            _main_thread_runs.remove(run)
            _update_environment()


def enclosing(pid: int | None = None) -> Run | None:
    """The run that the caller is inside: not one that a fork inherited, or that a task outlived."""
    run = current.get()
    if run and run.pid == (pid or os.getpid()) and run.phase is not RunPhase.ENDED:
        return run
    return None


# The environment.


def environ(run: Run, *, with_password: bool = False) -> dict[str, str]:
    """The variables that make a subprocess's run a child of this one.

    Any program can read them, so by default they reveal no password.
    """
    control = run.spec.control
    url = control.full_url
    if not with_password and not all(map(_is_in_environment, control.secrets)):
        url = control.url_without_secrets
        _controls_with_password[url] = control
    variables = {PARENT: f"{run.ledger.id}:{run.ledger.guid}", PARENT_URL: url}
    if run.unit.target:
        variables[PARENT_ATOMIC] = str(run.unit.target.name)
    return variables


def inherited_control() -> Database | None:
    """The control database of the run that the environment names."""
    parent_guid = _inherited_variable(PARENT).partition(":")[2]
    if parent_in_this_process := run_ledger.live.get(parent_guid):
        # It may be an engine that its URL alone would not rebuild.
        return parent_in_this_process.database
    url = _inherited_variable(PARENT_URL)
    if not url:
        return None
    control = _controls_with_password.get(url) or open_database(url, Role.CONTROL)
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
    id, _, guid = _inherited_variable(PARENT).partition(":")
    if not re.fullmatch(r"[0-9]{1,18}", id):
        return None
    parent = Ledger(revisions.ready(control)).read(instances.get, int(id))
    return parent if parent and parent.guid == guid else None


def after_fork_in_child() -> None:
    """Name the forking thread's run as the parent, since only that thread is left."""
    _main_thread_runs.clear()
    if run := enclosing(os.getppid()):
        os.environ.update(environ(run))


def _is_in_environment(secret: str) -> bool:
    """Whether the environment has the secret already: in a variable named for it, or in a URL."""

    def holds_secret(name: str) -> bool:
        value = os.environ.get(name) or ""
        if value == secret:
            return names_secret(name)
        if "://" not in value:
            return False
        url = unquote(value)
        return f":{secret}@" in url or f"={secret}" in url

    return any(map(holds_secret, ["ETLMANAGE_URL", *os.environ]))


def _inherited_variable(name: str) -> str:
    """Read a variable as it applies to the caller.

    Other threads are inside the main thread's run. Other tasks on the main thread are not.
    """
    if _main_thread_runs and signals.on_main_thread():
        return _inherited_variables.get(name) or ""
    return os.environ.get(name) or ""


def _update_environment() -> None:
    variables = dict(_inherited_variables)
    for run in _main_thread_runs:
        variables.update(environ(run))
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


# Logging.


def log_filter(record: logging.LogRecord) -> bool:
    """A filter for a logging handler: gives records `job_id` and `job_name`, or None for each."""
    run = enclosing()
    vars(record).setdefault("job_id", run.ledger.id if run else None)
    vars(record).setdefault("job_name", run.ledger.job.shown if run else None)
    return True


def _mask_record(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    masked = mask(text)
    if masked != text:
        record.msg = masked
        record.args = ()
    return True


def _enclosing_tails() -> list[Tail]:
    """The kept logs of all runs around the caller."""
    # A helper thread is in no run, and logs for those of the main thread.
    run = enclosing() or next(reversed(_main_thread_runs), None)
    tails = []
    while run:
        tails.append(run.ledger.log)
        run = run.within or run.outer  # a step on another thread has no run around it there
    return tails


logging.getLogger("etlmanage").addFilter(log_filter)
logging.getLogger("etlmanage").addFilter(_mask_record)
