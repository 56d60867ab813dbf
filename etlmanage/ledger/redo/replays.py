"""Queueing and dropping replays and retractions, and skipping: for an operator or for a run."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from etlmanage.ledger import increments, moves, requests
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Move,
    Order,
    Receipt,
)

log = logging.getLogger("etlmanage")

FOLLOWS = Order(
    cause=Cause.FOLLOWS,
    reason="Follows the replay of an earlier increment, because the job upserts.",
)
_STALE = {
    Cause.LOST_ROWS: "Rows of its input were updated or deleted.",
    Cause.AWAITED: "A window that it had waited for was loaded again.",
    Cause.UNCOVERED: "A row is gone that had overwritten one of its own.",
}


@dataclass(frozen=True)
class Due:
    """A finished increment whose input has changed since."""

    record: IncrementRecord
    order: Order


def queue(
    connection: Connection, records: Iterable[IncrementRecord], order: Order, by: str
) -> list[IncrementRecord]:
    """Returns those that were queued: not any that an attempt has claimed since it was read."""
    queued = [record for record in records if moves.queue(connection, record, order)]
    requests.about(connection, queued, order.action.value, by, order.reason)
    return queued


def queue_due(connection: Connection, dues: list[Due], by: int, *, upserts: bool) -> set[int]:
    """Returns their ids, with those of the increments that follow."""
    for due in dues:
        queue(connection, [due.record], due.order, f"instance {by}")
    replayed = [due.record for due in dues if due.order.action is Action.REPLAY]
    later = later_than(connection, replayed) if upserts else []
    queue(connection, later, FOLLOWS, f"instance {by}")
    return {record.id for record in (*later, *(due.record for due in dues))}


def queue_stale(
    connection: Connection, ids: Iterable[int], by: int, *, upserts: bool, follows: bool
) -> set[int]:
    """As `queue_due`, for those that others have marked. One that is still loading waits."""
    dues, seen = [], []
    for id in ids:
        one = increments.get(connection, id, lock=True)
        if not one or not one.stale or one.is_loading or one.status is IncrementStatus.RUNNING:
            continue
        seen.append(one)
        is_unwanted = (
            one.action is Action.RETRACT if one.is_open else one.status is IncrementStatus.SKIPPED
        )
        if not is_unwanted and (follows or one.stale is Cause.UNCOVERED):
            order = Order(
                cause=None if one.is_asked_for else one.stale,
                reason=_STALE[one.stale],
                allow_shrink=one.stale is Cause.LOST_ROWS or (one.is_open and one.allow_shrink),
            )
            dues.append(Due(one, order))
    queued = queue_due(connection, dues, by, upserts=upserts)
    for one in seen:
        moves.freshen(connection, one)
    return queued


def cancel(
    connection: Connection, records: Sequence[IncrementRecord], by: str, reason: str | None
) -> bool:
    """Withdraw waiting replays. False if an attempt has claimed one since it was read."""
    dropped = [one for one in records if moves.put_back(connection, Move.CANCEL, one)]
    requests.about(connection, dropped, "cancel", by, reason)
    return len(dropped) == len(records)


def withdraw(connection: Connection, record: IncrementRecord, by: int, reason: str) -> None:
    """For a run: drop a replay that nobody has asked for, with those that only followed it."""
    waiting = increments.claimable(connection, record.family_id, record.source_id)
    others = [other for other in waiting if other.id != record.id and not other.is_loading]
    only_followers = all(other.cause is Cause.FOLLOWS for other in others)
    cancel(connection, [record, *others] if only_followers else [record], f"instance {by}", reason)


def skip(connection: Connection, record: IncrementRecord, reason: str) -> bool:
    """Give up a load; drop a replay, unless cleanup= may already have taken the old output away."""
    if record.action is Action.LOAD or increments.may_be_cleaned_up(connection, record):
        return moves.skip(connection, record, reason)
    return moves.put_back(connection, Move.CANCEL, record)


def skip_if_open(connection: Connection, id: int, reason: str) -> IncrementRecord | None:
    """Returns the increment as it is afterwards."""
    if (record := increments.get(connection, id, lock=True)) and record.is_open:
        skip(connection, record, reason)
    return increments.get(connection, id)


def after(connection: Connection, records: Sequence[IncrementRecord]) -> list[IncrementRecord]:
    """The other increments of the same sources, from the oldest of `records` on."""
    chosen = {record.id for record in records}
    newest_first = sorted(records, key=increments.age, reverse=True)
    oldest = {(one.job_id, one.source_id): one for one in newest_first}
    later = (one for record in oldest.values() for one in increments.after(connection, record))
    return [one for one in later if one.id not in chosen]


def later_than(connection: Connection, records: Sequence[IncrementRecord]) -> list[IncrementRecord]:
    """What a job that upserts replays after `records`, or the old values would win."""
    loaded = (IncrementStatus.DONE, IncrementStatus.RUNNING)
    return [one for one in after(connection, records) if one.status in loaded]


def redo_overtakers(connection: Connection, record: IncrementRecord, receipt: Receipt) -> None:
    """For a job that upserts, queue the later increments that were loaded while this had failed."""
    is_retry = receipt.outcome is IncrementStatus.DONE and record.attempts > 1
    if is_retry and record.source_id and (since := increments.first_failure(connection, record)):
        later = increments.after(connection, record)
        done = (one for one in later if one.status is IncrementStatus.DONE and one.epoch > since)
        queue(connection, done, FOLLOWS, f"instance {receipt.instance_id}")


def drop_unreached(connection: Connection, family_id: int, scope_id: int, by: int) -> None:
    """Once a replayed run has succeeded, drop the replays of steps that it no longer has."""
    parts = increments.in_scope(connection, family_id, scope_id)
    left = [one for one in parts if one.is_open and one.action is Action.REPLAY]
    reason = "The job's replay succeeded without running this step."
    for one in left:
        log.warning("%s of %s keeps its old output. %s", one.label, one.job, reason)
        skip(connection, one, reason)
    requests.about(connection, left, "cancel", f"instance {by}", reason)
