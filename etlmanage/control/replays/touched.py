"""What a replay, a retraction or a reset concerns besides the increments that were selected."""

from __future__ import annotations

from dataclasses import field

from sqlalchemy import Connection

from etlmanage.ledger import increments, jobs
from etlmanage.ledger.redo import replays
from etlmanage.ledger.redo.consumers import consumers_of
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, JobRecord, SourceRecord

Records = list[IncrementRecord]


@frozen
class Touched:
    """What a replay or retraction concerns, with each record as it was before."""

    selected: list[IncrementRecord]
    """What was asked for, and the runs around a selected step, through which it is reached."""
    backfill: list[IncrementRecord] = field(default_factory=list)
    """New windows before the first. In a dry run their id is 0."""
    later: list[IncrementRecord] = field(default_factory=list)
    """The later increments that are replayed too, because the job upserts."""
    consumers: list[IncrementRecord] = field(default_factory=list)
    """The increments of other jobs that follow in their next runs, at any depth."""
    sources: list[SourceRecord] = field(default_factory=list)
    """The sources that a reset concerns, or the mirrors that a replay loads afresh."""
    repeaters: list[JobRecord] = field(default_factory=list)
    """Consumers that do not follow a reset, and so take all of the input a second time."""
    jobs: dict[int, JobRecord] = field(default_factory=dict)
    """By `job_id`: how each job clears (`clearing`, `tables`)."""
    refusal: str | None = None
    """In a dry run: why the request would be refused without `allow_shrink`."""


def jobs_of(connection: Connection, records: Records) -> dict[int, JobRecord]:
    """Read the jobs and steps that the increments belong to, by id."""
    job_ids = {record.job_id for record in records}
    return {id: jobs.get(connection, id) for id in job_ids}


def of_upserting_jobs(connection: Connection, records: Records) -> Records:
    """Keep only the increments whose job upserts."""
    owners = jobs_of(connection, records)
    return [record for record in records if owners[record.job_id].upserts]


def encloses(run: IncrementRecord, step: IncrementRecord) -> bool:
    """Whether `step` is the increment of a step inside the run or step that `run` stands for."""
    is_same_work = run.piece.scope_id is not None and run.piece.scope_id == step.piece.scope_id
    return is_same_work and step.job.startswith(f"{run.job}/")


def find_enclosing_runs(connection: Connection, records: Records) -> Records:
    """Find the increments of the runs and steps around these: only they can reach a step."""
    selected_ids = {record.id for record in records}
    owners = jobs_of(connection, records)
    scopes = {(owners[record.job_id].family_id, record.piece.scope_id) for record in records}
    enclosing = []
    for family_id, scope_id in scopes:
        if scope_id is None:
            continue
        for run in increments.in_scope(connection, family_id, scope_id):
            if run.id in selected_ids or run.is_loading:
                continue
            if any(encloses(run, record) for record in records):
                enclosing.append(run)
    return enclosing


def find_consumers(connection: Connection, records: Records, *, is_replay: bool) -> Records:
    """Find the increments that were made from these, those made from them, and so on.

    In a replay, a consumer that upserts also replays its later increments.
    """
    following: Records = []
    visited_ids = {record.id for record in records}
    level = records
    while level:
        consumer_ids: set[int] = set()
        for batch in batches(record.id for record in level):
            consumer_ids.update(consumers_of(connection, batch))
        level = list(increments.by_ids(connection, sorted(consumer_ids - visited_ids)))
        if is_replay:
            later = replays.later_than(connection, of_upserting_jobs(connection, level))
            level += [record for record in later if record.id not in visited_ids]
        visited_ids.update(record.id for record in level)
        following += level
    return following
