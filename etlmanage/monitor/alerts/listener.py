"""When alerts are stored and sent: at the end of a run, and by `etlmanage check`."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Collection
from importlib.util import find_spec

from etlmanage.errors import DatabaseError
from etlmanage.ledger.events import Event, EventKind
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances
from etlmanage.model.records import InstanceStatus
from etlmanage.monitor.alerts import changes, outbox
from etlmanage.monitor.problems import CheckResult

if find_spec("apprise") is None:  # it is slow to import, so only a message does that
    raise ImportError("No module named 'apprise'")

# After so long, a run or `etlmanage check` begins no further message.
RUN_SECONDS = 2.0
CHECK_SECONDS = 60.0

log = logging.getLogger("etlmanage")

_unsent: dict[str, set[int]] = {}
"""By control database, the jobs for which this process has stored a message and not yet sent it."""


def on_event(event: Event) -> None:
    """Store a message when a job's run ends, and send what this process has stored."""
    if event.kind not in (EventKind.RUN_STARTED, EventKind.RUN_ENDED) or not event.instance_id:
        return
    ledger = Ledger(event.control)
    unsent = _unsent.setdefault(event.control.name, set())
    if event.kind is EventKind.RUN_ENDED:
        run = ledger.read(instances.get, event.instance_id)
        if run is None or run.scope_id is not None:  # a step's end shows in that of its job
            return
        checked = ledger.read(changes.check_jobs, [run.job_id])
        unsent.update(_store_messages(ledger, checked))
        # A death is found by a start that has no heartbeat yet, or by a command. So its message
        # waits for the next event, or for `etlmanage check`.
        if event.status == InstanceStatus.DEAD:
            return
    job_ids = set(unsent)
    if job_ids:
        unsent -= job_ids
        _send_messages(ledger, job_ids, RUN_SECONDS, is_run=True)


def send_alerts(ledger: Ledger, checked: CheckResult) -> None:
    """Store and send the alerts of the checked jobs, also those that others could not send."""
    job_ids = {row["job_id"] for row in checked.statuses}
    try:
        job_ids |= _store_messages(ledger, checked)
        _send_messages(ledger, job_ids, CHECK_SECONDS, is_run=False)
    except DatabaseError as error:
        log.warning("No alert was sent, since it could not be put on record. %s", error)


def _store_messages(ledger: Ledger, checked: CheckResult) -> set[int]:
    """Store the messages for what has changed, and return the ids of the jobs that they are of."""
    changed_by_name = defaultdict(list)
    for change in ledger.read(changes.find, checked):
        changed_by_name[change.status["job"]].append(change.job_id)
    job_ids: set[int] = set()
    for changed_ids in changed_by_name.values():
        job_ids |= ledger.write(outbox.add_messages, changed_ids)
    return job_ids


def _send_messages(
    ledger: Ledger, job_ids: Collection[int], seconds: float, *, is_run: bool
) -> None:
    from etlmanage.monitor.alerts.receivers import Receivers

    receivers = Receivers(is_run=is_run)
    began = time.monotonic()
    for id in ledger.read(outbox.waiting, job_ids):
        if time.monotonic() - began > seconds or not receivers.any_usable:
            return
        if message := ledger.write(outbox.claim, id):
            sent_to = receivers.send(message)
            is_complete = receivers.are_all_among(sent_to)
            ledger.write(outbox.record_delivery, id, sent_to, is_complete=is_complete)
