"""Renaming a job, a source or a work item, with its ledger, history and consumers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection

from etlmanage.api.arguments import work_item_of
from etlmanage.control.base import (
    Base,
    find_job,
    find_jobs,
    item_named,
    keep_from_starting,
)
from etlmanage.control.rename import statements
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import former_names, ids, increments, jobs, renames, requests, sources
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import consumers
from etlmanage.model.limits import checked_name
from etlmanage.model.records import JobRecord, SourceRecord, job_label
from etlmanage.model.wording import nearest
from etlmanage.runtime import resets
from etlmanage.system import process


class Renames(Base):
    def rename(self, what: str, *names: object) -> None:
        """`rename("job", old, new)`, or for "source" and "work-item" `(what, job, old, new)`.

        The ledger, the history and the consumers are kept, and the next run of each relabels its
        receipts. "" stands for no work item. `new` may be a name that has loaded nothing.
        """
        kinds: dict[str, Callable[..., None]] = {
            "job": self.rename_job,
            "source": self.rename_source,
            "work-item": self.rename_work_item,
        }
        kind = str(what).lower().replace("_", "-")
        if kind not in kinds or len(names) != 3 - (kind == "job"):
            raise UsageError(
                "Rename one of: job OLD NEW, source JOB OLD NEW, work-item JOB OLD NEW."
            )
        kinds[kind](*names)

    def rename_job(self, old: str, new: str) -> None:
        """With its steps, under all work items."""
        checked_name(new, "The new name")

        def work(connection: Connection) -> None:
            found = find_jobs(connection, old)
            was = found[0].name
            for one in found:
                owner = one.owner_id and jobs.get(connection, one.owner_id).name
                if owner and not new.startswith(f"{owner}/"):
                    raise UsageError(f"{old} is a step, so its new name must begin with {owner}/.")
                _move(connection, one, new, one.work_item)
            statements.rename_partitions(connection, was, new)
            told = f"The job {was} was renamed to {new}."
            former_names.note_rename(
                connection, former_names.job_key(was), former_names.job_key(new), told
            )
            for taker in consumers.live_sources(connection):
                if waits := [
                    statements.under(n, was, new) for n in json.loads(taker.wait_for or "[]")
                ]:
                    sources.change(connection, taker.id, wait_for=json.dumps(sorted(waits)))
                name = statements.under(str(taker.upstream_job), was, new)
                _follow(connection, taker, replace(taker, upstream_job=name), told)

        self._act(work)

    def rename_source(self, job: str, old: str, new: str) -> None:
        """Under all work items."""
        checked_name(new, "The new name")

        def work(connection: Connection) -> None:
            owners = find_jobs(connection, job)
            known = [one for owner in owners for one in sources.of_job(connection, owner.id)]
            if not (found := [one for one in known if one.name == old]):
                hint = nearest(old, (one.name for one in known))
                raise NotFound(f"{job} has no source {old!r}.{hint}")
            told = f"The source {old!r} of {job} was renamed to {new!r}."
            for one in found:
                _rename_source(connection, one, new, told, upstream_job=None)
            for one in sources.where(connection, sources.c.was_named == old):
                if one.job_id in {owner.id for owner in owners}:
                    sources.change(connection, one.id, was_named=new)
            for one in consumers.live_sources(connection):
                takes_it = f"{owners[0].name}/".startswith(f"{one.upstream_job}/")
                if takes_it and one.upstream_source == old:
                    _follow(connection, one, replace(one, upstream_source=new), told)

        self._act(work)

    def rename_work_item(self, job: str, old: object, new: object) -> None:
        """With the job's steps."""
        before, after = item_named(old), None if new in (None, "") else work_item_of(new)

        def work(connection: Connection) -> None:
            found = find_job(connection, job, before or "")
            if found.owner_id:
                raise UsageError(f"{job} is a step, and has the work item of its job. Name that.")
            _move(connection, found, found.name, after)
            told = f"{found.label} was renamed to {job_label(found.shown, after)}."
            was, now = (former_names.item_key(found.name, item) for item in (before, after))
            former_names.note_rename(connection, was, now, told)
            for one in consumers.live_sources(connection) if before else ():
                takes_it = f"{one.upstream_job}/".startswith(f"{found.name}/")
                if takes_it and one.upstream_work_item == before:
                    _follow(connection, one, replace(one, upstream_work_item=after), told)

        self._act(work)


def _move(connection: Connection, job: JobRecord, name: str, work_item: str | None) -> None:
    if (name, work_item) == (job.name, job.work_item):
        raise UsageError(f"{job.label} has that name already.")
    mine = _with_steps(connection, job)
    if other := jobs.find(connection, name, work_item):
        theirs = _with_steps(connection, other)
        _require_unused(connection, other.label, (c.job_id == one.id for one in theirs))
        statements.retire_as_replaced(connection, theirs, by=job.family_id)
    for one in mine:
        renamed = checked_name(statements.under(one.name, job.name, name), "A step's full name")
        statements.rename_job(connection, one, renamed, work_item)
    said = f"{job.label} to {job_label(name, work_item)}"
    requests.add(connection, job.id, "rename", process.actor(), said)


def _with_steps(connection: Connection, job: JobRecord) -> list[JobRecord]:
    keep_from_starting(connection, jobs.get(connection, job.family_id))
    return [one for one in jobs.with_steps(connection, job.name) if one.family_id == job.family_id]


def _follow(connection: Connection, old: SourceRecord, new: SourceRecord, told: str) -> None:
    if new != old:
        parts = ("upstream_job", "upstream_work_item", "upstream_source")
        settings = {name: getattr(new, name) for name in parts}
        _rename_source(connection, old, statements.name_of(new), told, **settings)


def _rename_source(
    connection: Connection, source: SourceRecord, name: str, told: str, **settings: object
) -> None:
    job = jobs.get(connection, source.job_id)
    keep_from_starting(connection, jobs.get(connection, job.family_id))
    for other in (one for one in sources.of_job(connection, job.id) if one.name == name):
        mine = (c.job_id == job.id) & (c.source_id == other.id)
        _require_unused(connection, f"The source {name!r} of {job.label}", [mine])
        resets.set_aside(connection, other, ids.next_id(connection))
    renames.rename_source(connection, source, name, **settings)
    was, now = (former_names.source_key(job.id, one) for one in (source.name, name))
    former_names.note_rename(connection, was, now, told)
    requests.add(connection, job.id, "rename", process.actor(), f"Source {source.name} to {name}")


def _require_unused(
    connection: Connection, label: str, whose: Iterable[ColumnElement[bool]]
) -> None:
    has_loaded = c.source_id.is_not(None) | (c.count_output > 0)
    for condition in whose:
        if found := increments.where(connection, condition, has_loaded):
            raise UsageError(
                f"{label} has a ledger of its own, from increment {found[0].id} on, and two cannot "
                "be merged. Choose another name. If it has loaded the same rows again, retract "
                "them, and rename it out of the way first."
            )
