"""Bringing a job's sources in line with the receipts: their names, settings and windows."""

from __future__ import annotations

from itertools import islice, pairwise
from typing import Any

from sqlalchemy import Connection, update

from etlmanage.control.reconcile import mismatches
from etlmanage.control.reconcile.increments import FOUND_UNFINISHED
from etlmanage.ledger import increments, moves, new_increments, renames, sources
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.schema import tables
from etlmanage.model import times
from etlmanage.model.records import JobRecord, Piece, Receipt, SourceKind, SourceRecord

_MAX_GAP = 10_000
"""A gap of more windows than this was one wide window, over an empty stretch of ids."""


def restore_source_names(connection: Connection, receipts: list[Receipt]) -> None:
    """Name each source as its receipts do, for a ledger from before it was renamed or reset."""
    receipts_by_id = {receipt.increment_id: receipt for receipt in receipts}
    labelled_by_id: dict[int, SourceRecord] = {}
    for record in increments.by_ids(connection, receipts_by_id):
        receipt = receipts_by_id[record.id]
        label = receipt.label
        is_same_work = Difference.OTHER_WORK not in compare(record, receipt, by_name=False)
        is_same_job = (label.job, label.work_item) == (record.job, record.work_item)
        if is_same_work and is_same_job and record.source_id and label.source:
            labelled_by_id[record.source_id] = label.source
    for source_id, labelled in sorted(labelled_by_id.items()):
        source = sources.get(connection, source_id)
        if not sources.find(connection, source.job_id, labelled.name):
            waiting_reset = None if labelled.was_named else source.reset
            renames.rename_source(
                connection, source, labelled.name, was_named=labelled.was_named, reset=waiting_reset
            )


def find_or_create_source(
    connection: Connection, job: JobRecord, labelled: SourceRecord, *, family: JobRecord
) -> SourceRecord:
    """Return the ledger's row for the source in a receipt's label, and give it that start."""
    source = sources.create(
        connection,
        job.id,
        labelled.name,
        labelled.kind,
        tracked_by=labelled.tracked_by,
        timezone=labelled.timezone,
        size=labelled.size,
        was_named=labelled.was_named,
    )
    if source.kind is not labelled.kind:
        difference = f"different kinds of source under the name {labelled.name!r}"
        raise mismatches.diverged(family, difference)
    if labelled.start is not None:
        sources.change(connection, source.id, start=labelled.start)
    return source


def fill_gaps(connection: Connection, job: JobRecord, source_id: int, *, family: JobRecord) -> int:
    """Move the frontier past the last window, and queue those missing before it. Returns how many.

    A window that failed before its first commit left no receipt, only a gap.
    """
    source = sources.get(connection, source_id)
    windows = increments.where(
        connection, increments.c.job_id == job.id, increments.c.source_id == source.id
    )
    spans: list[Any] = sorted((window.start, window.end) for window in windows)
    if any(next_start < end for (_, end), (next_start, _) in pairwise(spans)):
        raise mismatches.diverged(family, f"different windows of {source.name!r}")
    bounds = [source.start, source.frontier, *(end for _, end in spans)]
    frontier = max(bound for bound in bounds if bound is not None)
    sources.change(connection, source.id, frontier=frontier)
    queued = 0
    for start, end in times.uncovered(source.start, frontier, spans):
        for piece in _cut_gap(source, start, end):
            values = {"status": moves.QUEUED, "reason": FOUND_UNFINISHED}
            new_increments.add(connection, job, source.id, piece, values, "open_since")
            queued += 1
    return queued


def _cut_gap(source: SourceRecord, start: Any, end: Any) -> list[Piece]:
    pieces = list(islice(sources.cut(source, start, end), _MAX_GAP + 1))
    return [Piece(start=start, end=end)] if len(pieces) > _MAX_GAP else pieces


def rescan_upstreams(connection: Connection) -> None:
    """Have every consumer go through its upstream job's increments from the first."""
    consumers = update(tables.source).where(tables.source.c.kind == SourceKind.UPSTREAM.value)
    connection.execute(consumers.values(scan_from=0, wait_for=None))
