"""Rows that an increment left in the target, and that someone other than its job has removed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from etlmanage.db.id_lists import among
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.ledger import Ledger
from etlmanage.model.batches import batches
from etlmanage.model.records import IncrementRecord, IncrementStatus, JobRecord, Receipt
from etlmanage.targets.base import Target, Unreadable
from etlmanage.targets.base_write import RowCounts
from etlmanage.targets.table_names import TableName


def removed_rows(
    ledger: Ledger, target: Target, ids: Collection[int], wait: float | None = None
) -> dict[int, RowCounts]:
    """Count the removed rows, by increment and table.

    An increment is left out if they cannot be counted: one of another target, one that is being
    loaded again, and one whose job upserts.
    """
    if not target.promises.receipts:
        return {}
    removed: dict[int, RowCounts] = {}
    for batch in batches(sorted(ids)):
        removed |= _removed_in_batch(ledger, target, batch, wait)
    return removed


def removed_after_reading(taken: IncrementRecord, generation: int | None, removed: int) -> int:
    """Count how many of the rows removed from an upstream increment its consumer had read.

    `taken` is the consumer's increment, and `generation` that of the upstream one.
    """
    if taken.piece.upstream_generation != generation:
        return removed
    removed_before_reading = taken.progress.evidence.input_removed
    return max(removed - removed_before_reading, 0)


def unexplained_losses(job: JobRecord, record: IncrementRecord, now: RowCounts) -> RowCounts:
    """Count, by table, the rows that an increment has lost beyond those that its job has taken."""
    rows_left = record.progress.evidence.target_rows or {}
    keyed = {name.lower() for name in job.keyed_tables}
    tables = now.keys() & rows_left.keys()
    # The rows taken are on record for all tables together. Most are from tables with keys.
    keyed_first = [*sorted(tables & keyed), *sorted(tables - keyed)]
    taken = record.rows_taken
    removed = {}
    for table in keyed_first:
        lost = max(rows_left[table] - now[table], 0)
        if lost > taken:
            removed[table] = lost - taken
        taken = max(taken - lost, 0)
    return removed


def with_rows_taken_in_receipts(
    ledger: Ledger, target: Target, ids: Collection[int], family_id: int, wait: float | None
) -> list[IncrementRecord]:
    """Read these increments, with the rows taken from them that so far only a receipt records.

    Such are the rows that this run's `delete_missing` has deleted.
    """
    takers = _in_doubt(ledger, family_id)
    records = {record.id: record for record in ledger.read(increments.listed, ids)}
    receipts = target.receipts([taker.id for taker in takers], wait) if takers else {}
    for taker in takers:
        if taker.id in receipts:
            for id, record in records.items():
                records[id] = _with_rows_taken_by(record, taker, receipts[taker.id])
    return list(records.values())


def _in_doubt(ledger: Ledger, family_id: int) -> list[IncrementRecord]:
    """Read the job's increments, of any work item, whose receipts may be ahead of the ledger."""
    name = ledger.read(jobs.get, family_id).name
    family_ids = [job.id for job in ledger.read(jobs.named, name)]
    is_of_job = among(increments.c.family_id, family_ids)
    return ledger.read(increments.where, is_of_job, increments.OPEN, increments.c.in_doubt)


def _with_rows_taken_by(
    record: IncrementRecord, taker: IncrementRecord, takers_receipt: Receipt
) -> IncrementRecord:
    """Add the rows that the taker's receipt says it took, beyond what the ledger says."""
    in_receipt = takers_receipt.progress.evidence.taken.get(record.id)
    if in_receipt is None or in_receipt.generation != record.generation:
        return record
    in_ledger = taker.progress.evidence.taken.get(record.id)
    rows_lost = record.rows_taken + in_receipt.since(in_ledger).rows
    return replace(record, rows_lost=rows_lost, lost_generation=record.generation)


def _removed_in_batch(
    ledger: Ledger, target: Target, ids: list[int], wait: float | None
) -> dict[int, RowCounts]:
    receipts = target.receipts(ids, wait)
    ids_by_job: dict[int, list[int]] = {}
    for record in ledger.read(increments.listed, receipts):
        ids_by_job.setdefault(record.job_id, []).append(record.id)

    removed: dict[int, RowCounts] = {}
    for job_id, own_ids in ids_by_job.items():
        job = ledger.read(jobs.get, job_id)
        if job.upserts:
            continue
        # Count before reading what was taken, so that a race raises no alarm.
        counts = _count_in_tables(target, job, own_ids)
        for record in with_rows_taken_in_receipts(ledger, target, own_ids, job.family_id, wait):
            is_as_counted = record.generation == receipts[record.id].generation
            if is_as_counted and record.status is not IncrementStatus.RUNNING:
                rows_now = {table: rows.get(record.id, 0) for table, rows in counts.items()}
                removed[record.id] = unexplained_losses(job, record, rows_now)
    return removed


def _count_in_tables(
    target: Target, job: JobRecord, ids: list[int]
) -> dict[str, Mapping[int, int]]:
    """Count the rows by table and increment.

    A table is left out if this role cannot read it, or if its name meant another table to the job.
    """
    counts = {}
    for name in job.table_names:
        table = TableName.parse(name)
        with suppress(Unreadable):
            rows = target.rows_by_increment(table, min(ids), max(ids))
            has_their_rows = any(id in rows for id in ids)
            if has_their_rows or (target.has_table(table) and not target.is_elsewhere(table, ids)):
                counts[name.lower()] = rows
    return counts
