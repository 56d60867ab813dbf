"""What the dashboard draws. A statement reads a bounded stretch of an index, or says otherwise.

Statuses are as recorded: the caller knows better than a lease which runs have died.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import CTE, ColumnElement, Connection, Executable, Select, case, func, select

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

SEARCH_DEPTH = 5000
"""How many of a job's increments one page looks through for those of one source."""


def _of_source(value: ColumnElement[Any]) -> ColumnElement[Any]:
    """A value of an increment's source. With a join, the planner might miss the index."""
    return select(value).where(sources.c.id == increment.c.source_id).scalar_subquery()


_COUNTS = [f"count_{name}" for name in STANDARD_COUNTS]
_RUN_COLUMNS = [
    instance.c.id,
    instance.c.status,
    instance.c.started_at,
    instance.c.ended_at,
    instance.c.message,
    *(instance.c[name] for name in _COUNTS),
]
_IS_CONTINUED = (
    (increment.c.attempts > 1)
    & (increment.c.attempts > increment.c.generation)
    & (increment.c.position.is_not(None) | (increment.c.chunk_items > 0))
)
"""Whether an increment's counts hold what an unsuccessful attempt had committed."""
_IS_REFUSED = (increment.c.status == "done") & increment.c.message.is_not(None)
"""Whether its last replay or retraction was given up. An attempt that finishes has no message."""
_INCREMENTS = select(
    increment.c.id,
    increment.c.job_id,
    increment.c.source_id,
    increment.c.epoch,
    increment.c.status,
    increment.c.action,
    increment.c.generation,
    increment.c.retracted,
    increment.c.attempts,
    increment.c.time_start,
    increment.c.time_end,
    increment.c.offset_start,
    increment.c.offset_end,
    increment.c.item_key,
    func.coalesce(increment.c.shown_path, increment.c.file_path).label("file_path"),
    increment.c.upstream_id,
    increment.c.stem_start,
    increment.c.stem_end,
    increment.c.instance_id,
    increment.c.started_at,
    increment.c.ended_at,
    increment.c.message,
    increment.c.reason,
    increment.c.count_output,
    _of_source(sources.c.timezone).label("zone"),
    _of_source(sources.c.ignores_replays).label("ignores_replays"),
    _of_source(func.coalesce(sources.c.shown_name, sources.c.name)).label("source"),
    _IS_CONTINUED.label("is_continued"),
    _IS_REFUSED.label("is_refused"),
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
    """The order of `_worst_first`, and then of ids, with failures newest first.

    Of many failures the last is the cause: an atomic job fails all its work with it.
    """
    return [_worst_first(status), case((status == "failed", -id), else_=id)]


def runs(
    connection: Connection, job_id: int, limit: int, before: int | None = None
) -> list[Values]:
    """A job's latest runs, newest first."""
    query = select(*_RUN_COLUMNS)
    if before is not None:
        query = query.where(instance.c.id < before)
    # Given `job_id = x ORDER BY id`, a planner may walk the primary key in place of the job's
    # index, past every run of every other job. It cannot drop `job_id` from the order when the
    # condition is a list.
    query = query.where(instance.c.job_id.in_([job_id, job_id]))
    query = query.order_by(instance.c.job_id.desc(), instance.c.id.desc())
    return _rows(connection, query.limit(limit))


def other_than_succeeded(connection: Connection, job_id: int, limit: int) -> list[Values]:
    """A job's runs with any other status, newest first. Which are cut off is up to the server."""
    statuses = [status.value for status in InstanceStatus if status is not InstanceStatus.SUCCEEDED]
    query = select(*_RUN_COLUMNS).where(
        instance.c.job_id == job_id, instance.c.status.in_(statuses)
    )
    return sorted(_rows(connection, query.limit(limit)), key=lambda run: -run["id"])


def summed_runs(connection: Connection, job_id: int, groups: int) -> list[Values]:
    """Reads every ended run of a job, and sums them in equal groups of neighbours, oldest first."""
    view = views.instances.c
    group = func.ntile(groups).over(order_by=view.id).label("place")
    columns = [view[name] for name in ("id", "status", "started_at", "duration_seconds", *_COUNTS)]
    grouped = select(group, *columns).where(view.job_id == job_id, view.status != "running")
    run = grouped.subquery().c
    failed_id = case((run.status != "succeeded", run.id))
    query = select(
        func.min(run.started_at).label("started_at"),
        func.max(run.id).label("last_id"),
        func.max(failed_id).label("last_failed_id"),
        func.count().label("runs"),
        func.count(failed_id).label("failures"),
        func.sum(case((run.status == "succeeded", run.duration_seconds))).label("total_seconds"),
        *(func.sum(run[name]).label(name) for name in _COUNTS),
    )
    return _rows(connection, query.group_by(run.place).order_by(run.place))


def purged_days(connection: Connection, job_id: int) -> list[Values]:
    """Reads all of the daily sums that purge has kept of a job, oldest first."""
    days = select(purged_day).where(purged_day.c.job_id == job_id)
    return _rows(connection, days.order_by(purged_day.c.day))


def _tree(id: int) -> CTE:
    """The ids of a run and of all the runs below it."""
    tree = select(instance.c.id).where(instance.c.id == id).cte("tree", recursive=True)
    # Without ALL, because imported parents may form a circle.
    return tree.union(select(instance.c.id).join(tree, instance.c.parent_id == tree.c.id))


def descendants(connection: Connection, id: int, limit: int) -> list[Values]:
    """Reads the whole tree below a run. Those that went wrong come first."""
    tree = _tree(id)
    query = (
        select(*_RUN_COLUMNS, instance.c.parent_id, instance.c.job_id, SHOWN_NAME.label("job"))
        .select_from(tree)
        .join(instance, instance.c.id == tree.c.id)
        .join(job)
        .where(instance.c.id != id)
        .order_by(*_failures_first(instance.c.status, instance.c.id))
    )
    return _rows(connection, query.limit(limit))


def existing_runs(connection: Connection, ids: Collection[int]) -> set[int]:
    """The ids among these whose runs have not been purged."""
    existing: set[int] = set()
    for batch in batches(ids):
        existing.update(connection.scalars(select(instance.c.id).where(instance.c.id.in_(batch))))
    return existing


def skipped_items(connection: Connection, run_id: int, limit: int) -> list[Values]:
    """The items that a run and those below it have skipped."""
    tree = _tree(run_id)
    query = select(skipped_item).join(tree, skipped_item.c.instance_id == tree.c.id).limit(limit)
    return sorted(_rows(connection, query), key=lambda row: (row["increment_id"], row["place"]))


def windows(
    connection: Connection,
    source: SourceRecord,
    limit: int,
    *,
    before: Bound | None = None,
    since: Bound | None = None,
) -> list[Values]:
    """The last windows that start in `since <= x < before`, last first."""
    start = increment.c.time_start if source.kind is SourceKind.TIME else increment.c.offset_start
    query = _INCREMENTS.where(increment.c.source_id == source.id, start.is_not(None))
    if before is not None:
        query = query.where(start < before)
    if since is not None:
        query = query.where(start >= since)
    return _rows(connection, query.order_by(start.desc()).limit(limit))


def next_window(connection: Connection, source_id: int, since: datetime) -> list[Values]:
    """The first window that starts at or after that time, if there is one."""
    query = _INCREMENTS.where(increment.c.source_id == source_id, increment.c.time_start >= since)
    return _rows(connection, query.order_by(increment.c.time_start).limit(1))


def latest_increments(
    connection: Connection, source: SourceRecord, limit: int, before: int | None = None
) -> tuple[list[Values], int | None]:
    """The increments last worked on, last first, and the epoch before which there may be more."""
    stretch: list[ColumnElement[bool]] = [increment.c.job_id == source.job_id]
    if before is not None:
        stretch.append(increment.c.epoch < before)
    epochs = select(increment.c.epoch).where(*stretch).order_by(increment.c.epoch.desc())
    lowest_epoch = connection.scalar(epochs.offset(SEARCH_DEPTH).limit(1))
    query = _INCREMENTS.where(
        *stretch, increment.c.epoch >= (lowest_epoch or 0), increment.c.source_id == source.id
    )
    rows = _rows(connection, query.order_by(increment.c.epoch.desc()).limit(limit + 1))
    if len(rows) > limit:
        return rows[:limit], rows[limit - 1]["epoch"]
    return rows, lowest_epoch


def open_increments(connection: Connection, family_id: int, limit: int) -> list[Values]:
    """Reads a job's and its steps' unfinished increments. Failed first, then longest open."""
    query = _INCREMENTS.where(
        increment.c.family_id == family_id,
        increment.c.open_since.is_not(None),
        increment.c.status.not_in(["done", "skipped"]),
    ).order_by(_worst_first(increment.c.status), increment.c.open_since)
    return _rows(connection, query.limit(limit))


def increments(connection: Connection, ids: Collection[int]) -> list[Values]:
    return _rows(connection, _INCREMENTS.where(increment.c.id.in_(ids)))


def consumers(connection: Connection, ids: Collection[int], limit: int) -> list[Values]:
    """Reads the increments that were made from these. Those that went wrong come first."""
    query = _INCREMENTS.add_columns(SHOWN_NAME.label("job"), job.c.work_item)
    query = query.join_from(increment, job).where(increment.c.upstream_id.in_(ids))
    query = query.order_by(*_failures_first(increment.c.status, increment.c.id))
    return _rows(connection, query.limit(limit))


def awaited_sources(connection: Connection, source_id: int) -> list[Values]:
    """The sources for which this one waits, as rows of `etl_awaited_sources`."""
    view = views.awaited_sources
    query = select(view).where(view.c.source_id == source_id)
    return _rows(connection, query.order_by(view.c.awaited_source_id))


def waiting_consumers(connection: Connection, window: Values, limit: int) -> list[Values]:
    """Reads the increments that have waited for this time window, by `wait_for=`."""
    view = views.awaited_sources.c
    waiting = select(view.source_id).where(view.awaited_source_id == window["source_id"])
    query = _INCREMENTS.where(
        increment.c.source_id.in_(connection.scalars(waiting).all()),
        increment.c.stem_end > window["time_start"],
        increment.c.stem_start < window["time_end"],
    )
    query = query.order_by(*_failures_first(increment.c.status, increment.c.id))
    return _rows(connection, query.limit(limit))


def worked_on(connection: Connection, run_ids: Collection[int], limit: int) -> list[Values]:
    """Reads what these runs tried, each increment as that attempt left it."""
    earlier = _earlier_attempts(connection, run_ids, limit)
    latest = _in_turns(
        _INCREMENTS,
        run_ids,
        status=case((_IS_REFUSED, "failed"), else_=increment.c.status),
        run_id=increment.c.instance_id,
        id=increment.c.id,
    )
    rows = _rows(connection, latest.limit(limit))
    for row in rows:
        was_redo_given_up = row["message"] and row["generation"]
        if was_redo_given_up:  # its rows are those of an earlier attempt
            row["count_output"] = None
    return earlier + rows


def _earlier_attempts(connection: Connection, run_ids: Collection[int], limit: int) -> list[Values]:
    """These runs' attempts that a later one has followed, in the form of increments."""
    c = attempt.c
    status = case((c.message.is_(None), "done"), else_="failed")
    query = select(
        c.increment_id, c.instance_id, c.started_at, c.ended_at, c.message, status.label("status")
    )
    query = _in_turns(query, run_ids, status=status, run_id=c.instance_id, id=c.increment_id)
    rows = _rows(connection, query.limit(limit))
    ids = [row["increment_id"] for row in rows]
    current = {row["id"]: row for row in increments(connection, ids)}
    not_recorded = {
        "action": "load",
        "generation": 1,
        "retracted": False,
        "count_output": None,
        "is_continued": False,
        "is_refused": False,
    }
    return [{**current[row["increment_id"]], **row, **not_recorded} for row in rows]


def _in_turns(
    query: Select[Any], run_ids: Collection[int], *, status: Any, run_id: Any, id: Any
) -> Select[Any]:
    """Narrow a query to these runs, given its columns for the status, the run and the increment.

    Failures come first. Then the runs take turns, so that a limit leaves each of them some.
    """
    turn = func.row_number().over(partition_by=run_id, order_by=_failures_first(status, id))
    return query.where(run_id.in_(run_ids)).order_by(_worst_first(status), turn, id)


def attempts(connection: Connection, increment_id: int, limit: int) -> list[Values]:
    """An increment's attempts before the latest, newest first."""
    query = select(attempt).where(attempt.c.increment_id == increment_id)
    return _rows(connection, query.order_by(attempt.c.epoch.desc()).limit(limit))


def requests(connection: Connection, job_id: int, increment_id: int, limit: int) -> list[Values]:
    """What operators have asked for an increment, newest first."""
    c = request.c
    query = select(request).where(c.job_id == job_id, c.increment_id == increment_id)
    return _rows(connection, query.order_by(c.requested_at.desc()).limit(limit))


def requests_about_run(connection: Connection, job_id: int, run_id: int) -> list[Values]:
    """Reads a job's requests that name no increment, for those about this run. Oldest first."""
    c = request.c
    about_run = (c.job_id == job_id, c.increment_id.is_(None), c.instance_id == run_id)
    return _rows(connection, select(request).where(*about_run).order_by(c.id))


def findings_of_run(connection: Connection, run_id: int) -> list[Values]:
    """Reads the open findings of a run and of those below it, oldest first."""
    c = views.findings.c
    query = select(views.findings).where(c.instance_id.in_(select(_tree(run_id).c.id)))
    return _rows(connection, query.order_by(c.id))


def findings_of_increment(connection: Connection, id: int) -> list[Values]:
    """Reads an increment's open findings, oldest first."""
    c = views.findings.c
    return _rows(connection, select(views.findings).where(c.increment_id == id).order_by(c.id))


def finding_kinds(connection: Connection, job_id: int, *, by: str) -> dict[int, list[str]]:
    """Reads the kinds of a job's open findings, by their `increment_id` or `source_id`."""
    c = views.findings.c
    query = select(c[by], c.kind).where(c.job_id == job_id, c[by].is_not(None))
    kinds = defaultdict(list)
    for id, kind in connection.execute(query.distinct().order_by(c.kind)):
        kinds[id].append(kind)
    return kinds
