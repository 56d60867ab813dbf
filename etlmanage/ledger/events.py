"""What listeners hear once a change of status is committed."""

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

log = logging.getLogger("etlmanage")


class EventKind(Word):
    # In the order in which the events of one commit are heard.
    INCREMENT_STARTED = "increment_started"
    INCREMENT_ENDED = "increment_ended"
    FINDING = "finding"
    RUN_ENDED = "run_ended"
    RUN_STARTED = "run_started"


class _Published:
    control: Database
    """Where a listener can read more. Not a field, so that an event stays plain data."""

    def __getstate__(self) -> dict[str, Any]:
        # A pickled database holds its password.
        return {name: value for name, value in vars(self).items() if name != "control"}


@dataclass(frozen=True)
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
_at_work: ContextVar[tuple[object, ...]] = ContextVar("etlmanage_listeners", default=())

current_run: ContextVar[Any] = ContextVar("etlmanage_job", default=None)
"""A listener is in none, or a job of its own would share the transaction and the stop of that."""


def subscribe(listener: Callable[[Event], object]) -> Callable[[], None]:
    """Call `listener(event)` after each commit of this process that starts or ends something.

    It is called in the thread that committed. Its error is logged, and never fails the run.
    Returns a function that unsubscribes.
    """
    require_plain(listener, "A listener")
    _listeners[key := object()] = listener

    def unsubscribe() -> None:
        _listeners.pop(key, None)

    return unsubscribe


def set_listening(listener: Callable[[Event], object], is_on: bool) -> None:
    """For etlmanage's own listeners. However often one is switched on, it hears an event once."""
    if is_on:
        _listeners[listener] = listener
    else:
        _listeners.pop(listener, None)


def note(
    connection: Connection,
    job_id: int,
    status: str,
    message: str | None,
    instance_id: int | None,
    increment_id: int | None = None,
) -> None:
    """Keep an event until the transaction has committed. One that is rolled back has none."""
    if _listeners:
        kind = "increment" if increment_id else "run"
        kind += "_started" if status == "running" else "_ended"
        _keep(connection, EventKind(kind), job_id, instance_id, increment_id, str(status), message)


def note_finding(
    connection: Connection,
    job_id: int,
    kind: str,
    text: str,
    instance_id: int | None = None,
    increment_id: int | None = None,
) -> None:
    """As `note`. The event's `status` is the finding's kind, and its `message` the text."""
    if _listeners:
        facts = (instance_id, increment_id, str(kind), safe_text(text))
        _keep(connection, EventKind.FINDING, job_id, *facts)


def _keep(connection: Connection, kind: EventKind, job_id: int, *facts: Any) -> None:
    job = jobs.get(connection, job_id)  # a name alone may not show which part is a secret
    connection.info.get(OUTBOX, []).append(Event(kind, job.shown, job.work_item, *facts))


def publish(events: Iterable[Event], control: Database) -> None:
    for event in sorted(events, key=lambda one: list(EventKind).index(one.kind)):
        vars(event)["control"] = control
        for key, listener in list(_listeners.items()):
            if key in (callers := _at_work.get()):  # it would call itself without end
                continue
            at_work, run = _at_work.set((*callers, key)), current_run.set(None)
            try:
                listener(event)
            except Exception:
                log.exception("A listener failed on %s of %s.", event.kind, event.job)
            finally:
                _at_work.reset(at_work)
                current_run.reset(run)
