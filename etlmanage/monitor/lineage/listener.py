"""When lineage events are sent, and when a run waits for their delivery."""

from __future__ import annotations

import os

from etlmanage.ledger.events import Event, EventKind
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, run_ledger
from etlmanage.model.records import InstanceRecord
from etlmanage.monitor.lineage.run_events import run_event
from etlmanage.monitor.lineage.sender import of_this_process

_CONFIG_FILE = "openlineage.yml"


def on_event(event: Event) -> None:
    """Send an OpenLineage event for the start or end of a run."""
    if event.kind not in (EventKind.RUN_STARTED, EventKind.RUN_ENDED) or not event.instance_id:
        return
    ledger = Ledger(event.control)
    run = ledger.read(instances.get, event.instance_id)
    if run is None:  # purged meanwhile
        return
    sender = of_this_process()
    if event.kind is EventKind.RUN_STARTED:
        sender.begin(run.root_guid)
        _pin_config_file()
    sender.send(ledger.read(run_event, run, event))
    # Workers of pools and schedulers may exit without running exit handlers, so the last run of
    # a tree to end in this process waits.
    if event.kind is EventKind.RUN_ENDED and _is_outermost_in_process(run):
        sender.finish(run.root_guid, is_root=run.parent_id is None)


def _pin_config_file() -> None:
    """Name the file by its full path: the script, or a process of it, may change directory."""
    if os.path.isfile(_CONFIG_FILE) and not os.environ.get("OPENLINEAGE_CONFIG"):
        os.environ["OPENLINEAGE_CONFIG"] = os.path.abspath(_CONFIG_FILE)


def _is_outermost_in_process(run: InstanceRecord) -> bool:
    """Whether it runs in this process, and its parent does not."""
    has_parent_here = any(
        other.id == run.parent_id and other.link.root_guid == run.root_guid
        for other in list(run_ledger.live.values())
    )
    return run.guid in run_ledger.live and not has_parent_here
