"""Renaming a job or one of its work items, with its steps, findings and consumers."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from sqlalchemy import Connection, select, update

from etlmanage.control.locks import keep_family_from_starting
from etlmanage.control.lookup import find_job, find_jobs, job_and_steps
from etlmanage.control.rename.names import after_rename, is_or_is_step_of, require_nothing_loaded
from etlmanage.control.rename.source import redirect_consumer
from etlmanage.db.types import now
from etlmanage.errors import UsageError
from etlmanage.ledger import findings, former_names, increments, jobs, requests
from etlmanage.ledger.redo import consumers, waits
from etlmanage.ledger.renames import request_relabelling
from etlmanage.ledger.schema.tables import finding, partition
from etlmanage.model.encoding import digest
from etlmanage.model.limits import MAX_NAME, checked_name
from etlmanage.model.masks import without_numbers
from etlmanage.model.records import JobRecord, SourceRecord, job_label
from etlmanage.secrets.masking import shown
from etlmanage.system import process


def rename_job(connection: Connection, old: str, new: str) -> None:
    """Rename a job or step under all of its work items. Both names may be as they are shown."""
    matches = find_jobs(connection, old)
    old_name = matches[0].name
    if namesakes := jobs.shown_as(connection, new):  # such as the same with a renewed password
        new = namesakes[0].name
    for job in matches:
        if job.owner_id:
            owner = jobs.get(connection, job.owner_id).name
            if not new.startswith(f"{owner}/"):
                raise UsageError(f"{old} is a step, so its new name must begin with {owner}/.")
        _rename_with_steps(connection, job, new, job.work_item)
    _rename_partitions(connection, old_name, new)

    notice = f"The job {old_name} was renamed to {new}."
    old_key = former_names.job_key(old_name)
    new_key = former_names.job_key(new)
    former_names.note_rename(connection, old_key, new_key, notice)

    for consumer in consumers.live_sources(connection):
        _rename_awaited_jobs(connection, consumer, old_name, new)
        upstream_job = after_rename(str(consumer.upstream_job), old_name, new)
        redirected = replace(consumer, upstream_job=upstream_job)
        redirect_consumer(connection, consumer, redirected, notice)


def rename_work_item(
    connection: Connection, job_name: str, old_item: str | None, new_item: str | None
) -> None:
    """Rename one work item of a job and its steps. None stands for no work item."""
    job = find_job(connection, job_name, old_item or "")
    if job.owner_id:
        raise UsageError(f"{job_name} is a step, and has the work item of its job. Name that.")
    _rename_with_steps(connection, job, job.name, new_item)

    notice = f"{job.label} was renamed to {job_label(job.shown, new_item)}."
    old_key = former_names.item_key(job.name, old_item)
    new_key = former_names.item_key(job.name, new_item)
    former_names.note_rename(connection, old_key, new_key, notice)

    if not old_item:
        return  # no consumer names it
    for consumer in consumers.live_sources(connection):
        consumes_job = is_or_is_step_of(str(consumer.upstream_job), job.name)
        if consumes_job and consumer.upstream_work_item == old_item:
            redirected = replace(consumer, upstream_work_item=new_item)
            redirect_consumer(connection, consumer, redirected, notice)


def _rename_with_steps(
    connection: Connection, job: JobRecord, name: str, work_item: str | None
) -> None:
    """Give a job and its steps a new name or work item, which an unused job may have to free."""
    if (name, work_item) == (job.name, job.work_item):
        raise UsageError(f"{job.label} has that name already.")
    members = _lock_with_steps(connection, job)
    shown_name = job.shown if name == job.name else shown(name)
    if namesake := jobs.find(connection, name, work_item):
        if namesake.shown_name and name != job.name:
            shown_name = without_numbers(namesake.shown_name)
        _set_aside(connection, namesake, replaced_by=job)
    for member in members:
        member_name = checked_name(after_rename(member.name, job.name, name), "A step's full name")
        member_shown = _shown_after_rename(member, job, shown_name) or shown(member_name)
        _store_name(connection, member, member_name, member_shown, work_item)
    reason = f"{job.label} to {job_label(name, work_item)}"
    requests.add(connection, job.id, "rename", process.actor(), reason)


def _lock_with_steps(connection: Connection, job: JobRecord) -> list[JobRecord]:
    keep_family_from_starting(connection, job)
    return job_and_steps(connection, job)


def _set_aside(connection: Connection, job: JobRecord, *, replaced_by: JobRecord) -> None:
    """Retire a job that has loaded nothing, and free its name. Its runs stay on record."""
    members = _lock_with_steps(connection, job)
    for member in members:
        require_nothing_loaded(connection, job.label, increments.c.job_id == member.id)
    first = members[0]
    suffix = f" (replaced {first.id})"
    aside_name = first.name[: MAX_NAME - len(suffix)] + suffix
    for member in members:
        member_name = after_rename(member.name, first.name, aside_name)[:MAX_NAME]
        member_shown = shown(member_name)
        if member.shown_name:
            member_shown = _shown_after_rename(member, first, first.shown + suffix) or member_shown
        _store_name(connection, member, member_name, member_shown, member.work_item)
    jobs.change(connection, first.id, retired_at=now())
    findings.close(connection, findings.c.family_id == first.id)
    request_relabelling(connection, replaced_by.family_id, first.id)


def _shown_after_rename(member: JobRecord, job: JobRecord, shown_name: str) -> str | None:
    """A member's name with the masks that it has, which the name alone may not call for.

    None if it is not shown as a step of the job, as after `reconcile`.
    """
    if not is_or_is_step_of(member.shown, job.shown):
        return None
    return after_rename(member.shown, job.shown, shown_name)


def _store_name(
    connection: Connection, job: JobRecord, name: str, shown_name: str, work_item: str | None
) -> None:
    """Change the row of one job or step, and its findings."""
    jobs.change(
        connection,
        job.id,
        key_hash=digest(name, work_item),
        name=name,
        shown_name=None if shown_name == name else shown_name,
        work_item=work_item,
    )
    request_relabelling(connection, job.family_id)
    _rewrite_advice(connection, job, renamed=jobs.get(connection, job.id))
    findings.close(
        connection,
        findings.c.job_id == job.id,
        findings.c.kind == findings.Kind.ALREADY_LOADED.value,
        findings.c.accepted_at.is_(None),
    )


def _rewrite_advice(connection: Connection, job: JobRecord, *, renamed: JobRecord) -> None:
    """Put the new name into the commands that the job's findings advise."""
    old_command = rf"(?<=etlmanage )(\w+ ){re.escape(job.arguments)}(?=[ ,.]|$)"
    for record in findings.where(connection, findings.c.job_id == job.id):
        move = re.sub(old_command, lambda match: match[1] + renamed.arguments, record.move)
        connection.execute(
            update(finding).where(findings.c.key_hash == record.key).values(move=move)
        )


def _rename_partitions(connection: Connection, old: str, new: str) -> None:
    for name in connection.scalars(select(partition.c.name).distinct()).all():
        renamed = after_rename(name, old, new)
        if renamed != name:
            of_that_name = update(partition).where(partition.c.name == name)
            connection.execute(of_that_name.values(name=renamed))


def _rename_awaited_jobs(
    connection: Connection, consumer: SourceRecord, old: str, new: str
) -> None:
    """Rename the job in a consumer's `wait_for`."""
    if awaited := json.loads(consumer.wait_for or "[]"):
        renamed = [after_rename(name, old, new) for name in awaited]
        waits.store_names(connection, consumer.id, renamed)
