"""What a job reads and writes, as far as the ledger knows."""

from __future__ import annotations

from collections.abc import Iterator

from sqlalchemy import Connection, select

from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import tables
from etlmanage.model.records import IncrementRecord, JobRecord, SourceKind, SourceRecord
from etlmanage.monitor.lineage import names
from etlmanage.monitor.lineage.names import Dataset
from etlmanage.sources.files.facts import decode_path


def outputs(connection: Connection, job: JobRecord, of_source: str | None = None) -> list[Dataset]:
    """The tables that a job declares, and those that it mirrors. `of_source` picks one of these."""
    if not job.target:
        return []
    job_sources = _sources_with_steps(connection, job)
    mirrored = [source.name for source in job_sources if source.kind is SourceKind.MIRROR]
    written = [of_source] if of_source in mirrored else [*job.table_names, *mirrored]
    return sorted({names.table(job.target, name) for name in written})


def inputs(connection: Connection, job: JobRecord, instance_id: int) -> list[Dataset]:
    """The tables and folders that a job and its steps read."""
    job_sources = _sources_with_steps(connection, job)
    datasets: set[Dataset] = set()
    for source in job_sources:
        datasets.update(_tables(connection, job, source))
    file_sources = [source for source in job_sources if source.kind is SourceKind.FILES]
    if file_sources:
        for file in _files(connection, file_sources, instance_id):
            datasets.add(names.folder_of(decode_path(file.piece.file_path)))
    return sorted(datasets)


def _sources_with_steps(connection: Connection, job: JobRecord) -> list[SourceRecord]:
    c = tables.job.c
    family = select(c.id).where((c.id == job.id) | (c.owner_id == job.id))
    return sources.where(connection, sources.c.job_id.in_(family))


def _tables(connection: Connection, job: JobRecord, source: SourceRecord) -> Iterator[Dataset]:
    """The tables behind a source: its upstream job's outputs, or the one that it tracks."""
    if source.upstream_job:
        for upstream in jobs.named(connection, source.upstream_job):
            if source.upstream_work_item in (None, upstream.work_item):
                yield from outputs(connection, upstream, source.upstream_source)
    elif source.kind is SourceKind.MIRROR:
        if source.address and source.tracked_by:
            yield names.table(source.address, source.tracked_by)
    elif source.tracked_by:
        is_in_target = source.kind is SourceKind.UNMARKED
        address = job.target if is_in_target else source.address
        table = names.tracked_table(source.tracked_by)
        if address and table:
            yield names.table(address, table)


def _files(
    connection: Connection, file_sources: list[SourceRecord], instance_id: int
) -> Iterator[IncrementRecord]:
    """The files that the run took. A source with none gives its last, so that the input stays."""
    step_ids = [run.id for run in instances.descendants(connection, instance_id) if run.scope_id]
    worked_on = increments.worked_on_by(connection, [instance_id, *step_ids])
    c = increments.c
    for source in file_sources:
        files = [increment for increment in worked_on if increment.source_id == source.id]
        if files:
            yield from files
        else:
            ids = select(c.id).where(c.job_id == source.job_id, c.source_id == source.id)
            last = connection.scalars(ids.order_by(c.epoch.desc()).limit(1)).all()
            yield from increments.by_ids(connection, last)
