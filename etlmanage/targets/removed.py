"""Rows that an increment left in the target, and that someone other than its job has removed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from etlmanage.ledger import increments, jobs
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.rows import among
from etlmanage.model.batches import batches
from etlmanage.model.records import IncrementRecord, IncrementStatus, JobRecord
from etlmanage.targets.base import RowCounts, TableName, Target, Unreadable


def removed_rows(
    ledger: Ledger, target: Target, ids: Collection[int], wait: float | None = None
) -> dict[int, RowCounts]:
    """By increment and table. An increment is left out if that cannot be told.

    It cannot for one of another target, one that is being loaded again, and one whose job upserts.
    """
    found: dict[int, RowCounts] = {}
    for some in batches(sorted(ids)) if target.promises.receipts else ():
        found |= _removed(ledger, target, some, wait)
    return found


def removed_since(taken: IncrementRecord, generation: int | None, removed: int) -> int:
    """Of the rows removed from that load upstream, how many a consumer's increment had read."""
    is_same_load = taken.piece.upstream_generation == generation
    return max(removed - taken.progress.evidence.input_removed, 0) if is_same_load else removed


def with_untold_takings(
    ledger: Ledger, target: Target, ids: Collection[int], family_id: int, wait: float | None
) -> list[IncrementRecord]:
    """Their records, with what only a receipt says so far, such as this run's `delete_missing`."""
    c = increments.c
    name = ledger.read(jobs.get, family_id).name
    of_any_work_item = among(c.family_id, [job.id for job in ledger.read(jobs.named, name)])
    takers = ledger.read(increments.where, of_any_work_item, increments.OPEN, c.in_doubt)
    records = {record.id: record for record in ledger.read(increments.listed, ids)}
    receipts = target.receipts([taker.id for taker in takers], wait) if takers else {}
    for taker in takers:
        taken = receipts[taker.id].progress.evidence.taken if taker.id in receipts else {}
        for id, record in records.items():
            if (taking := taken.get(id)) and taking.generation == record.generation:
                untold = taking.since(taker.progress.evidence.taken.get(id))
                rows = record.rows_taken + untold.rows
                records[id] = replace(record, rows_lost=rows, lost_generation=record.generation)
    return list(records.values())


def _removed(
    ledger: Ledger, target: Target, ids: list[int], wait: float | None
) -> dict[int, RowCounts]:
    """The rows are counted before the takings are read, so that a race raises no alarm."""
    receipts = target.receipts(ids, wait)
    by_job: dict[int, list[int]] = {}
    for record in ledger.read(increments.listed, receipts):
        by_job.setdefault(record.job_id, []).append(record.id)
    found: dict[int, RowCounts] = {}
    for job_id, own in by_job.items():
        job = ledger.read(jobs.get, job_id)
        if job.upserts:
            continue
        counts = _count(target, job, own)
        for record in with_untold_takings(ledger, target, own, job.family_id, wait):
            is_as_counted = record.generation == receipts[record.id].generation
            if is_as_counted and record.status is not IncrementStatus.RUNNING:
                now = {table: rows.get(record.id, 0) for table, rows in counts.items()}
                found[record.id] = unexplained(job, record, now)
    return found


def _count(target: Target, job: JobRecord, ids: list[int]) -> dict[str, Mapping[int, int]]:
    """For each table that this role can read, and that means the same to it as to that job."""
    counts = {}
    for name in job.table_names:
        table = TableName.parse(name)
        with suppress(Unreadable):
            rows = target.rows_by_increment(table, min(ids), max(ids))
            is_found = any(id in rows for id in ids)
            if is_found or (target.has_table(table) and not target.is_elsewhere(table, ids)):
                counts[name.lower()] = rows
    return counts


def unexplained(job: JobRecord, record: IncrementRecord, now: RowCounts) -> RowCounts:
    """By table, the rows that it has fewer than it left, beyond those that its job has taken."""
    left, taken = record.progress.evidence.target_rows or {}, record.rows_taken
    keyed = {name.lower() for name in job.keyed_tables}
    removed = {}
    # The takings are on record for all tables together. Most are from those with keys.
    for table in sorted(now.keys() & left.keys(), key=lambda name: (name not in keyed, name)):
        fewer = max(left[table] - now[table], 0)
        if fewer > taken:
            removed[table] = fewer - taken
        taken = max(taken - fewer, 0)
    return removed
