"""`etlmanage mark`: showing a source's mark, and moving it forward."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.lookup import find_job, find_source, work_item_text
from etlmanage.control.replays.selection import parse_bound
from etlmanage.errors import UsageError
from etlmanage.ledger import ids, increments, jobs, moves, new_increments, requests, sources
from etlmanage.ledger.runs import instances
from etlmanage.model import times
from etlmanage.model.limits import MAX_INTEGER, checked_name
from etlmanage.model.records import Bound, JobRecord, Piece, SourceKind, SourceRecord, bound_text
from etlmanage.secrets.error_text import safe_text
from etlmanage.system import process


class MarkCommand(Base):
    def mark(
        self, job: str, *, source: str | None = None, work_item: object = None
    ) -> Bound | None:
        """The point before which every window of the source is done or skipped."""

        def read_mark(connection: Connection) -> Bound | None:
            job_record = find_job(connection, job, work_item)
            source_record = find_source(connection, job_record, source)
            _require_windows(source_record)
            mark: Bound | None = increments.mark(connection, source_record)
            return mark

        return self._read(read_mark)

    def set_mark(
        self,
        job: str,
        to: object,
        *,
        source: str | None = None,
        work_item: object = None,
        reason: str | None = None,
    ) -> Bound:
        """Move the mark forward, never into the future. What it passes is on record as skipped.

        With `source`, this also works before the job's first run, for a script that kept a
        watermark by hand. A time must then carry its offset.
        """
        skip_reason = safe_text(reason or f"The mark was set by {process.actor()}.")

        def move_mark(connection: Connection) -> Bound:
            job_record = _find_or_create_job(connection, job, work_item, may_create=bool(source))
            source_id = _find_or_create_source(connection, job_record, source, to).id
            locked_source = sources.get(connection, source_id, lock=True)
            _require_windows(locked_source)
            new_mark = _parse_mark(job_record, locked_source, to)
            _refuse_future(connection, new_mark)
            _skip_unfinished(connection, locked_source, new_mark, skip_reason)
            gap_id = _skip_past_frontier(
                connection, job_record, locked_source, new_mark, skip_reason
            )
            if gap_id is not None:
                actor = process.actor()
                requests.add(
                    connection, job_record.id, "mark", actor, reason, increment_ids=[gap_id]
                )
            return new_mark

        if source is not None:
            self._database(create=True)
        return self._refresh_and_write(move_mark)


def _find_or_create_job(
    connection: Connection, name: str, work_item: object, *, may_create: bool
) -> JobRecord:
    item = work_item_text(work_item)
    is_known = bool(jobs.named(connection, name))
    if is_known and item:
        is_known = jobs.find(connection, name, item) is not None
    may_be_step = "/" in name  # a step is known only once its job has run it
    if may_create and not is_known and not may_be_step:
        return jobs.create(connection, checked_name(name, "The job's name"), item)
    return find_job(connection, name, work_item)


def _find_or_create_source(
    connection: Connection, job: JobRecord, name: str | None, mark: object
) -> SourceRecord:
    """Find the source, or create one of offsets or of times, whichever `mark` looks like."""
    # Once runs have put sources on record, any other name is a typing error.
    if name is None or (sources.of_job(connection, job.id) and _has_run(connection, job)):
        return find_source(connection, job, name)
    is_offset = re.fullmatch(r"\s*[+-]?[\d_]+\s*", str(mark))
    kind = SourceKind.OFFSET if is_offset else SourceKind.TIME
    return sources.create(connection, job.id, checked_name(name, "A source's name"), kind)


def _has_run(connection: Connection, job: JobRecord) -> bool:
    return instances.previous(connection, job.id, MAX_INTEGER, None) is not None


def _require_windows(source: SourceRecord) -> None:
    if source.kind not in (SourceKind.TIME, SourceKind.OFFSET):
        raise UsageError(
            f"Source {source.name!r} is made of {source.kind}, not of windows, so it has no mark. "
            "etlmanage increments shows what is done."
        )


def _parse_mark(job: JobRecord, source: SourceRecord, mark: Any) -> Bound:
    if source.kind is SourceKind.TIME and source.timezone is None and _depends_on_zone(mark):
        raise UsageError(
            f"{job.label} has not read {source.name!r} yet, so nothing says which zone {mark} is "
            "in. Add its offset, such as 2024-01-31T00:00+00:00."
        )
    return parse_bound(source, mark, "The mark")


def _depends_on_zone(mark: Any) -> bool:
    """Whether a time lacks an offset, and so is another instant when read in another zone."""
    in_utc = times.parse_moment(mark, times.parse_zone("UTC"), "The mark")
    elsewhere = times.parse_moment(mark, times.parse_zone("+01:00"), "The mark")
    return in_utc != elsewhere


def _refuse_future(connection: Connection, new_mark: Bound) -> None:
    if isinstance(new_mark, datetime) and new_mark > ids.clock(connection):
        raise UsageError(
            f"{bound_text(new_mark)} lies in the future, and rows up to then would never be "
            "loaded. Give a time that has passed."
        )


def _skip_unfinished(
    connection: Connection, source: SourceRecord, new_mark: Any, reason: str
) -> None:
    """Skip the unfinished windows between the present mark and the new one."""
    mark = increments.mark(connection, source)
    if mark is None:
        return
    if new_mark < mark:
        raise UsageError(
            f"The mark is at {bound_text(mark)} and only moves forward. To load an earlier range "
            "again, use etlmanage replay."
        )
    passed = increments.overlapping(connection, source.id, mark, new_mark)
    unfinished = [window for window in passed if window.is_loading]
    for window in unfinished:
        if window.end > new_mark or not moves.pass_by_mark(connection, window, reason):
            raise UsageError(
                f"Increment {window.id}, from {window.start} to {window.end}, is {window.status} "
                "and cannot be passed halfway or while it runs. Let a run finish it, or set the "
                "mark to its end."
            )
    requests.about(connection, unfinished, "mark", process.actor(), reason)


def _skip_past_frontier(
    connection: Connection, job: JobRecord, source: SourceRecord, new_mark: Any, reason: str
) -> int | None:
    """Record the stretch from the frontier to the new mark as one skipped window.

    Returns its id, or None if windows reach that far already. A new source gets an empty window.
    """
    if source.frontier is not None and new_mark <= source.frontier:
        return None
    start = new_mark if source.frontier is None else source.frontier
    id = new_increments.add_skipped(
        connection, job, source.id, Piece(start=start, end=new_mark), reason
    )
    if source.start is None:
        sources.change(connection, source.id, start=start, frontier=new_mark)
    else:
        sources.change(connection, source.id, frontier=new_mark)
    return id
