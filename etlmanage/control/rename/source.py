"""Renaming a source: one that an operator names, or a consumer's, whose upstream was renamed."""

from __future__ import annotations

from dataclasses import replace

from sqlalchemy import Connection

from etlmanage.control.locks import keep_family_from_starting
from etlmanage.control.lookup import find_jobs, sources_of
from etlmanage.control.rename.names import is_or_is_step_of, require_nothing_loaded
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import former_names, ids, increments, jobs, renames, requests, sources
from etlmanage.ledger.redo import consumers
from etlmanage.model.records import SourceRecord, upstream_name
from etlmanage.model.wording import did_you_mean
from etlmanage.runtime import resets
from etlmanage.system import process


def rename_source(connection: Connection, job_name: str, old: str, new: str) -> None:
    """Rename a source of a job under all of its work items."""
    owners = find_jobs(connection, job_name)
    known = sources_of(connection, owners)
    matches = [source for source in known if source.name == old]
    if not matches:
        hint = did_you_mean(old, [source.name for source in known])
        raise NotFound(f"{job_name} has no source {old!r}.{hint}")
    if new == old:
        raise UsageError(f"The source {old!r} of {job_name} has that name already.")
    notice = f"The source {old!r} of {job_name} was renamed to {new!r}."
    for source in matches:
        # If it is a consumer's source, its next run records the upstream job anew.
        _store_name(connection, source, new, notice, upstream_job=None)

    # A source that was reset refers to its successor by name.
    owner_ids = {job.id for job in owners}
    for predecessor in sources.where(connection, sources.c.was_named == old):
        if predecessor.job_id in owner_ids:
            sources.change(connection, predecessor.id, was_named=new)

    for consumer in consumers.live_sources(connection):
        consumes_job = is_or_is_step_of(owners[0].name, str(consumer.upstream_job))
        if consumes_job and consumer.upstream_source == old:
            redirected = replace(consumer, upstream_source=new)
            redirect_consumer(connection, consumer, redirected, notice)


def redirect_consumer(
    connection: Connection, consumer: SourceRecord, redirected: SourceRecord, notice: str
) -> None:
    """Give a consumer's source the upstream that `redirected` has, and the name made from that."""
    if redirected == consumer:
        return
    name = upstream_name(
        str(redirected.upstream_job), redirected.upstream_work_item, redirected.upstream_source
    )
    _store_name(
        connection,
        consumer,
        name,
        notice,
        upstream_job=redirected.upstream_job,
        upstream_work_item=redirected.upstream_work_item,
        upstream_source=redirected.upstream_source,
    )


def _store_name(
    connection: Connection, source: SourceRecord, name: str, notice: str, **settings: object
) -> None:
    """Change the row of one source. An unused source that has the new name is set aside."""
    job = jobs.get(connection, source.job_id)
    keep_family_from_starting(connection, job)
    for other in sources.of_job(connection, job.id):
        if other.name == name:
            its_increments = (increments.c.job_id == job.id) & (increments.c.source_id == other.id)
            label = f"The source {name!r} of {job.label}"
            require_nothing_loaded(connection, label, its_increments)
            resets.set_aside(connection, other, ids.next_id(connection))
    renames.rename_source(connection, source, name, **settings)
    old_key = former_names.source_key(job.id, source.name)
    new_key = former_names.source_key(job.id, name)
    former_names.note_rename(connection, old_key, new_key, notice)
    requests.add(connection, job.id, "rename", process.actor(), f"Source {source.name} to {name}")
