"""Replays of a mirror. It has no increment to load again, so a new one replaces all rows."""

from __future__ import annotations

from sqlalchemy import Connection, update

from etlmanage.control.replays import refusals
from etlmanage.control.replays.touched import Records
from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs, moves, new_increments, requests, sources
from etlmanage.ledger.schema import tables
from etlmanage.model.records import Cause, IncrementStatus, Piece, SourceKind, SourceRecord
from etlmanage.system import process


def split(connection: Connection, records: Records) -> tuple[list[SourceRecord], Records]:
    """Return the mirrors that these increments are of, and the increments of other sources."""
    source_ids = sorted({record.source_id for record in records if record.source_id})
    of_records = [sources.get(connection, id) for id in source_ids]
    mirrors = [source for source in of_records if source.kind is SourceKind.MIRROR]
    mirror_ids = {source.id for source in mirrors}
    return mirrors, [record for record in records if record.source_id not in mirror_ids]


def refuse(connection: Connection, mirrors: list[SourceRecord], command: str) -> None:
    """Refuse a command that would leave a mirror unequal to its source, if there is one."""
    for source in mirrors:
        arguments = jobs.get(connection, source.job_id).arguments_with_source(source.name)
        raise UsageError(
            f"{source.name} is a mirror, which each run makes equal to its source, so it has "
            f"nothing to {command}. To leave rows or columns out, mirror a query or exclude them. "
            f"To load it afresh: etlmanage replay {arguments} --all"
        )


def queue(connection: Connection, source: SourceRecord, reason: str | None) -> None:
    """Have the table's open increment, or else a new one, replace all of its rows."""
    sources.get(connection, source.id, lock=True)  # as a run does before it claims a new one
    job = jobs.get(connection, source.job_id)
    unfinished = _unfinished(connection, source)
    refusals.refuse_running(unfinished)
    values = {"cause": Cause.AFRESH.value, "reason": reason}
    if unfinished:
        id = unfinished[0].id
        connection.execute(update(tables.increment).where(increments.c.id == id).values(values))
    else:
        piece = Piece(item_key=source.name)
        queued = {**values, "status": moves.QUEUED}
        id = new_increments.add(connection, job, source.id, piece, queued, "open_since")
    requests.about(
        connection, increments.listed(connection, [id]), "replay", process.actor(), reason
    )


def waiting(connection: Connection, source: SourceRecord) -> Records:
    """The increments that are to replace all rows of the table."""
    return [record for record in _unfinished(connection, source) if record.cause is Cause.AFRESH]


def cancel(connection: Connection, source: SourceRecord, reason: str | None) -> None:
    records = waiting(connection, source)
    refusals.refuse_running(records)
    for record in records:
        if record.attempts:  # it stays open, as an ordinary increment
            as_read = (increments.c.id == record.id, increments.c.epoch == record.epoch)
            statement = update(tables.increment).where(*as_read).values(cause=None)
            was_cancelled = bool(connection.execute(statement).rowcount)
        else:
            was_cancelled = moves.skip(connection, record, "Its replay was cancelled.")
        if not was_cancelled:
            raise refusals.just_claimed()
    requests.about(connection, records, "cancel", process.actor(), reason)


def _unfinished(connection: Connection, source: SourceRecord) -> Records:
    c = increments.c
    records = increments.where(
        connection, c.job_id == source.job_id, c.source_id == source.id, increments.OPEN
    )
    return [
        record for record in records if record.is_open or record.status is IncrementStatus.RUNNING
    ]
