"""Finding the job, source or instance that an operator has named.

Each `find_` function raises NotFound for an unknown name, and UsageError for an ambiguous one.
"""

from __future__ import annotations

import shlex

from sqlalchemy import Connection

from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import jobs, sources
from etlmanage.ledger.runs import instances
from etlmanage.model import encoding
from etlmanage.model.limits import MAX_INTEGER, storable
from etlmanage.model.records import InstanceRecord, JobRecord, SourceRecord
from etlmanage.model.wording import did_you_mean
from etlmanage.secrets.masking import shown

_MAX_LISTED = 10


def work_item_text(work_item: object) -> str | None:
    """Return a work item as the ledger stores it. The empty text stands for "no work item"."""
    if work_item in (None, ""):
        return None
    return encoding.key_text(work_item, "work_item")


def selects_source(given: str | None, source_name: str) -> bool:
    """Whether `--source` selects that source: it is left out, or is the name in full or masked."""
    return given in (None, source_name, shown(source_name))


def find_jobs(connection: Connection, name: str, work_item: object = None) -> list[JobRecord]:
    """Find a job under the given work item or, without one, under each of its work items."""
    named = [job for job in jobs.named(connection, storable(name)) if job.name == name]
    if not named:
        named = jobs.shown_as(connection, storable(name))
    if not named:
        hint = did_you_mean(name, jobs.names(connection)) or " etlmanage status lists them."
        raise NotFound(f"There is no job {name!r}.{hint}")
    if work_item is None:
        return named
    item = work_item_text(work_item)
    with_item = [job for job in named if job.work_item == item]
    if not with_item:
        raise NotFound(f"{name} has no work item {item!r}. It has: {_list_work_items(named)}.")
    return with_item


def find_job(connection: Connection, name: str, work_item: object = None) -> JobRecord:
    """Find exactly one job. Its work item may be left out if it has only one."""
    matches = find_jobs(connection, name, work_item)
    if len({job.name for job in matches}) > 1:
        raise UsageError(f"Several jobs or steps are shown as {name}. Give the name in full.")
    if len(matches) > 1:
        items = _list_work_items(matches)
        raise UsageError(f"{name} has several work items. Name one with --work-item: {items}.")
    return matches[0]


def find_with_steps(connection: Connection, name: str, work_item: object) -> list[JobRecord]:
    """Find the jobs that `find_jobs` does, and every step below them."""
    matches = find_jobs(connection, name, work_item)
    jobs_and_steps = []
    for full_name in sorted({job.name for job in matches}):
        work_items = {job.work_item for job in matches if job.name == full_name}
        below = jobs.with_steps(connection, full_name)
        jobs_and_steps += [job for job in below if job.work_item in work_items]
    return jobs_and_steps


def job_and_steps(connection: Connection, job: JobRecord) -> list[JobRecord]:
    """Return a job or step and every step below it, under its own work item only."""
    below = jobs.with_steps(connection, job.name)
    return [member for member in below if member.family_id == job.family_id]


def sources_of(connection: Connection, owners: list[JobRecord]) -> list[SourceRecord]:
    return [source for job in owners for source in sources.of_job(connection, job.id)]


def find_source(connection: Connection, job: JobRecord, name: str | None) -> SourceRecord:
    """Find one of the job's own sources. Its name may be left out if the job has only one."""
    known = sources.of_job(connection, job.id)
    if not known:
        raise NotFound(
            f"{job.label} has no source on record. If a step has it, name that: {job.name}/STEP."
        )
    names = _list_names([source.name for source in known])
    if name is None and len(known) > 1:
        raise UsageError(f"{job.label} has several sources. Name one with --source: {names}.")
    for source in known:
        if selects_source(name, source.name):
            return source
    raise NotFound(f"{job.label} has no source {name!r}. It has: {names}.")


def find_sources(
    connection: Connection, job: JobRecord, name: str | None, *, may_lack: bool = False
) -> list[SourceRecord]:
    """Find the sources of a job and its steps, or those among them with that name.

    With `may_lack` and no name, a job without sources is no error.
    """
    known = sources_of(connection, job_and_steps(connection, job))
    matches = [source for source in known if selects_source(name, source.name)]
    if matches or (may_lack and name is None):
        return matches
    return [find_source(connection, job, name)]  # for its error, which says what there is


def find_instance(connection: Connection, id: int) -> InstanceRecord:
    run = instances.get(connection, id) if abs(id) <= MAX_INTEGER else None
    if run is None:
        raise NotFound(f"There is no instance {id}. etlmanage list shows the ids.")
    return run


def _list_work_items(records: list[JobRecord]) -> str:
    return _list_names([job.work_item or "" for job in records])


def _list_names(names: list[str]) -> str:
    """List the first few names, each as it would be typed in a shell."""
    listed = ", ".join(shlex.quote(name) for name in names[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        return f"{listed} and {len(names) - _MAX_LISTED} more"
    return listed
