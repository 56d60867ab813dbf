"""Looking after the control database: its schema, retired jobs and old history."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from sqlalchemy import Connection

from etlmanage.control.base import Base, find_job
from etlmanage.control.purge import statements
from etlmanage.db.types import now
from etlmanage.errors import UsageError
from etlmanage.ledger import ids, jobs, requests
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import revisions
from etlmanage.ledger.schema.tables import REVISION
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import JobRecord
from etlmanage.servers import server_named
from etlmanage.system import process
from etlmanage.targets.sql.receipts import tables_sql

BATCH = 500


@frozen
class Upgraded:
    database: str
    before: str | None
    """The schema's revision; None for an empty database."""
    after: str
    has_talend_view: bool
    """False where a table or another view is named job_instance_status."""


@frozen
class Purged:
    cutoff: datetime
    dropped: int
    """Instances of jobs and steps."""


class Upkeep(Base):
    def upgrade(self) -> Upgraded:
        """Create or migrate the control database, as a job's first use would, and its views."""
        from etlmanage.ledger.schema import migrate

        database = self._locate(create=True)
        before = revisions.revision(database)
        revisions.upgrade(database)
        return Upgraded(
            database=database.name,
            before=before,
            after=REVISION,
            has_talend_view=not self._read(migrate.has_foreign_talend_object),
        )

    def schema_sql(
        self, server: str | None = None, *, talend: bool = False, receipts: bool = False
    ) -> str:
        """The script that makes an empty database a control database. Connects to nothing.

        `server` defaults to the URL's kind. With `talend`, only the view job_instance_status.
        With `receipts`, the tables that a target needs instead.
        """
        from etlmanage.ledger.schema import migrate

        kind = self._locate().server if server is None else server_named(server.strip().lower())
        if receipts:
            return tables_sql(kind.backend_for((server or "").strip().lower()))
        if not hasattr(kind, "control"):
            raise UsageError(
                f"There is no schema for {server!r}. Use one of: sqlite, postgresql, mariadb."
            )
        return migrate.shipped_sql(kind.name, *([] if talend else ["tables", "views"]), "talend")

    def retire(
        self, job: str, *, work_item: object = None, undo: bool = False, reason: str | None = None
    ) -> JobRecord:
        """Take a job out of `status` and `check`, until it runs again. Its records all stay."""

        def work(connection: Connection) -> JobRecord:
            found = find_job(connection, job, work_item)
            if found.owner_id is not None:
                raise UsageError(f"{job} is a step. Retire its job, which includes it.")
            jobs.find(connection, found.name, found.work_item, lock=True)  # against a start
            if not undo and (live := instances.running(connection, found.id)):
                raise UsageError(
                    f"{found.label} is running. Wait for it, or run: etlmanage stop {live[-1].id}"
                )
            jobs.change(connection, found.id, retired_at=None if undo else now())
            action = "unretire" if undo else "retire"
            requests.add(connection, found.id, action, process.actor(), reason)
            return jobs.get(connection, found.id)

        return self._act(work)

    def purge(self, older_than: times.Duration, *, dry_run: bool = False) -> Purged:
        """Drop instances that ended longer ago than this, in short transactions, while jobs run.

        These stay: every increment, the daily trend, open runs with their earlier tries and steps,
        each job's latest run of each status, imported instances, and the parents of all of them.
        A partition keeps its latest runs only while a run that stays has its key.
        """
        if isinstance(older_than, str) and older_than.strip().isdecimal() and int(older_than):
            number = older_than.strip()
            raise UsageError(f"--older-than {number} has no unit. For days, write {number}d.")
        cutoff = self._read(ids.clock) - times.parse_duration(older_than, "--older-than")
        dropped = 0
        for batch in self._unneeded(cutoff):
            dropped += len(batch) if dry_run else self._write(partial(statements.drop, ids=batch))
        while not dry_run and (used := self._read(statements.used_ids, limit=BATCH)):
            self._write(partial(statements.forget_ids, ids=used))
        return Purged(cutoff=cutoff, dropped=dropped)

    def _unneeded(self, cutoff: datetime) -> Iterator[list[int]]:
        needed = self._read(statements.needed, cutoff)
        gone: set[int] = set()  # children whose parent is yet to come
        below = MAX_INTEGER
        while runs := self._read(statements.old, cutoff=cutoff, below=below, limit=BATCH):
            below = runs[-1].id
            children = self._read(statements.children, ids=[run.id for run in runs])
            batch = []
            for run in runs:
                if not needed.has(run) and children[run.id] <= gone:
                    batch.append(run.id)
                    if run.parent_id:
                        gone.add(run.id)
                gone -= children[run.id]
            if batch:
                yield batch
