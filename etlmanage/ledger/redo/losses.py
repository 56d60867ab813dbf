"""What a replay or a reset would drop for good, because the source no longer has it."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.ledger import increments
from etlmanage.model.records import Clearing, IncrementRecord, JobRecord, SourceRecord


def by_replay(job: JobRecord, record: IncrementRecord) -> int:
    """Keyed rows stay where they are. Rows that a script has upserted may have moved on."""
    return by_reset(job, record) if job.clears_to_replay and not job.upserts else 0


def by_reset(job: JobRecord, record: IncrementRecord, rows_now: int | None = None) -> int:
    """`rows_now` is a count that the ledger may not have."""
    left = record.progress.evidence.target_rows
    has_left_none = left and not any(left.values()) and job.clearing is Clearing.TABLES
    if has_left_none or record.retracted:
        return 0
    gone = record.rows_gone(rows_now)
    return gone if job.clears_to_replay else max(gone - taken_over(job, record), 0)


def taken_over(job: JobRecord, record: IncrementRecord) -> int:
    """How many of the source's rows that it had counted the job has since moved or deleted."""
    tables, left = job.keyed_tables, record.progress.evidence.target_rows or {}
    taken = record.rows_taken  # from all tables together
    if record.lookback_us:  # the next window takes over a stretch that this one does not count
        stood_for = (record.source_rows or 0) + record.rows_kept
        taken -= sum(max(left.get(table.lower(), 0) - stood_for, 0) for table in tables)
    return max(taken, 0) // max(len(tables), 1)


def any_by_replay(connection: Connection, job: JobRecord, source: SourceRecord) -> bool:
    """Whether a replay of all of the source would be refused."""
    if not job.clears_to_replay or job.upserts:
        return False
    c = increments.c
    may_have_lost = c.lowest_rows.is_not(None) | (c.rows_kept > 0) | (c.rows_moved > 0)
    ids = increments.ids_of(connection, source, may_have_lost)
    return any(by_replay(job, record) for record in increments.by_ids(connection, ids))
