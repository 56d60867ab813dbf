"""Queueing and dropping replays and retractions, and skipping: for an operator or for a run."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from etlmanage.ledger import increments, moves, requests
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Receipt,
    RedoRequest,
)

log = logging.getLogger("etlmanage")

FOLLOWS = RedoRequest(
    cause=Cause.FOLLOWS,
    reason="Follows the replay of an earlier increment, because the job upserts.",
)
_REASONS_FOR_STALE = {
    Cause.LOST_ROWS: "Rows of its input were updated or deleted.",
    Cause.AWAITED: "A window that it had waited for was loaded again.",
    Cause.UNCOVERED: "A row is gone that had overwritten one of its own.",
}


@frozen
class Due:
    """A finished increment whose input has changed since."""

    record: IncrementRecord
    request: RedoRequest


def queue(
    connection: Connection, records: Iterable[IncrementRecord], request: RedoRequest, by: str
) -> list[IncrementRecord]:
    """Queue the increments and return them, but for any that an attempt has claimed meanwhile."""
    queued = [record for record in records if moves.queue(connection, record, request)]
    requests.about(connection, queued, request.action.value, by, request.reason)
    return queued


def queue_due(connection: Connection, dues: list[Due], by: int, *, upserts: bool) -> set[int]:
    """Queue what is due, for the instance `by`, and return the ids.

    In a job that upserts, the later increments follow, and their ids are returned too.
    """
    requester = f"instance {by}"
    for due in dues:
        queue(connection, [due.record], due.request, requester)
    ids = {due.record.id for due in dues}
    if upserts:
        replayed = [due.record for due in dues if due.request.action is Action.REPLAY]
        later = later_than(connection, replayed)
        queue(connection, later, FOLLOWS, requester)
        ids.update(record.id for record in later)
    return ids


def queue_stale(
    connection: Connection, ids: Iterable[int], by: int, *, upserts: bool, follows: bool
) -> set[int]:
    """Queue the replays of the increments that are marked stale, and return their ids.

    One that is running or still loading stays stale, for a later run. `follows` is False where
    the source ignores replays.
    """
    stale = []
    for id in ids:
        record = increments.get(connection, id, lock=True)
        if record is None or not record.stale:
            continue
        if not record.is_loading and record.status is not IncrementStatus.RUNNING:
            stale.append(record)

    dues = []
    for record in stale:
        must_be_redone = follows or record.stale is Cause.UNCOVERED
        if must_be_redone and not _is_unwanted(record):
            dues.append(Due(record=record, request=_request_for_stale(record)))
    queued_ids = queue_due(connection, dues, by, upserts=upserts)
    for record in stale:
        moves.clear_stale(connection, record)
    return queued_ids


def _is_unwanted(record: IncrementRecord) -> bool:
    """Whether it is skipped, or waits to be retracted."""
    if record.is_open:
        return record.action is Action.RETRACT
    return record.status is IncrementStatus.SKIPPED


def _request_for_stale(record: IncrementRecord) -> RedoRequest:
    assert record.stale
    may_shrink_already = record.is_open and record.allow_shrink
    return RedoRequest(
        cause=None if record.is_asked_for else record.stale,
        reason=_REASONS_FOR_STALE[record.stale],
        allow_shrink=record.stale is Cause.LOST_ROWS or may_shrink_already,
    )


def cancel(
    connection: Connection, records: Sequence[IncrementRecord], by: str, reason: str | None
) -> bool:
    """Withdraw waiting replays. False if an attempt has claimed one since it was read."""
    cancelled = [record for record in records if moves.put_back(connection, record)]
    requests.about(connection, cancelled, "cancel", by, reason)
    return len(cancelled) == len(records)


def withdraw(connection: Connection, record: IncrementRecord, by: int, reason: str) -> None:
    """For a run: drop a replay that nobody has asked for, with those that only followed it."""
    waiting = increments.claimable(connection, record.family_id, record.source_id)
    others = [other for other in waiting if other.id != record.id and not other.is_loading]
    withdrawn = [record]
    if all(other.cause is Cause.FOLLOWS for other in others):
        withdrawn += others
    cancel(connection, withdrawn, f"instance {by}", reason)


def skip(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    """Give up a load; drop a replay, unless cleanup= may already have taken the old output away."""
    if record.action is Action.LOAD or increments.may_be_cleaned_up(connection, record):
        return moves.skip(connection, record, reason)
    return moves.put_back(connection, record)


def skip_if_open(connection: Connection, id: int, reason: str) -> IncrementRecord | None:
    """Skip the increment if it is open, and return it as it is afterwards."""
    record = increments.get(connection, id, lock=True)
    if record and record.is_open:
        skip(connection, record, reason)
    return increments.get(connection, id)


def after(connection: Connection, records: Sequence[IncrementRecord]) -> list[IncrementRecord]:
    """The other increments of the same sources, from the oldest of `records` on."""
    oldest_by_source = {}
    for record in sorted(records, key=increments.age, reverse=True):
        oldest_by_source[record.job_id, record.source_id] = record
    later = []
    for oldest in oldest_by_source.values():
        later += increments.after(connection, oldest)
    given_ids = {record.id for record in records}
    return [record for record in later if record.id not in given_ids]


def later_than(connection: Connection, records: Sequence[IncrementRecord]) -> list[IncrementRecord]:
    """The increments that a job that upserts must replay after `records`, or old values win."""
    loaded = (IncrementStatus.DONE, IncrementStatus.RUNNING)
    return [record for record in after(connection, records) if record.status in loaded]


def redo_overtakers(connection: Connection, record: IncrementRecord, receipt: Receipt) -> None:
    """For a job that upserts, queue the later increments that were loaded while this had failed."""
    is_retry = receipt.outcome is IncrementStatus.DONE and record.attempts > 1
    if not is_retry or not record.source_id:
        return
    failed_epoch = increments.first_failure(connection, record)
    if not failed_epoch:
        return
    loaded_meanwhile = [
        later
        for later in increments.after(connection, record)
        if later.status is IncrementStatus.DONE and later.epoch > failed_epoch
    ]
    queue(connection, loaded_meanwhile, FOLLOWS, f"instance {receipt.instance_id}")


def drop_unreached(connection: Connection, family_id: int, scope_id: int, by: int) -> None:
    """Once a replayed run has succeeded, drop the replays of steps that it no longer has."""
    records = increments.in_scope(connection, family_id, scope_id)
    unreached = [record for record in records if record.is_open and record.action is Action.REPLAY]
    reason = "The job's replay succeeded without running this step."
    for record in unreached:
        log.warning("%s of %s keeps its old output. %s", record.label, record.job, reason)
        skip(connection, record, reason)
    requests.about(connection, unreached, "cancel", f"instance {by}", reason)
