"""What every operator's call needs: the database, and the job or source that a name means."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Concatenate

from sqlalchemy import Connection

from etlmanage.db import Database, DatabaseSpec
from etlmanage.errors import AlreadyRunning, DatabaseError, NotFound, UsageError
from etlmanage.ledger import jobs, location, sources
from etlmanage.ledger.ledger import Ledger, P, T
from etlmanage.ledger.runs import instances, liveness
from etlmanage.ledger.runs.run_ledger import lease_seconds
from etlmanage.ledger.schema import revisions
from etlmanage.model import encoding
from etlmanage.model.limits import MAX_INTEGER, storable
from etlmanage.model.records import InstanceRecord, JobRecord, SourceRecord
from etlmanage.model.wording import nearest
from etlmanage.monitor import listeners
from etlmanage.secrets.masking import shown


class Base:
    def __init__(self, url: DatabaseSpec | None = None) -> None:
        self._url = url
        self._found: Database | None = None

    def _locate(self, *, create: bool = False) -> Database:
        self._found = self._found or location.locate(self._url, Path.cwd, create=create)
        return self._found

    def _database(self, *, create: bool = False) -> Database:
        return revisions.ready(self._locate(create=create), create=create)

    def _read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return Ledger(self._database()).read(query, *args, **kwargs)

    def _write(self, work: Callable[[Connection], T]) -> T:
        listeners.follow_settings()  # a command may find runs dead
        return Ledger(self._database()).commit("command", work)

    def _act(self, work: Callable[[Connection], T]) -> T:
        """A change that depends on who is alive, and so sees the deaths first."""
        self._see_deaths()
        return self._write(work)

    def _look(self, work: Callable[[Connection], T]) -> T:
        """A status query, which sees the deaths first."""
        self._database()
        with suppress(DatabaseError):  # a user who may only read has the leases to go by
            self._see_deaths()
        return self._read(work)

    def _see_deaths(self) -> None:
        """Put on record what this machine knows better than the leases: who is dead, who alive."""
        runs = self._read(instances.running)
        late = [run for run in runs if run.lease_expired and liveness.is_alive(run)]

        def correct(connection: Connection) -> None:
            liveness.declare_deaths(connection, runs)
            for run in late:  # paused, not dead
                instances.renew(connection, run.id, run.guid, lease_seconds())

        if late or any(map(liveness.seems_dead, runs)):
            self._write(correct)


def item_named(work_item: object) -> str | None:
    """The empty text names "no work item"."""
    return None if work_item in (None, "") else encoding.key_text(work_item, "work_item")


def find_jobs(connection: Connection, name: str, work_item: object = None) -> list[JobRecord]:
    """The job under the named work item, or under each."""
    found = [one for one in jobs.named(connection, storable(name)) if one.name == name]
    found = found or jobs.shown_as(connection, storable(name))
    if not found:
        hint = nearest(name, jobs.names(connection)) or " etlmanage status lists them."
        raise NotFound(f"There is no job {name!r}.{hint}")
    if work_item is None:
        return found
    item = item_named(work_item)
    if narrowed := [one for one in found if one.work_item == item]:
        return narrowed
    raise NotFound(f"{name} has no work item {item!r}. It has: {_listed(_items(found))}.")


def find_job(connection: Connection, name: str, work_item: object = None) -> JobRecord:
    found = find_jobs(connection, name, work_item)
    if len({one.name for one in found}) > 1:
        raise UsageError(f"Several jobs or steps are shown as {name}. Give the name in full.")
    if len(found) > 1:
        raise UsageError(
            f"{name} has several work items. Name one with --work-item: {_listed(_items(found))}."
        )
    return found[0]


def find_with_steps(connection: Connection, name: str, work_item: object) -> list[JobRecord]:
    """As `find_jobs`, with every step below them."""
    found = {(one.name, one.work_item) for one in find_jobs(connection, name, work_item)}
    return [
        one
        for full in sorted({full for full, _ in found})
        for one in jobs.with_steps(connection, full)
        if (full, one.work_item) in found
    ]


def find_source(connection: Connection, job: JobRecord, name: str | None) -> SourceRecord:
    found = sources.of_job(connection, job.id)
    names = _listed([one.name for one in found])
    if not found:
        raise NotFound(
            f"{job.label} has no source on record. If a step has it, name that: {job.name}/STEP."
        )
    if name is None and len(found) > 1:
        raise UsageError(f"{job.label} has several sources. Name one with --source: {names}.")
    if named := [one for one in found if name in (None, one.name, shown(one.name))]:
        return named[0]
    raise NotFound(f"{job.label} has no source {name!r}. It has: {names}.")


def find_sources(
    connection: Connection, job: JobRecord, name: str | None, *, may_lack: bool = False
) -> list[SourceRecord]:
    """Those of a job and its steps, or those among them with that name."""
    mine = (one for one in jobs.with_steps(connection, job.name) if one.family_id == job.family_id)
    known = [one for each in mine for one in sources.of_job(connection, each.id)]
    found = [one for one in known if name in (None, one.name, shown(one.name))]
    return found if found or (may_lack and name is None) else [find_source(connection, job, name)]


def keep_from_starting(connection: Connection, job: JobRecord) -> None:
    """Until the transaction ends. Raises AlreadyRunning."""
    jobs.find(connection, job.name, job.work_item, lock=True)
    if live := instances.running(connection, job.id):
        raise AlreadyRunning(
            f"{job.label} is running as instance {live[-1].id}. Wait for it, or run: "
            f"etlmanage stop {live[-1].id}"
        )


def find_instance(connection: Connection, id: int) -> InstanceRecord:
    if found := abs(id) <= MAX_INTEGER and instances.get(connection, id):
        return found
    raise NotFound(f"There is no instance {id}. etlmanage list shows the ids.")


def _items(found: list[JobRecord]) -> list[str]:
    return [one.work_item or "" for one in found]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(map(shlex.quote, names[:10])) + more
