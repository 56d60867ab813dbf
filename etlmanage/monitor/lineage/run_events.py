"""Building the OpenLineage event for the start or end of a run."""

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
from etlmanage.ledger.events import Event
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import views
from etlmanage.model.records import InstanceRecord, InstanceStatus, JobRecord
from etlmanage.monitor import reports
from etlmanage.monitor.lineage import datasets

PRODUCER = "urn:etlmanage"
"""Given to each object: the client's `set_producer` would also rename others in this process."""

_EVENT_TYPES = {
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


def run_event(connection: Connection, run: InstanceRecord, event: Event) -> ol.RunEvent:
    job = jobs.get(connection, run.job_id)
    status = InstanceStatus(event.status)
    run_facets = _run_facets(connection, run, event)
    job_type = job_type_job.JobTypeJobFacet(
        processingType="BATCH",
        integration="ETLMANAGE",
        jobType="STEP" if job.owner_id else "JOB",
        producer=PRODUCER,
    )
    # A job's counts include its steps', so with datasets on both each row would count twice.
    inputs = [] if job.owner_id else _inputs(connection, job, run)
    outputs = [] if job.owner_id else _outputs(connection, job, run)
    # Not `ended_at`: an ending that corrects a death must come after it.
    time = run.started_at if status is InstanceStatus.RUNNING else ids.clock(connection)
    return ol.RunEvent(
        eventType=_EVENT_TYPES[status],
        eventTime=time.isoformat(),
        run=ol.Run(run.guid, run_facets),
        job=ol.Job(_namespace(), job.label, {"jobType": job_type}),
        inputs=inputs,
        outputs=outputs,
        producer=PRODUCER,
    )


def _namespace() -> str:
    return os.environ.get("OPENLINEAGE_NAMESPACE") or "default"


def _run_facets(connection: Connection, run: InstanceRecord, event: Event) -> dict[str, RunFacet]:
    status = InstanceStatus(event.status)
    has_ended = status is not InstanceStatus.RUNNING
    counts = {**instances.counters(connection, run.id), **run.counts} if has_ended else {}
    facets: dict[str, RunFacet] = {
        "etlmanage_instance": InstanceFacet(
            instanceId=run.id,
            status=event.status,
            externalId=run.external_id,
            params=run.params,
            counts=counts,
            producer=PRODUCER,
        )
    }
    if parent := _parent_facet(connection, run):
        facets["parent"] = parent
    if has_ended and status is not InstanceStatus.SUCCEEDED:
        [row] = reports.by_ids(connection, views.instances, [run.id])
        facets["errorMessage"] = error_message_run.ErrorMessageRunFacet(
            message=event.message or event.status,
            programmingLanguage="PYTHON",
            stackTrace=row["traceback"] or None,
            producer=PRODUCER,
        )
    return facets


def _parent_facet(connection: Connection, run: InstanceRecord) -> RunFacet | None:
    parent = instances.get(connection, run.parent_id) if run.parent_id else None
    if parent is None:
        return None
    root = instances.get(connection, run.root_id) or parent
    parent_job = jobs.get(connection, parent.job_id)
    root_job = jobs.get(connection, root.job_id)
    return parent_run.ParentRunFacet(
        run=parent_run.Run(parent.guid),
        job=parent_run.Job(_namespace(), parent_job.label),
        root=parent_run.Root(
            run=parent_run.RootRun(root.guid),
            job=parent_run.RootJob(_namespace(), root_job.label),
        ),
        producer=PRODUCER,
    )


def _inputs(connection: Connection, job: JobRecord, run: InstanceRecord) -> list[ol.InputDataset]:
    """The datasets that the run reads.

    The run's count is a dataset's only where there is no other. A count of 0 is left out, since a
    script that counts nothing may still have moved rows.
    """
    inputs = [ol.InputDataset(*dataset) for dataset in datasets.inputs(connection, job, run.id)]
    if len(inputs) == 1 and run.count_input > 0:
        statistics = input_statistics_input_dataset.InputStatisticsInputDatasetFacet(
            rowCount=run.count_input, producer=PRODUCER
        )
        inputs[0].inputFacets = {"inputStatistics": statistics}
    return inputs


def _outputs(connection: Connection, job: JobRecord, run: InstanceRecord) -> list[ol.OutputDataset]:
    """The datasets that the run writes. They get its count by the same rule as the inputs."""
    outputs = [ol.OutputDataset(*dataset) for dataset in datasets.outputs(connection, job)]
    if len(outputs) == 1 and run.count_output > 0:
        statistics = output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet(
            rowCount=run.count_output, producer=PRODUCER
        )
        outputs[0].outputFacets = {"outputStatistics": statistics}
    return outputs
