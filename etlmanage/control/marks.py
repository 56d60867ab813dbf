"""Showing a source's mark, and moving it forward."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.base import Base, find_job, find_source, item_named
from etlmanage.control.replays.selection import bound_of
from etlmanage.errors import UsageError
from etlmanage.ledger import ids, increments, jobs, moves, requests, sources
from etlmanage.ledger.runs import instances
from etlmanage.model import times
from etlmanage.model.limits import MAX_INTEGER, checked_name
from etlmanage.model.records import Bound, JobRecord, Piece, SourceKind, SourceRecord, bound_text
from etlmanage.secrets.error_text import safe_text
from etlmanage.system import process


class Marks(Base):
    def mark(
        self, job: str, *, source: str | None = None, work_item: object = None
    ) -> Bound | None:
        """The point before which every window of the source is done or skipped."""

        def work(connection: Connection) -> Bound | None:
            found = find_job(connection, job, work_item)
            record = _with_mark(find_source(connection, found, source))
            mark: Bound | None = increments.mark(connection, record)
            return mark

        return self._read(work)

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
        why = safe_text(reason or f"The mark was set by {process.actor()}.")

        def work(connection: Connection) -> Bound:
            found, record = _find_or_create(connection, job, source, work_item, to)
            record = _with_mark(sources.get(connection, record.id, lock=True))
            new: Any = _parse(found, record, to)
            if isinstance(new, datetime) and new > ids.clock(connection):
                raise UsageError(
                    f"{bound_text(new)} lies in the future, and rows up to then would never be "
                    "loaded. Give a time that has passed."
                )
            _skip_unfinished(connection, found, record, new, why)
            old: Any = new if record.frontier is None else record.frontier
            if record.frontier is None or new > old:
                id = moves.add_skipped(connection, found, record.id, Piece(start=old, end=new), why)
                sources.change(
                    connection, record.id, start=old if record.start is None else None, frontier=new
                )
                requests.add(
                    connection, found.id, "mark", process.actor(), reason, increment_ids=[id]
                )
            mark: Bound = new
            return mark

        if source is not None:
            self._database(create=True)
        return self._act(work)


def _find_or_create(
    connection: Connection, name: str, source: str | None, work_item: object, to: Any
) -> tuple[JobRecord, SourceRecord]:
    item = item_named(work_item)
    is_new = not jobs.named(connection, name) or (item and not jobs.find(connection, name, item))
    if source and is_new and "/" not in name:  # a step is known only once its job has run it
        job = jobs.create(connection, checked_name(name, "The job's name"), item)
    else:
        job = find_job(connection, name, work_item)
    # Once runs have put sources on record, any other name is a typing error.
    if source is None or (sources.of_job(connection, job.id) and _has_run(connection, job)):
        return job, find_source(connection, job, source)
    is_offset = re.fullmatch(r"\s*[+-]?[\d_]+\s*", str(to))
    kind = SourceKind.OFFSET if is_offset else SourceKind.TIME
    return job, sources.create(connection, job.id, checked_name(source, "A source's name"), kind)


def _has_run(connection: Connection, job: JobRecord) -> bool:
    return instances.previous(connection, job.id, MAX_INTEGER, None) is not None


def _with_mark(source: SourceRecord) -> SourceRecord:
    if source.kind not in (SourceKind.TIME, SourceKind.OFFSET):
        raise UsageError(
            f"Source {source.name!r} is made of {source.kind}, not of windows, so it has no mark. "
            "etlmanage increments shows what is done."
        )
    return source


def _parse(job: JobRecord, source: SourceRecord, to: Any) -> Bound:
    if source.kind is SourceKind.TIME and source.timezone is None:
        zones = map(times.parse_zone, ("UTC", "+01:00"))
        if len({times.parse_moment(to, zone, "The mark") for zone in zones}) > 1:
            raise UsageError(
                f"{job.label} has not read {source.name!r} yet, so nothing says which zone {to} is "
                "in. Add its offset, such as 2024-01-31T00:00+00:00."
            )
    return bound_of(source, to, "The mark")


def _skip_unfinished(
    connection: Connection, job: JobRecord, source: SourceRecord, new: Any, why: str
) -> None:
    mark = increments.mark(connection, source)
    if mark is None:
        return
    if new < mark:
        raise UsageError(
            f"The mark is at {bound_text(mark)} and only moves forward. To load an earlier range "
            "again, use etlmanage replay."
        )
    passed = [
        one for one in increments.overlapping(connection, source.id, mark, new) if one.is_loading
    ]
    for one in passed:
        if one.end > new or not moves.pass_by_mark(connection, one, why):
            raise UsageError(
                f"Increment {one.id}, from {one.start} to {one.end}, is {one.status} and cannot "
                "be passed halfway or while it runs. Let a run finish it, or set the mark to its "
                "end."
            )
    requests.about(connection, passed, "mark", process.actor(), why)
