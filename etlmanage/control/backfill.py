"""Windows that are added to the ledger by an operator, not handed out by a run."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from sqlalchemy import Connection

from etlmanage import process, windows
from etlmanage.control.selection import Range
from etlmanage.errors import UsageError
from etlmanage.ledger import increments, moves, requests, sources
from etlmanage.records import IncrementRecord, IncrementStatus

MAX_WINDOWS = 100_000


def missing(connection: Connection, chosen: Range) -> list[IncrementRecord]:
    """The windows that the range lacks before the source's start. Their id is 0."""
    job, source = chosen.job, chosen.source
    if source.start is None:
        return []
    existing = increments.overlapping(connection, source.id, chosen.start, chosen.end)
    covered = [(one.start, one.end) for one in existing]
    holes = windows.uncovered(chosen.start, min(chosen.end, source.start), covered)
    pieces = list(
        islice((one for hole in holes for one in sources.cut(source, *hole)), MAX_WINDOWS + 1)
    )
    if len(pieces) > MAX_WINDOWS:
        raise UsageError(
            f"This backfill has more than {MAX_WINDOWS:,} windows. Queue a shorter range at a time."
        )
    queued = {"id": 0, "epoch": 0, "status": IncrementStatus.QUEUED, "attempts": 0}
    return [moves.blank(job, source, piece, **queued) for piece in pieces]


def add(connection: Connection, chosen: Range, reason: str | None) -> list[IncrementRecord]:
    """Queue what is missing, under a lock so that two operators cannot add a window twice."""
    source = sources.get(connection, chosen.source.id, lock=True)
    added = [
        replace(one, id=moves.add_backfill(connection, chosen.job, source.id, one.piece, reason))
        for one in missing(connection, replace(chosen, source=source))
    ]
    requests.about(connection, added, "backfill", process.actor(), reason)
    return added
