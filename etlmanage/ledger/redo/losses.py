"""What a replay or a reset would drop for good, because the source no longer has it."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.ledger import increments
from etlmanage.model.records import Clearing, IncrementRecord, JobRecord, SourceRecord


def by_replay(job: JobRecord, record: IncrementRecord) -> int:
    """How many rows a replay of this increment would drop for good."""
    return by_reset(job, record) if _can_lose_by_replay(job) else 0


def _can_lose_by_replay(job: JobRecord) -> bool:
    # Keyed rows stay where they are. Rows that a script has upserted may have moved on.
    return job.clears_to_replay and not job.upserts


def by_reset(job: JobRecord, record: IncrementRecord, rows_now: int | None = None) -> int:
    """How many of this increment's rows a reset would drop for good.

    `rows_now` is a count in the source that the ledger may not have.
    """
    rows_by_table = record.progress.evidence.target_rows
    has_written_nothing = rows_by_table and not any(rows_by_table.values())
    if record.retracted or (has_written_nothing and job.clearing is Clearing.TABLES):
        return 0
    rows_gone = record.rows_gone(rows_now)
    if job.clears_to_replay:
        return rows_gone
    return max(rows_gone - taken_over(job, record), 0)


def taken_over(job: JobRecord, record: IncrementRecord) -> int:
    """How many of the source's rows that it had counted the job has since moved or deleted."""
    tables = job.keyed_tables
    taken = record.rows_taken  # from all tables together
    if record.lookback_us:  # the next window takes over a stretch that this one does not count
        rows_by_table = record.progress.evidence.target_rows or {}
        counted = (record.source_rows or 0) + record.rows_kept
        for table in tables:
            taken -= max(rows_by_table.get(table.lower(), 0) - counted, 0)
    return max(taken, 0) // max(len(tables), 1)


def any_by_replay(connection: Connection, job: JobRecord, source: SourceRecord) -> bool:
    """Whether a replay of all of the source would drop rows for good, and so be refused."""
    if not _can_lose_by_replay(job):
        return False
    c = increments.c
    may_have_lost = c.lowest_rows.is_not(None) | (c.rows_kept > 0) | (c.rows_moved > 0)
    ids = increments.ids_of(connection, source, may_have_lost)
    return any(by_replay(job, record) for record in increments.by_ids(connection, ids))
