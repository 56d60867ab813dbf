"""The OpenLineage listener: one run event for each start and end of an instance."""

from __future__ import annotations

import os
from typing import Any

import attr
from openlineage.client import event_v2 as ol
from openlineage.client.facet_v2 import (
    RunFacet,
    error_message_run,
    input_statistics_input_dataset,
    job_type_job,
    output_statistics_output_dataset,
    parent_run,
)
from sqlalchemy import Connection

from etlmanage.ledger import ids, jobs
from etlmanage.ledger.events import Event, EventKind
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, run_ledger
from etlmanage.ledger.schema import views
from etlmanage.model.records import InstanceRecord, InstanceStatus, JobRecord
from etlmanage.monitor import reports
from etlmanage.monitor.lineage import datasets as lineage_datasets
from etlmanage.monitor.lineage.sender import of_this_process

PRODUCER = "urn:etlmanage"
CONFIG = "openlineage.yml"

# Given to each object: the client's `set_producer` would also rename others in this process.
_MINE: dict[str, Any] = {"producer": PRODUCER}
_TYPES = {
    InstanceStatus.RUNNING: ol.RunState.START,
    InstanceStatus.SUCCEEDED: ol.RunState.COMPLETE,
    InstanceStatus.FAILED: ol.RunState.FAIL,
    InstanceStatus.DEAD: ol.RunState.FAIL,
    InstanceStatus.STOPPED: ol.RunState.ABORT,
    InstanceStatus.ROLLED_BACK: ol.RunState.ABORT,
}


@attr.define(kw_only=True)
class InstanceFacet(RunFacet):
    """What the standard facets have no place for."""

    instanceId: int
    status: str
    externalId: str | None
    params: dict[str, Any]
    counts: dict[str, int]


def on_event(event: Event) -> None:
    if event.kind not in (EventKind.RUN_STARTED, EventKind.RUN_ENDED) or not event.instance_id:
        return
    ledger = Ledger(event.control)
    if (run := ledger.read(instances.get, event.instance_id)) is None:  # purged meanwhile
        return
    sender = of_this_process()
    if event.kind is EventKind.RUN_STARTED:
        sender.begin(run.root_guid)
        if os.path.isfile(CONFIG) and not os.environ.get("OPENLINEAGE_CONFIG"):
            # The script, or a process that it starts, may change the working directory.
            os.environ["OPENLINEAGE_CONFIG"] = os.path.abspath(CONFIG)
    sender.send(ledger.read(_run_event, run, event))
    # Workers of pools and schedulers may exit without running exit handlers, so the last run of
    # a tree to end in this process waits.
    here = list(run_ledger.live.values())
    is_inner = any(one.id == run.parent_id and one.link.root_guid == run.root_guid for one in here)
    if event.kind is EventKind.RUN_ENDED and run.guid in run_ledger.live and not is_inner:
        sender.finish(run.root_guid, is_root=run.parent_id is None)


def _run_event(connection: Connection, run: InstanceRecord, event: Event) -> ol.RunEvent:
    job, status = jobs.get(connection, run.job_id), InstanceStatus(event.status)
    is_start = status is InstanceStatus.RUNNING
    counts = {} if is_start else {**instances.counters(connection, run.id), **run.counts}
    facets: dict[str, RunFacet] = {
        "etlmanage_instance": InstanceFacet(
            instanceId=run.id,
            status=event.status,
            externalId=run.external_id,
            params=run.params,
            counts=counts,
            **_MINE,
        )
    }
    if parent := _parent(connection, run):
        facets["parent"] = parent
    if not is_start and status is not InstanceStatus.SUCCEEDED:
        [row] = reports.by_ids(connection, views.instances, [run.id])
        facets["errorMessage"] = error_message_run.ErrorMessageRunFacet(
            event.message or event.status, "PYTHON", row["traceback"] or None, **_MINE
        )
    kind = job_type_job.JobTypeJobFacet(
        "BATCH", "ETLMANAGE", "STEP" if job.owner_id else "JOB", **_MINE
    )
    # A job's counts include its steps', so with datasets on both each row would count twice.
    datasets = {} if job.owner_id else _datasets(connection, job, run)
    return ol.RunEvent(
        eventType=_TYPES[status],
        # Not `ended_at`: an ending that corrects a death must come after it.
        eventTime=(run.started_at if is_start else ids.clock(connection)).isoformat(),
        run=ol.Run(run.guid, facets),
        job=ol.Job(*_name(job), {"jobType": kind}),
        **datasets,
        **_MINE,
    )


def _name(job: JobRecord) -> tuple[str, str]:
    return os.environ.get("OPENLINEAGE_NAMESPACE") or "default", job.label


def _parent(connection: Connection, run: InstanceRecord) -> RunFacet | None:
    if not (parent := run.parent_id and instances.get(connection, run.parent_id)):
        return None
    root = instances.get(connection, run.root_id) or parent
    return parent_run.ParentRunFacet(
        parent_run.Run(parent.guid),
        parent_run.Job(*_name(jobs.get(connection, parent.job_id))),
        parent_run.Root(
            parent_run.RootRun(root.guid),
            parent_run.RootJob(*_name(jobs.get(connection, root.job_id))),
        ),
        **_MINE,
    )


def _datasets(connection: Connection, job: JobRecord, run: InstanceRecord) -> dict[str, Any]:
    inputs = [ol.InputDataset(*one) for one in lineage_datasets.inputs(connection, job, run.id)]
    outputs = [ol.OutputDataset(*one) for one in lineage_datasets.outputs(job)]
    # A count is the run's, so it is a dataset's only where there is no other. A script that counts
    # nothing may still have moved rows.
    if len(inputs) == 1 and run.count_input > 0:
        read = input_statistics_input_dataset.InputStatisticsInputDatasetFacet
        inputs[0].inputFacets = {"inputStatistics": read(rowCount=run.count_input, **_MINE)}
    if len(outputs) == 1 and run.count_output > 0:
        written = output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet
        outputs[0].outputFacets = {"outputStatistics": written(rowCount=run.count_output, **_MINE)}
    return {"inputs": inputs, "outputs": outputs}
