"""Windows before a source's first, and the stretches that a mark has passed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs, moves, requests, sources
from etlmanage.ledger.increments import c
from etlmanage.model import times
from etlmanage.model.records import (
    Action,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    SourceRecord,
    bound_text,
)

MAX_WINDOWS = 100_000


class Range(NamedTuple):
    job: JobRecord
    source: SourceRecord
    start: Any
    end: Any


def missing(connection: Connection, chosen: Range) -> list[IncrementRecord]:
    """The windows that the range lacks before the source's start. Their id is 0."""
    job, source = chosen.job, chosen.source
    if source.start is None:
        return []
    existing = increments.overlapping(connection, source.id, chosen.start, chosen.end)
    covered = [(one.start, one.end) for one in existing]
    holes = times.uncovered(chosen.start, min(chosen.end, source.start), covered)
    pieces = list(
        islice((one for hole in holes for one in sources.cut(source, *hole)), MAX_WINDOWS + 1)
    )
    if len(pieces) > MAX_WINDOWS:
        raise UsageError(
            f"This backfill has more than {MAX_WINDOWS:,} windows. Queue a shorter range at a time."
        )
    queued = {"id": 0, "epoch": 0, "status": IncrementStatus.QUEUED, "attempts": 0}
    return [moves.blank(job, source, piece, **queued) for piece in pieces]


def add(
    connection: Connection, chosen: Range, by: str, reason: str | None
) -> list[IncrementRecord]:
    """Queue what is missing, under a lock so that no window is added twice."""
    source = sources.get(connection, chosen.source.id, lock=True)
    added = [
        replace(one, id=moves.add_backfill(connection, chosen.job, source.id, one.piece, reason))
        for one in missing(connection, chosen._replace(source=source))
    ]
    requests.about(connection, added, "backfill", by, reason)
    if added:
        sources.look_again(connection, source.job_id, source.name)
    return added


def waiting(connection: Connection, of: SourceRecord) -> list[IncrementRecord]:
    """The windows that were added, and that no run has tried."""
    mine = (c.family_id == jobs.get(connection, of.job_id).family_id, c.source_id == of.id)
    untried = (c.action == Action.REPLAY.value, c.attempts == 0, ~c.keep_rows, increments.OPEN)
    return [one for one in increments.where(connection, *mine, *untried) if one.is_open]


def behind_mark(connection: Connection, records: Iterable[IncrementRecord]) -> str | None:
    """A sentence, if one of these was never loaded, and lies at or before a mark that was set."""
    unloaded = [
        one
        for one in records
        if one.start is not None and (not one.id or one.progress.evidence.is_marked)
    ]
    for source_id, job_id in {(one.source_id, one.job_id) for one in unloaded}:
        mine = (c.job_id == job_id, c.source_id == source_id)
        if marks := increments.where(connection, *mine, c.evidence.contains('"is_marked"')):
            return (
                f"The mark of {marks[-1].source!r} was set to {bound_text(marks[-1].end)} by hand, "
                "so rows before that may be in the target under no id, and would be loaded twice."
            )
    return None
