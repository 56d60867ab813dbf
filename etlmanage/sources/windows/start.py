"""Where a source's windows begin. The first run fixes that, and an earlier start is a backfill."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import SourceError
from etlmanage.ledger import increments, sources
from etlmanage.ledger.redo import backfills
from etlmanage.ledger.redo.backfills import Range
from etlmanage.ledger.rows import read_bound
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.records import Bound, SourceRecord, bound_text


def begin_source(
    connection: Connection,
    ledger: RunLedger,
    source_id: int,
    *,
    start: Any,
    settings: Mapping[str, Any],
) -> SourceRecord:
    """Put the script's start and settings into the source's row, and return that row."""
    record: Any = sources.get(connection, source_id, lock=True)
    bounds: dict[str, Bound] = {}
    if record.start is None or start < record.start:
        if not increments.has_any(connection, record):
            bounds = {"start": start, "frontier": start}
        elif record.script_start and start < read_bound(record.script_start):
            source = replace(record, **settings)
            added = Range(job=ledger.job, source=source, start=start, end=record.start)
            _queue_backfill(connection, added, run_id=ledger.id)
            bounds = {"start": start}
    sources.change(connection, source_id, **bounds, **settings)
    return sources.get(connection, source_id)


def _queue_backfill(connection: Connection, added: Range, run_id: int) -> None:
    """Queue the windows of the range, unless some lie behind a mark that an operator has set."""
    if about_mark := backfills.warning_if_behind_mark(
        connection, backfills.missing(connection, added)
    ):
        job_and_source = added.job.arguments_with_source(added.source.name)
        raise SourceError(
            f"The script's start has moved back, which is a backfill. {about_mark} Undo the change "
            f"or, if they are not there: etlmanage replay {job_and_source} "
            f"--from {bound_text(added.start)} --to {bound_text(added.end)} --keep-rows"
        )
    backfills.add(connection, added, f"instance {run_id}", "The script's start has moved back.")
