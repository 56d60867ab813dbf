"""What the dashboard draws. A statement reads a bounded stretch of an index, or says otherwise.

Statuses are as recorded: the caller knows better than a lease which runs have died.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Select, case, func, select

from etlmanage.ledger.jobs import SHOWN_NAME
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import (
    attempt,
    increment,
    instance,
    job,
    purged_day,
    request,
    skipped_item,
)
from etlmanage.ledger.schema.tables import source as sources
from etlmanage.model.batches import batches
from etlmanage.model.records import STANDARD_COUNTS, Bound, InstanceStatus, SourceKind, SourceRecord

r, i = instance.c, increment.c

SEARCH_DEPTH = 5000
"""How many of a job's increments one page looks through for those of one source."""


def _of_source(value: ColumnElement[Any]) -> ColumnElement[Any]:
    """Not a join, which could lead the planner away from the index of the increments."""
    return select(value).where(sources.c.id == i.source_id).scalar_subquery()


_COUNTS = [f"count_{name}" for name in STANDARD_COUNTS]
_RUN = [r.id, r.status, r.started_at, r.ended_at, r.message, *(r[name] for name in _COUNTS)]
_CONTINUED = (
    (i.attempts > 1) & (i.attempts > i.generation) & (i.position.is_not(None) | (i.chunk_items > 0))
)
"""Its counts hold what an unsuccessful attempt had committed."""
_INCREMENT = select(
    *(i.id, i.job_id, i.source_id, i.epoch, i.status, i.action, i.generation, i.retracted),
    *(i.attempts, i.time_start, i.time_end, i.offset_start, i.offset_end, i.item_key, i.file_path),
    *(i.upstream_id, i.instance_id, i.started_at, i.ended_at, i.message, i.reason, i.count_output),
    _of_source(sources.c.timezone).label("zone"),
    _of_source(sources.c.ignores_replays).label("ignores_replays"),
    _of_source(func.coalesce(sources.c.shown_name, sources.c.name)).label("source"),
    _CONTINUED.label("is_continued"),
)


def _rows(connection: Connection, query: Executable) -> list[Values]:
    return [dict(row) for row in connection.execute(query).mappings()]


def _worst_first(status: ColumnElement[str]) -> ColumnElement[int]:
    """An order in which a limit cuts off what went well. A running one may have died."""
    return case(
        (status.in_(["failed", "dead"]), 0),
        (status == "running", 1),
        (status.in_(["succeeded", "done", "skipped"]), 3),
        else_=2,
    )


def _failures_first(status: ColumnElement[str], id: ColumnElement[int]) -> list[ColumnElement[int]]:
    """Of many failures the last is the cause: an atomic job fails all its work with it."""
    return [_worst_first(status), case((status == "failed", -id), else_=id)]


def _of_job(query: Select[Any], job_id: int, *, newest_first: bool) -> Select[Any]:
    """A job's runs in the order of its own index.

    Given `job_id = x ORDER BY id`, a planner may walk the primary key instead, past every run of
    every other job. It cannot drop `job_id` from the order when the condition is a list.
    """
    order = [column.desc() if newest_first else column for column in (r.job_id, r.id)]
    return query.where(r.job_id.in_([job_id, job_id])).order_by(*order)


def runs(
    connection: Connection, job_id: int, limit: int, before: int | None = None
) -> list[Values]:
    """A job's latest runs, newest first."""
    query = select(*_RUN).where(*([] if before is None else [r.id < before]))
    return _rows(connection, _of_job(query, job_id, newest_first=True).limit(limit))


def other_than_succeeded(connection: Connection, job_id: int, limit: int) -> list[Values]:
    """Such runs of a job, newest first. Which are cut off is up to the server."""
    statuses = [one.value for one in InstanceStatus if one is not InstanceStatus.SUCCEEDED]
    query = select(*_RUN).where(r.job_id == job_id, r.status.in_(statuses))
    return sorted(_rows(connection, query.limit(limit)), key=lambda run: -run["id"])


def summed_runs(connection: Connection, job_id: int, groups: int) -> list[Values]:
    """Reads every ended run of a job, and sums them in equal groups of neighbours, oldest first."""
    v = views.instances.c
    group = func.ntile(groups).over(order_by=v.id).label("place")
    wanted = [v[name] for name in ("id", "status", "started_at", "duration_seconds", *_COUNTS)]
    e = select(group, *wanted).where(v.job_id == job_id, v.status != "running").subquery().c
    failed_id = case((e.status != "succeeded", e.id))
    query = select(
        func.min(e.started_at).label("started_at"),
        func.max(e.id).label("last_id"),
        func.max(failed_id).label("last_failed_id"),
        func.count().label("runs"),
        func.count(failed_id).label("failures"),
        func.sum(case((e.status == "succeeded", e.duration_seconds))).label("total_seconds"),
        *(func.sum(e[name]).label(name) for name in _COUNTS),
    )
    return _rows(connection, query.group_by(e.place).order_by(e.place))


def purged_days(connection: Connection, job_id: int) -> list[Values]:
    """All of a job's, oldest first."""
    days = select(purged_day).where(purged_day.c.job_id == job_id)
    return _rows(connection, days.order_by(purged_day.c.day))


def descendants(connection: Connection, id: int, limit: int) -> list[Values]:
    """Reads the whole tree below a run. Those that went wrong come first."""
    tree = select(r.id).where(r.parent_id == id).cte("tree", recursive=True)
    # Without ALL, because imported parents may form a circle.
    tree = tree.union(select(r.id).join(tree, r.parent_id == tree.c.id))
    query = select(*_RUN, r.parent_id, r.job_id, SHOWN_NAME.label("job"))
    query = query.select_from(tree).join(instance, r.id == tree.c.id).join(job).where(r.id != id)
    return _rows(connection, query.order_by(*_failures_first(r.status, r.id)).limit(limit))


def existing_runs(connection: Connection, ids: Collection[int]) -> set[int]:
    """Those that purge has left."""
    found = (connection.scalars(select(r.id).where(r.id.in_(some))) for some in batches(ids))
    return {id for some in found for id in some}


def skipped_items(connection: Connection, by: Collection[int], limit: int) -> list[Values]:
    found = select(skipped_item).where(skipped_item.c.instance_id.in_(by)).limit(limit)
    return sorted(_rows(connection, found), key=lambda row: (row["increment_id"], row["place"]))


def windows(
    connection: Connection,
    source: SourceRecord,
    limit: int,
    *,
    before: Bound | None = None,
    since: Bound | None = None,
) -> list[Values]:
    """The last windows that start in `since <= x < before`, last first."""
    start = i.time_start if source.kind is SourceKind.TIME else i.offset_start
    query = _INCREMENT.where(i.source_id == source.id, start.is_not(None))
    if before is not None:
        query = query.where(start < before)
    if since is not None:
        query = query.where(start >= since)
    return _rows(connection, query.order_by(start.desc()).limit(limit))


def next_window(connection: Connection, source_id: int, since: datetime) -> list[Values]:
    query = _INCREMENT.where(i.source_id == source_id, i.time_start >= since)
    return _rows(connection, query.order_by(i.time_start).limit(1))


def latest_increments(
    connection: Connection, source: SourceRecord, limit: int, before: int | None = None
) -> tuple[list[Values], int | None]:
    """The increments last worked on, last first, and the epoch before which there may be more."""
    stretch: list[ColumnElement[bool]] = [i.job_id == source.job_id]
    if before is not None:
        stretch.append(i.epoch < before)
    deepest = select(i.epoch).where(*stretch).order_by(i.epoch.desc()).offset(SEARCH_DEPTH)
    floor = connection.scalar(deepest.limit(1))
    query = _INCREMENT.where(*stretch, i.epoch >= (floor or 0), i.source_id == source.id)
    found = _rows(connection, query.order_by(i.epoch.desc()).limit(limit + 1))
    return found[:limit], found[limit - 1]["epoch"] if len(found) > limit else floor


def open_increments(connection: Connection, family_id: int, limit: int) -> list[Values]:
    """Reads a job's and its steps' unfinished increments. Failed first, then longest open."""
    unfinished = (i.open_since.is_not(None), i.status.not_in(["done", "skipped"]))
    query = _INCREMENT.where(i.family_id == family_id, *unfinished)
    return _rows(connection, query.order_by(_worst_first(i.status), i.open_since).limit(limit))


def increments(connection: Connection, ids: Collection[int]) -> list[Values]:
    return _rows(connection, _INCREMENT.where(i.id.in_(ids)))


def consumers(connection: Connection, ids: Collection[int], limit: int) -> list[Values]:
    """Reads the increments that were made from these. Those that went wrong come first."""
    query = _INCREMENT.add_columns(SHOWN_NAME.label("job"), job.c.work_item)
    query = query.join_from(increment, job).where(i.upstream_id.in_(ids))
    return _rows(connection, query.order_by(*_failures_first(i.status, i.id)).limit(limit))


def worked_on(connection: Connection, by: Collection[int], limit: int) -> list[Values]:
    """Reads what these runs tried, each increment as that attempt left it.

    Failures come first. Then the runs take turns, so that a limit leaves each of them some.
    """

    def first(query: Select[Any], status: Any, run: Any, id: Any) -> list[Values]:
        turn = func.row_number().over(partition_by=run, order_by=_failures_first(status, id))
        query = query.where(run.in_(by)).order_by(_worst_first(status), turn, id)
        return _rows(connection, query.limit(limit))

    a = attempt.c
    ended = case((a.message.is_(None), "done"), else_="failed")
    tries = [a.increment_id, a.instance_id, a.started_at, a.ended_at, a.message]
    past = first(select(*tries, ended.label("status")), ended, a.instance_id, a.increment_id)
    today = {one["id"]: one for one in increments(connection, [t["increment_id"] for t in past])}
    unknown = {"action": "load", "generation": 1, "retracted": False, "count_output": None}
    found = [{**today[t["increment_id"]], **t, **unknown, "is_continued": False} for t in past]
    return found + first(_INCREMENT, i.status, i.instance_id, i.id)


def attempts(connection: Connection, increment_id: int, limit: int) -> list[Values]:
    """Those before the latest, newest first."""
    query = select(attempt).where(attempt.c.increment_id == increment_id)
    return _rows(connection, query.order_by(attempt.c.epoch.desc()).limit(limit))


def requests(connection: Connection, job_id: int, increment_id: int, limit: int) -> list[Values]:
    q = request.c
    query = select(request).where(q.job_id == job_id, q.increment_id == increment_id)
    return _rows(connection, query.order_by(q.requested_at.desc()).limit(limit))
