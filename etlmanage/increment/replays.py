"""Queueing replays and retractions: by an operator's command, or because an input has changed."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import groupby

from sqlalchemy import Connection

from etlmanage.increment import recovery
from etlmanage.records import Action, IncrementRecord, IncrementStatus
from etlmanage.store import ledger, moves, requests

log = logging.getLogger("etlmanage")


def after(connection: Connection, records: Sequence[IncrementRecord]) -> list[IncrementRecord]:
    """The other increments of the same sources, from the oldest of `records` on."""
    chosen = {record.id for record in records}
    oldest = {
        (one.job_id, one.source_id): one for one in sorted(records, key=ledger.age, reverse=True)
    }
    later = (one for record in oldest.values() for one in ledger.after(connection, record))
    return [one for one in later if one.id not in chosen]


def later_than(connection: Connection, records: Sequence[IncrementRecord]) -> list[IncrementRecord]:
    """What a job that upserts replays after `records`, or the old values would win."""
    loaded = (IncrementStatus.DONE, IncrementStatus.RUNNING)
    return [one for one in after(connection, records) if one.status in loaded]


def queue(
    connection: Connection,
    records: Sequence[IncrementRecord],
    action: Action,
    by: str,
    reason: str | None,
    *,
    allow_shrink: bool = False,
    keep_rows: bool = False,
    upstream_seen: int | None = None,
) -> list[IncrementRecord]:
    """Returns those that were queued: not any that an attempt has claimed since it was read."""
    queued = [
        record
        for record in records
        if moves.queue(
            connection,
            record,
            action,
            reason,
            allow_shrink=allow_shrink,
            keep_rows=keep_rows,
            upstream_seen=upstream_seen,
        )
    ]
    note(connection, queued, action.value, by, reason)
    return queued


def note(
    connection: Connection,
    records: Sequence[IncrementRecord],
    action: str,
    by: str,
    reason: str | None,
) -> None:
    for job_id, group in groupby(records, key=lambda record: record.job_id):
        requests.add(
            connection, job_id, action, by, reason, increment_ids=[record.id for record in group]
        )


def drop_unreached(connection: Connection, family_id: int, scope_id: int, by: str) -> None:
    """Once a replayed run has succeeded, drop the replays of steps that it no longer has."""
    left = [
        one
        for one in ledger.in_scope(connection, family_id, scope_id)
        if one.is_open and one.action is Action.REPLAY
    ]
    reason = "The job's replay succeeded without running this step."
    for one in left:
        log.warning("%s of %s keeps its old output. %s", one.label, one.job, reason)
        recovery.skip(connection, one, reason)
    note(connection, left, "cancel", by, reason)
