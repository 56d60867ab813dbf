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
from etlmanage.sources.files.facts import restored


def outputs(job: JobRecord) -> list[Dataset]:
    if not (job.target and job.tables):
        return []
    return sorted({names.table(job.target, name) for name in job.tables.split(", ")})


def inputs(connection: Connection, job: JobRecord, instance_id: int) -> list[Dataset]:
    """Those of its steps too."""
    c = tables.job.c
    family = select(c.id).where((c.id == job.id) | (c.owner_id == job.id))
    known = sources.where(connection, sources.c.job_id.in_(family))
    found = {one for source in known for one in _tables(connection, job, source)}
    if of_files := [one for one in known if one.kind is SourceKind.FILES]:
        files = _files(connection, of_files, instance_id)
        found.update(names.folder_of(restored(one.piece.file_path)) for one in files)
    return sorted(found)


def _tables(connection: Connection, job: JobRecord, source: SourceRecord) -> Iterator[Dataset]:
    if source.upstream_job:
        for other in jobs.named(connection, source.upstream_job):
            if source.upstream_work_item in (None, other.work_item):
                yield from outputs(other)
    elif source.tracked_by:
        is_in_target = source.kind is SourceKind.UNMARKED
        address = job.target if is_in_target else source.address
        if address and (table := names.tracked_table(source.tracked_by)):
            yield names.table(address, table)


def _files(
    connection: Connection, of: list[SourceRecord], instance_id: int
) -> Iterator[IncrementRecord]:
    """Those that the run took. Of a source with none, the last one, so that the input stays."""
    steps = [one.id for one in instances.descendants(connection, instance_id) if one.scope_id]
    taken = increments.worked_on_by(connection, [instance_id, *steps])
    c = increments.c
    for source in of:
        if mine := [one for one in taken if one.source_id == source.id]:
            yield from mine
        else:
            ids = select(c.id).where(c.job_id == source.job_id, c.source_id == source.id)
            last = connection.scalars(ids.order_by(c.epoch.desc()).limit(1)).all()
            yield from increments.by_ids(connection, last)
