"""Inputs that are not there, so that a job succeeds with nothing, run after run."""

from __future__ import annotations

import json
from collections import defaultdict

from sqlalchemy import Connection

from etlmanage.ledger import jobs, sources
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import JobRecord, SourceRecord
from etlmanage.model.wording import did_you_mean
from etlmanage.secrets.masking import shown

_TextAndMove = tuple[str, str]
_CORRECT_UPSTREAM = "Correct the upstream() call, or run that job."


@frozen
class MissingInput:
    source_id: int
    asked_by: int
    """The last instance that asked for it."""
    text: str
    move: str


class _KnownJobs:
    """All jobs and steps. A name has one record for each work item."""

    def __init__(self, records: list[JobRecord]) -> None:
        self.by_id = {job.id: job for job in records}
        self.by_name: dict[str, list[JobRecord]] = {}
        for job in records:
            self.by_name.setdefault(job.name, []).append(job)

    def is_retired(self, job: JobRecord) -> bool:
        """A step is retired with its job."""
        return bool(job.retired_at or self.by_id[job.family_id].retired_at)

    def suggestion(self, name: str, consumer_id: int) -> str:
        """A sentence that suggests the job which a consumer may have meant, or ""."""
        others = (job for job in self.by_id.values() if job.id != consumer_id)
        return did_you_mean(name, (job.shown for job in others if not job.retired_at))


def missing_inputs(connection: Connection) -> dict[int, list[MissingInput]]:
    """Find the missing inputs of each job, with those of its steps."""
    c = sources.c
    may_be_missing = c.upstream_job.is_not(None) | c.missing_folder.is_not(None)
    candidates = sources.where(connection, c.asked_by.is_not(None), may_be_missing)
    if not candidates:
        return {}
    known = _KnownJobs(jobs.where(connection))
    by_job = defaultdict(list)
    for source in candidates:
        text_and_move = (
            _missing_folder(source)
            or _missing_upstream(connection, source, known)
            or _missing_awaited_job(source, known)
        )
        if text_and_move and source.asked_by:
            text, move = text_and_move
            missing = MissingInput(
                source_id=source.id, asked_by=source.asked_by, text=shown(text), move=shown(move)
            )
            by_job[known.by_id[source.job_id].family_id].append(missing)
    return by_job


def _missing_folder(source: SourceRecord) -> _TextAndMove | None:
    folder = source.missing_folder
    if folder is None:
        return None
    hint = f" Did you mean {source.nearest_folder!r}?" if source.nearest_folder else ""
    return (
        f"Source {source.name!r} reads the folder {folder}, which is not there.{hint}",
        "Correct the pattern, or create or mount the folder, then run the job again.",
    )


def _missing_upstream(
    connection: Connection, source: SourceRecord, known: _KnownJobs
) -> _TextAndMove | None:
    name = str(source.upstream_job)
    work_item = source.upstream_work_item
    named = known.by_name.get(name, [])
    if not named:
        hint = known.suggestion(name, source.job_id)
        return f"It consumes the job {name!r}, which has never run.{hint}", _CORRECT_UPSTREAM

    producers = [job for job in named if work_item in (None, job.work_item)]
    if not producers:
        hint = did_you_mean(str(work_item), (job.work_item or "" for job in named))
        text = f"It consumes the work item {work_item!r} of {name}, which has never run.{hint}"
        return text, _CORRECT_UPSTREAM

    if all(known.is_retired(job) for job in producers):
        hint = known.suggestion(name, source.job_id)
        family = known.by_id[producers[0].family_id]
        return (
            f"It consumes the job {name!r}, which is retired.{hint}",
            f"Name its successor in upstream(), or: etlmanage retire {family.arguments} --undo",
        )

    wanted = source.upstream_source
    if wanted is not None:
        source_names = _source_names(connection, name, work_item)
        if wanted not in source_names:
            hint = did_you_mean(wanted, source_names)
            text = f"It consumes the source {wanted!r} of {name}, which has none.{hint}"
            return text, _CORRECT_UPSTREAM
    return None


def _source_names(connection: Connection, job_name: str, work_item: str | None) -> set[str]:
    """The names of the sources of a job and its steps, for one work item or for all."""
    family = jobs.with_steps(connection, job_name)
    job_ids = [job.id for job in family if work_item in (None, job.work_item)]
    names: set[str] = set()
    for batch in batches(job_ids):
        records = sources.where(connection, sources.c.job_id.in_(batch))
        names.update(source.name for source in records)
    return names


def _missing_awaited_job(source: SourceRecord, known: _KnownJobs) -> _TextAndMove | None:
    for name in json.loads(source.wait_for or "[]"):
        if all(job.retired_at for job in known.by_name.get(name, [])):
            hint = did_you_mean(name, (other for other in known.by_name if other != name))
            return (
                f"It waits for the job {name!r}, which is retired or has never run.{hint}",
                "Correct wait_for=, or run that job.",
            )
    return None
