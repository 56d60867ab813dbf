"""Keeping the order of a job that upserts, when an increment finishes after later ones."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.records import Action, IncrementRecord, IncrementStatus
from etlmanage.store import ledger, moves, requests

FOLLOWS = "Follows the replay of an earlier increment, because the job upserts."


def redo_later(connection: Connection, record: IncrementRecord, instance_id: int) -> None:
    """Queue the later increments that were loaded while `record` had failed.

    It has just finished, and its older values now lie on top of theirs.
    """
    if record.source_id is None or record.attempts < 2:
        return
    if (failed_at := ledger.first_failure(connection, record)) is None:
        return
    later = ledger.after(connection, record)
    done = [one for one in later if one.status is IncrementStatus.DONE and one.epoch > failed_at]
    ids = [one.id for one in done if moves.queue(connection, one, Action.REPLAY, FOLLOWS)]
    by = f"instance {instance_id}"
    requests.add(connection, record.job_id, Action.REPLAY.value, by, FOLLOWS, increment_ids=ids)
