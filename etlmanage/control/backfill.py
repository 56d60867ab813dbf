"""Windows that are added to the ledger by an operator, not handed out by a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from sqlalchemy import Connection

from etlmanage import windows
from etlmanage.control.selection import Range
from etlmanage.errors import UsageError
from etlmanage.increment import replays
from etlmanage.instance import process
from etlmanage.records import IncrementRecord, IncrementStatus, Piece, SourceKind, SourceRecord
from etlmanage.store import ledger, moves, sources

MAX_WINDOWS = 100_000


def cut(source: SourceRecord, start: Any, end: Any) -> Iterator[Piece]:
    """New windows over a stretch, of the size that the source last had."""
    cuts: Iterator[tuple[Any, Any]]
    if source.kind is SourceKind.OFFSET:
        cuts = windows.cut_offsets(start, end, int(source.size) if source.size else None)
    else:
        size = windows.parse_size(source.size) if source.size else None
        cuts = windows.cut_time(start, end, size, windows.parse_zone(source.timezone))
    return (Piece(start=start, end=end) for start, end in cuts)


def missing(connection: Connection, chosen: Range) -> list[IncrementRecord]:
    """The windows that the range lacks before the source's start. Their id is 0."""
    job, source = chosen.job, chosen.source
    if source.start is None:
        return []
    existing = ledger.overlapping(connection, source.id, chosen.start, chosen.end)
    covered = [(one.start, one.end) for one in existing]
    holes = windows.uncovered(chosen.start, min(chosen.end, source.start), covered)
    pieces = list(islice((one for hole in holes for one in cut(source, *hole)), MAX_WINDOWS + 1))
    if len(pieces) > MAX_WINDOWS:
        raise UsageError(
            f"This backfill has more than {MAX_WINDOWS:,} windows. Queue a shorter range at a time."
        )
    return [
        IncrementRecord(
            id=0,
            epoch=0,
            job_id=job.id,
            job=job.name,
            work_item=job.work_item,
            source_id=source.id,
            source=source.name,
            piece=piece,
            status=IncrementStatus.QUEUED,
            attempts=0,
        )
        for piece in pieces
    ]


def add(connection: Connection, chosen: Range, reason: str | None) -> list[IncrementRecord]:
    """Queue what is missing, under a lock so that two operators cannot add a window twice."""
    source = sources.get(connection, chosen.source.id, lock=True)
    added = [
        replace(one, id=moves.add_backfill(connection, chosen.job, source.id, one.piece, reason))
        for one in missing(connection, replace(chosen, source=source))
    ]
    replays.note(connection, added, "backfill", process.actor(), reason)
    return added
