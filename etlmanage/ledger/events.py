"""The events that listeners are called with once a change of status is committed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from etlmanage.db import Database
from etlmanage.ledger import jobs
from etlmanage.model.callbacks import require_plain
from etlmanage.model.records import Word
from etlmanage.secrets.error_text import safe_text

OUTBOX = "etlmanage.events"
"""In a connection's `info`, the key of the events that wait for its commit."""

log = logging.getLogger("etlmanage")


class EventKind(Word):
    # In the order in which the events of one commit are published.
    INCREMENT_STARTED = "increment_started"
    INCREMENT_ENDED = "increment_ended"
    FINDING = "finding"
    RUN_ENDED = "run_ended"
    RUN_STARTED = "run_started"


_KINDS_IN_ORDER = list(EventKind)


class _Published:
    control: Database
    """Where a listener can read more. Not a field, so that an event stays plain data."""

    def __getstate__(self) -> dict[str, Any]:
        # A pickled database holds its password.
        return {name: value for name, value in vars(self).items() if name != "control"}


@dataclass(frozen=True)  # not keyword-only, since users may build one by position
class Event(_Published):
    """A run or an increment has started or ended, or a finding was stored. Frozen.

    It has `kind` (`run_started`, `run_ended`, `increment_started`, `increment_ended` or `finding`),
    `job`, `work_item`, `instance_id`, `increment_id`, `status` and `message`.
    """

    kind: EventKind
    job: str
    work_item: str | None
    instance_id: int | None
    increment_id: int | None
    status: str
    message: str | None


_listeners: dict[object, Callable[[Event], object]] = {}
_active_listeners: ContextVar[tuple[object, ...]] = ContextVar("etlmanage_listeners", default=())
"""The keys of the listeners that the current call is inside of."""

current_run: ContextVar[Any] = ContextVar("etlmanage_job", default=None)
"""The run that the calling code is in.

In a listener it is None, or a job started there would share that run's transaction and its stop.
"""


def subscribe(listener: Callable[[Event], object]) -> Callable[[], None]:
    """Call `listener(event)` after each commit of this process that starts or ends something.

    It is called in the thread that committed. Its error is logged, and never fails the run.
    Returns a function that unsubscribes.
    """
    require_plain(listener, "A listener")
    key = object()
    _listeners[key] = listener

    def unsubscribe() -> None:
        _listeners.pop(key, None)

    return unsubscribe


def set_listening(listener: Callable[[Event], object], is_on: bool) -> None:
    """Switch a listener of etlmanage's own on or off. Switched on twice, it is called once."""
    if is_on:
        _listeners[listener] = listener
    else:
        _listeners.pop(listener, None)


def note_run_ended(
    connection: Connection, job_id: int, instance_id: int, status: str, message: str | None
) -> None:
    _keep_until_commit(
        connection,
        EventKind.RUN_ENDED,
        job_id=job_id,
        instance_id=instance_id,
        increment_id=None,
        status=status,
        message=message,
    )


def note_increment(
    connection: Connection,
    job_id: int,
    increment_id: int,
    *,
    status: str,
    instance_id: int | None,
    message: str | None = None,
) -> None:
    """Note that an increment has started or ended, whichever its new `status` means."""
    _keep_until_commit(
        connection,
        EventKind.INCREMENT_STARTED if status == "running" else EventKind.INCREMENT_ENDED,
        job_id=job_id,
        instance_id=instance_id,
        increment_id=increment_id,
        status=status,
        message=message,
    )


def note_finding(
    connection: Connection,
    job_id: int,
    kind: str,
    text: str,
    instance_id: int | None = None,
    increment_id: int | None = None,
) -> None:
    """Note a new finding. The event's `status` is its kind, and its `message` the text."""
    _keep_until_commit(
        connection,
        EventKind.FINDING,
        job_id=job_id,
        instance_id=instance_id,
        increment_id=increment_id,
        status=kind,
        message=safe_text(text),
    )


def _keep_until_commit(
    connection: Connection,
    kind: EventKind,
    *,
    job_id: int,
    instance_id: int | None,
    increment_id: int | None,
    status: str,
    message: str | None,
) -> None:
    """Put an event into the transaction's outbox. If that is rolled back, none is published."""
    if not _listeners:
        return
    job = jobs.get(connection, job_id)  # a name alone may not show which part is a secret
    event = Event(
        kind=kind,
        job=job.shown,
        work_item=job.work_item,
        instance_id=instance_id,
        increment_id=increment_id,
        status=str(status),
        message=message,
    )
    if OUTBOX in connection.info:
        connection.info[OUTBOX].append(event)


def publish(events: Iterable[Event], control: Database) -> None:
    """Call every listener with each of the events of one commit."""
    for event in sorted(events, key=lambda event: _KINDS_IN_ORDER.index(event.kind)):
        vars(event)["control"] = control  # the event is frozen
        for key, listener in list(_listeners.items()):
            _call(key, listener, event)


def _call(key: object, listener: Callable[[Event], object], event: Event) -> None:
    active = _active_listeners.get()
    if key in active:  # it has caused this event, and would call itself without end
        return
    active_token = _active_listeners.set((*active, key))
    run_token = current_run.set(None)
    try:
        listener(event)
    except Exception:
        log.exception("A listener failed on %s of %s.", event.kind, event.job)
    finally:
        _active_listeners.reset(active_token)
        current_run.reset(run_token)
