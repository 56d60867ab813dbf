"""Turning the arguments that several queries share into conditions on a view."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone
from enum import Enum

from sqlalchemy import ColumnElement, Connection, TableClause

from etlmanage.control.lookup import find_jobs, find_with_steps, work_item_text
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import ids, jobs
from etlmanage.ledger.schema import tables
from etlmanage.model import times
from etlmanage.model.limits import checked_positive, storable
from etlmanage.monitor import reports

When = times.Moment | timedelta
"""A time (UTC unless it has a zone), or how long ago: a timedelta, or text such as "2d"."""

_DURATION = re.compile(r"\s*([\d.]+\s*[A-Za-z]+\s*)+")


def refuse_step(connection: Connection, name: str | None) -> None:
    """Refuse a step's name, for a view that has rows for jobs only."""
    if name is None:
        return
    if owner_id := find_jobs(connection, name)[0].owner_id:
        owner = jobs.get(connection, owner_id)
        raise UsageError(f"{name} is a step, and counts for its job. Name that: {owner.name}")


def job_conditions(
    connection: Connection,
    view: TableClause,
    job: str | None,
    work_item: object,
    *,
    with_steps: bool = False,
) -> list[ColumnElement[bool]]:
    """Narrow a view to a job, a work item, both or neither."""
    if job is not None:
        find = find_with_steps if with_steps else find_jobs
        job_ids = [record.id for record in find(connection, job, work_item)]
        return [reports.of_jobs(view, job_ids)]
    if work_item is None:
        return []
    item = work_item_text(work_item)
    if item:
        item = storable(item)
    if not jobs.where(connection, tables.job.c.work_item == item):
        raise NotFound(f"No job has the work item {work_item!r}. etlmanage status lists them.")
    return [view.c.work_item == item]


def status_conditions(
    view: TableClause, given: str | Iterable[str], statuses: type[Enum]
) -> list[ColumnElement[bool]]:
    """Narrow a view to the given statuses, if any. Each text may list several, with commas."""
    known = [status.value for status in statuses]
    text = given if isinstance(given, str) else ",".join(given)
    wanted = []
    for word in text.split(","):
        status = word.strip().lower().replace("-", "_")
        if not status:
            continue
        if status not in known:
            raise UsageError(f"No status is called {status!r}. Use one of: {', '.join(known)}.")
        wanted.append(status)
    return [view.c.status.in_(wanted)] if wanted else []


def checked_limit(limit: int | None) -> int | None:
    return None if limit is None else checked_positive(limit, "limit")


def parse_when(connection: Connection, when: When, option: str) -> datetime:
    """Return the instant that `when` means. "Ago" goes by the control database's clock."""
    if isinstance(when, timedelta) or (isinstance(when, str) and _DURATION.fullmatch(when[:100])):
        return ids.clock(connection) - times.parse_duration(when, option)
    return times.parse_moment(when, timezone.utc, option)
