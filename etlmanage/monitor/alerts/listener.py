"""The alerts' listener: it tells people of a job's problems, and of their end."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from importlib.util import find_spec

from etlmanage.errors import DatabaseError
from etlmanage.ledger.events import Event, EventKind
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances
from etlmanage.model.records import InstanceStatus
from etlmanage.monitor.alerts import outbox
from etlmanage.monitor.problems import Checked

if find_spec("apprise") is None:  # it is slow to import, so only a message does that
    raise ImportError("No module named 'apprise'")

RUN_SECONDS, CHECK_SECONDS = 2.0, 60.0
"""After so long, no further message is begun."""

log = logging.getLogger("etlmanage")

_due: dict[str, set[int]] = {}
"""By control database, the jobs for which this process has stored a message."""


def on_event(event: Event) -> None:
    if event.kind not in (EventKind.RUN_STARTED, EventKind.RUN_ENDED) or not event.instance_id:
        return
    ledger, due = Ledger(event.control), _due.setdefault(event.control.name, set())
    if event.kind is EventKind.RUN_ENDED:
        run = ledger.read(instances.get, event.instance_id)
        if run is None or run.scope_id is not None:  # a step's end shows in that of its job
            return
        due.update(_note(ledger, ledger.read(outbox.look, run.job_id)))
        # A death is found by a start that no heartbeat tends yet, or by a command.
        if event.status == InstanceStatus.DEAD:
            return
    if job_ids := set(due):
        due -= job_ids
        _deliver(ledger, job_ids, RUN_SECONDS, is_run=True)


def tell_all(ledger: Ledger, checked: Checked) -> None:
    """For `etlmanage check`, which also sends what others could not."""
    try:
        _note(ledger, checked)
        _deliver(ledger, [row["job_id"] for row in checked.statuses], CHECK_SECONDS, is_run=False)
    except DatabaseError as error:
        log.warning("No alert was sent, since it could not be put on record. %s", error)


def _note(ledger: Ledger, checked: Checked) -> list[int]:
    for id in (found := ledger.read(outbox.with_news, checked)):
        ledger.write(outbox.note, id)
    return found


def _deliver(ledger: Ledger, job_ids: Collection[int], seconds: float, *, is_run: bool) -> None:
    from etlmanage.monitor.alerts.receivers import Receivers

    receivers, began = Receivers(is_run=is_run), time.monotonic()
    for id in ledger.read(outbox.waiting, job_ids):
        if time.monotonic() - began > seconds or not receivers.any_left:
            return
        if message := ledger.write(outbox.claim, id):
            sent_to, is_done = receivers.send(message)
            ledger.write(outbox.note_sent, id, sent_to, is_done=is_done)
