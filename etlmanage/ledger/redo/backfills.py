"""Windows before a source's first, and the stretches that a mark has passed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs, new_increments, requests, sources
from etlmanage.ledger.schema.tables import increment
from etlmanage.model import times
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Action,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Piece,
    SourceRecord,
    bound_text,
)

MAX_WINDOWS = 100_000


@frozen
class Range:
    """The stretch `start <= x < end` of a job's source."""

    job: JobRecord
    source: SourceRecord
    start: Any
    end: Any


def missing(connection: Connection, chosen: Range) -> list[IncrementRecord]:
    """The windows that the range lacks before the source's start. Their id is 0."""
    source = chosen.source
    if source.start is None:
        return []
    existing = increments.overlapping(connection, source.id, chosen.start, chosen.end)
    covered = [(window.start, window.end) for window in existing]
    holes = times.uncovered(chosen.start, min(chosen.end, source.start), covered)
    return [
        new_increments.new_record(
            chosen.job, source, piece, id=0, epoch=0, status=IncrementStatus.QUEUED, attempts=0
        )
        for piece in _cut_into_windows(source, holes)
    ]


def _cut_into_windows(source: SourceRecord, holes: Iterable[tuple[Any, Any]]) -> list[Piece]:
    pieces = []
    for start, end in holes:
        for piece in sources.cut(source, start, end):
            pieces.append(piece)
            if len(pieces) > MAX_WINDOWS:
                raise UsageError(
                    f"This backfill has more than {MAX_WINDOWS:,} windows. Queue a shorter range "
                    "at a time."
                )
    return pieces


def add(
    connection: Connection, chosen: Range, by: str, reason: str | None
) -> list[IncrementRecord]:
    """Queue the missing windows, under a lock so that none is added twice."""
    source = sources.get(connection, chosen.source.id, lock=True)
    added = []
    for window in missing(connection, replace(chosen, source=source)):
        id = new_increments.add_backfill(connection, chosen.job, source.id, window.piece, reason)
        added.append(replace(window, id=id))
    requests.about(connection, added, "backfill", by, reason)
    if added:
        sources.check_as_new(connection, source.job_id, source.name)
    return added


def waiting(connection: Connection, source: SourceRecord) -> list[IncrementRecord]:
    """The windows that were added, and that no run has tried."""
    untried = increments.where(
        connection,
        increment.c.family_id == jobs.get(connection, source.job_id).family_id,
        increment.c.source_id == source.id,
        increment.c.action == Action.REPLAY.value,
        increment.c.attempts == 0,
        ~increment.c.keep_rows,
        increments.OPEN,
    )
    return [window for window in untried if window.is_open]


def warning_if_behind_mark(
    connection: Connection, records: Iterable[IncrementRecord]
) -> str | None:
    """A warning, if one of these was never loaded, and lies at or before a mark that was set."""
    never_loaded = filter(_is_window_never_loaded, records)
    for source_id, job_id in {(window.source_id, window.job_id) for window in never_loaded}:
        of_source = (increment.c.job_id == job_id, increment.c.source_id == source_id)
        if marked := increments.where(connection, *of_source, increments.IS_MARKED):
            last = marked[-1]
            return (
                f"The mark of {last.source!r} was set to {bound_text(last.end)} by hand, "
                "so rows before that may be in the target under no id, and would be loaded twice."
            )
    return None


def _is_window_never_loaded(record: IncrementRecord) -> bool:
    """Whether it is a window that is missing from the ledger, or that a mark has passed."""
    if record.start is None:
        return False
    return not record.id or record.progress.evidence.is_marked
