"""Inputs that are not there, so that a job succeeds with nothing, run after run."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import Connection

from etlmanage.ledger import jobs, sources
from etlmanage.model.batches import batches
from etlmanage.model.records import JobRecord, SourceRecord
from etlmanage.model.wording import nearest
from etlmanage.secrets.masking import shown


@dataclass(frozen=True)
class MissingInput:
    source_id: int
    asked_by: int
    """The last instance that asked for it."""
    text: str
    move: str


def missing_inputs(connection: Connection) -> dict[int, list[MissingInput]]:
    """By job, with those of its steps."""
    c = sources.c
    may_lack = c.upstream_job.is_not(None) | c.missing_folder.is_not(None)
    asked = sources.where(connection, c.asked_by.is_not(None), may_lack)
    known = {one.id: one for one in jobs.where(connection)} if asked else {}
    by_name: dict[str, list[JobRecord]] = defaultdict(list)
    for job in known.values():
        by_name[job.name].append(job)
    found: dict[int, list[MissingInput]] = defaultdict(list)
    for one in asked:
        words = _folder(one) or _upstream(connection, one, by_name, known) or _awaited(one, by_name)
        if words and one.asked_by:
            missing = MissingInput(one.id, one.asked_by, *map(shown, words))
            found[known[one.job_id].family_id].append(missing)
    return found


def _folder(source: SourceRecord) -> tuple[str, str] | None:
    if source.missing_folder is None:
        return None
    hint = f" Did you mean {source.nearest_folder!r}?" if source.nearest_folder else ""
    folder = source.missing_folder
    return (
        f"Source {source.name!r} reads the folder {folder}, which is not there.{hint}",
        "Correct the pattern, or create or mount the folder, then run the job again.",
    )


def _awaited(source: SourceRecord, by_name: dict[str, list[JobRecord]]) -> tuple[str, str] | None:
    for name in json.loads(source.wait_for or "[]"):
        if all(one.retired_at for one in by_name.get(name, [])):
            others = (one for one in by_name if one != name)
            return (
                f"It waits for the job {name!r}, which is retired or has never run."
                + nearest(name, others),
                "Correct wait_for=, or run that job.",
            )
    return None


def _upstream(
    connection: Connection,
    source: SourceRecord,
    by_name: dict[str, list[JobRecord]],
    known: dict[int, JobRecord],
) -> tuple[str, str] | None:
    name, item, wanted = str(source.upstream_job), source.upstream_work_item, source.upstream_source
    correct = "Correct the upstream() call, or run that job."
    named = by_name.get(name, [])
    producers = [one for one in named if item in (None, one.work_item)]

    def nearest_job() -> str:
        others = (one for one in known.values() if one.id != source.job_id and not one.retired_at)
        return nearest(name, (one.shown for one in others))

    if not named:
        return f"It consumes the job {name!r}, which has never run.{nearest_job()}", correct
    if not producers:
        hint = nearest(str(item), (one.work_item or "" for one in named))
        return f"It consumes the work item {item!r} of {name}, which has never run.{hint}", correct
    if all(one.retired_at or known[one.family_id].retired_at for one in producers):
        family = known[producers[0].family_id]  # a step is retired with its job
        return (
            f"It consumes the job {name!r}, which is retired.{nearest_job()}",
            f"Name its successor in upstream(), or: etlmanage retire {family.arguments} --undo",
        )
    if wanted is not None:
        ids = (one.id for one in jobs.with_steps(connection, name) if item in (None, one.work_item))
        mine = (sources.where(connection, sources.c.job_id.in_(some)) for some in batches(ids))
        if wanted not in (names := {one.name for some in mine for one in some}):
            hint = nearest(wanted, names)
            return f"It consumes the source {wanted!r} of {name}, which has none.{hint}", correct
    return None
