"""A dry run: the DDL that a mirror would run, and how many rows would come and go."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import field
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, func, inspect, select

from etlmanage.db import Database, Role
from etlmanage.errors import EtlManageError
from etlmanage.ledger import increments, jobs, sources
from etlmanage.mirror.choosing import Chooser, Request
from etlmanage.mirror.copies import Copy, Ownership
from etlmanage.mirror.hashes import Difference
from etlmanage.mirror.originals import original_of
from etlmanage.mirror.results import Mirrored, Watcher
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.tables import Holdings, MirroredTable, holdings_on_record
from etlmanage.model.frozen import frozen
from etlmanage.model.records import SourceKind, SourceRecord
from etlmanage.secrets.error_text import work_failed
from etlmanage.servers import verbatim
from etlmanage.targets.base import Target
from etlmanage.targets.sql import receipts
from etlmanage.targets.sql.own.records import Owner
from etlmanage.targets.sql.target import SqlTarget


@frozen
class OnRecord:
    """What the ledger has of a job. Nothing, before its first run."""

    mirrors: Mapping[str, SourceRecord] = field(default_factory=dict)
    holdings: Mapping[int, Holdings] = field(default_factory=dict)
    last_increment_id: int | None = None


def read_record(connection: Connection, name: str, work_item: str | None) -> OnRecord:
    job = jobs.find(connection, name, work_item)
    if job is None:
        return OnRecord()
    c = increments.c
    last_done = select(func.max(c.id)).where(c.job_id == job.id, c.status == "done")
    return OnRecord(
        mirrors={
            source.name: source
            for source in sources.of_job(connection, job.id)
            if source.kind is SourceKind.MIRROR
        },
        holdings=holdings_on_record(connection, job.id),
        last_increment_id=connection.scalar(last_done),
    )


def preview(
    source: Database,
    target: Target,
    request: Request,
    *,
    owner: Owner,
    on_record: OnRecord,
    watcher: Watcher,
) -> dict[str, Mirrored]:
    """Say for each table what a run would do. Raises WorkFailed if some would fail."""
    known, holdings = on_record.mirrors, on_record.holdings
    results: dict[str, Mirrored] = {}
    failures: dict[str, BaseException] = {}
    with _without_creating(target) as existing_target:
        sides = Sides(source, existing_target)
        owner = _owner_in_target(sides, on_record) or owner
        choice = Chooser(request, sides, known).choose()
        watcher.begins([table.source_name for table in choice.tables])
        for record in choice.gone:
            rows = holdings.get(record.id, Holdings()).rows
            results[record.name] = Mirrored(rows=rows, is_gone=True)
            watcher.is_done_with(record.name, results[record.name])
        for table in choice.tables:
            name = table.source_name
            watcher.works_on(name)
            held = holdings.get(known[name].id, Holdings()) if name in known else Holdings()
            ownership = Ownership(owner=owner, on_record=held)
            try:
                results[name] = _preview_table(sides, table, ownership)
            except EtlManageError as error:
                failures[name] = error
            watcher.is_done_with(name, results.get(name) or failures[name])
    if failures:
        raise work_failed(failures)
    return results


def _owner_in_target(sides: Sides, on_record: OnRecord) -> Owner | None:
    """The job as its receipts name it. After a rename, that is its old name until it next runs."""
    if on_record.last_increment_id is None:
        return None
    with sides.read_target() as target:
        if not inspect(target.connection).has_table(receipts.receipt.name):
            return None
        found = receipts.read(target.connection, [on_record.last_increment_id])
    receipt = found.get(on_record.last_increment_id)
    return Owner.named(receipt.label.job, receipt.label.work_item) if receipt else None


@contextmanager
def _without_creating(target: Target) -> Iterator[Target]:
    """Opening a file that is not there would make it, so an empty one stands in for that."""
    if not isinstance(target, SqlTarget) or not target.file or os.path.exists(target.file):
        yield target
        return
    with TemporaryDirectory() as folder:
        url = target.database.url.set(database=os.path.join(folder, "empty.db"), query={})
        with closing(Database(url, Role.TARGET)) as empty:
            yield SqlTarget(empty)


def _preview_table(sides: Sides, table: MirroredTable, ownership: Ownership) -> Mirrored:
    with (
        sides.read_source([table.origin]) as source,
        original_of(sides.source, source, table) as original,
        sides.read_target() as target,
    ):
        shape = original.shape(sides.target.database)
        copy = Copy(target.connection, table, sides.source.server.name)
        alteration = copy.alteration(shape, ownership)
        statements = [*alteration.statements, *copy.completion(shape)]
        rows_before = copy.survey()[0].rows if copy.exists else 0
        if alteration.reloads or not rows_before:
            rows = original.count()
            rows_kept = 0
        else:
            wanted = original.hashes()
            with copy.hashes() as present, Difference(wanted, present) as difference:
                rows = len(wanted)
                rows_kept = difference.rows_kept
        return Mirrored(
            rows=rows,
            inserted=rows - rows_kept,
            deleted=rows_before - rows_kept,
            ddl=[verbatim.for_people(target.connection.dialect, sql) for sql in statements],
            is_new=not copy.exists,
        )
