"""A dry run: the DDL that a mirror would run, and how many rows would come and go."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory

from etlmanage.db import Database, Role
from etlmanage.errors import EtlManageError
from etlmanage.mirror.choosing import Chooser, Request
from etlmanage.mirror.copies import Copy, Ownership
from etlmanage.mirror.hashes import Difference
from etlmanage.mirror.originals import original_of
from etlmanage.mirror.results import Mirrored, Watcher
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.tables import Holdings, MirroredTable
from etlmanage.model.records import SourceRecord
from etlmanage.secrets.error_text import work_failed
from etlmanage.servers import verbatim
from etlmanage.targets.base import Target
from etlmanage.targets.sql.own.records import Owner
from etlmanage.targets.sql.target import SqlTarget


def preview(
    source: Database,
    target: Target,
    request: Request,
    *,
    job: str,
    work_item: str | None,
    known: Mapping[str, SourceRecord],
    holdings: Mapping[int, Holdings],
    watcher: Watcher,
) -> dict[str, Mirrored]:
    """Say for each table what a run would do. Raises WorkFailed if some would fail.

    `known` are the job's mirrors by name, and `holdings` their rows on record.
    """
    results: dict[str, Mirrored] = {}
    failures: dict[str, BaseException] = {}
    with _without_creating(target) as existing_target:
        sides = Sides(source, existing_target)
        choice = Chooser(request, sides, known).choose()
        watcher.begins([table.source_name for table in choice.tables])
        for record in choice.gone:
            rows = holdings.get(record.id, Holdings()).rows
            results[record.name] = Mirrored(rows=rows, is_gone=True)
            watcher.is_done_with(record.name, results[record.name])
        for table in choice.tables:
            name = table.source_name
            watcher.works_on(name)
            on_record = holdings.get(known[name].id if name in known else 0, Holdings())
            ownership = Ownership(owner=Owner.named(job, work_item), on_record=on_record)
            try:
                results[name] = _preview_table(sides, table, ownership)
            except EtlManageError as error:
                failures[name] = error
            watcher.is_done_with(name, results.get(name) or failures[name])
    if failures:
        raise work_failed(failures)
    return results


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
