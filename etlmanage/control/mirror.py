"""`etlmanage mirror`: a job that does nothing but `job.mirror`, or a dry run of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from etlmanage.api import arguments
from etlmanage.api.entry import job_instance
from etlmanage.control.base import Base
from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.errors import NotFound
from etlmanage.ledger import jobs, sources
from etlmanage.mirror.results import Mirrored, Unwatched, Watcher
from etlmanage.model.records import SourceKind, SourceRecord
from etlmanage.model.times import Duration
from etlmanage.targets import open_target

if TYPE_CHECKING:
    from etlmanage.mirror.choosing import TablesSpec
    from etlmanage.mirror.tables import Holdings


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

        arguments.check_share(max_share)
        request = Request.of(tables, exclude, exclude_columns, target_schema)
        database = open_database(source, Role.SOURCE)
        if dry_run:
            from etlmanage.mirror.preview import preview

            item = arguments.work_item_of(work_item)
            known, holdings = self._mirrors_on_record(job, item)
            return preview(
                database,
                open_target(target),
                request,
                job=job,
                work_item=item,
                known=known,
                holdings=holdings,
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

    def _mirrors_on_record(
        self, name: str, work_item: str | None
    ) -> tuple[Mapping[str, SourceRecord], Mapping[int, Holdings]]:
        """The job's mirrors by name, and their rows. None before its first run."""
        from etlmanage.mirror import tables

        def read(
            connection: Connection,
        ) -> tuple[Mapping[str, SourceRecord], Mapping[int, Holdings]]:
            job = jobs.find(connection, name, work_item)
            if job is None:
                return {}, {}
            mirrors = {
                source.name: source
                for source in sources.of_job(connection, job.id)
                if source.kind is SourceKind.MIRROR
            }
            return mirrors, tables.holdings_on_record(connection, job.id)

        try:
            return self._read(read)
        except NotFound:  # there is no control database yet
            return {}, {}
