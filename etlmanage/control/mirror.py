"""`etlmanage mirror`: a job that does nothing but `job.mirror`, or a dry run of it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from etlmanage.api import arguments
from etlmanage.api.entry import job_instance
from etlmanage.control.base import Base
from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.errors import NotFound
from etlmanage.mirror.results import Mirrored, Unwatched, Watcher
from etlmanage.model.times import Duration
from etlmanage.targets import open_target

if TYPE_CHECKING:
    from etlmanage.mirror.choosing import TablesSpec


class _CommandInstance(job_instance):
    """What a job looks for around its script, this one looks for around the working directory."""

    _folder = staticmethod(Path.cwd)


class MirrorCommand(Base):
    def mirror(
        self,
        job: str,
        source: DatabaseSpec,
        target: DatabaseSpec,
        tables: TablesSpec | None = None,
        *,
        exclude: str | Iterable[str] = (),
        exclude_columns: str | Iterable[str] = (),
        target_schema: str | None = None,
        max_share: float = 0.5,
        workers: int | None = None,
        work_item: object = None,
        expect_every: Duration | None = None,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> dict[str, Mirrored]:
        """Run `job.mirror` as the job of that name, and return what it returns.

        With `dry_run` nothing is written or recorded, and the results say what a run would do.
        `watcher` is told of each table as the work goes on.
        """
        from etlmanage.mirror.call import MirrorCall
        from etlmanage.mirror.choosing import Request
        from etlmanage.mirror.sides import checked_target

        arguments.check_share(max_share)
        request = Request.of(tables, exclude, exclude_columns, target_schema)
        database = open_database(source, Role.SOURCE)
        opened_target = checked_target(open_target(target))
        if dry_run:
            from etlmanage.mirror.preview import OnRecord, preview, read_record
            from etlmanage.targets.sql.own.records import Owner

            item = arguments.work_item_of(work_item)
            try:
                on_record = self._read(lambda connection: read_record(connection, job, item))
            except NotFound:  # there is no control database yet
                on_record = OnRecord()
            return preview(
                database,
                opened_target,
                request,
                owner=Owner.named(job, item),
                on_record=on_record,
                watcher=watcher or Unwatched(),
            )
        instance = _CommandInstance(
            job, url=self._url, target=target, work_item=work_item, expect_every=expect_every
        )
        with instance as running:
            call = MirrorCall(
                running.__inner__(),
                database,
                request,
                max_share=max_share,
                workers=workers,
                watcher=watcher,
            )
            return call.run()
