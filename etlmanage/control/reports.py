"""What operators ask: status, history, the ledger, lineage and reports."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from enum import Enum
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, TableClause

from etlmanage.control.base import (
    Base,
    find_instance,
    find_jobs,
    find_with_steps,
    item_named,
)
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import ids, jobs, sources
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import tables, views
from etlmanage.model import times
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_INTEGER, positive, storable
from etlmanage.model.records import IncrementStatus, InstanceStatus
from etlmanage.model.wording import nearest
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row
from etlmanage.secrets.masking import shown

When = times.Moment | timedelta
"""A time (UTC unless it has a zone), or how long ago: a timedelta, or text such as "2d"."""

REPORTS = {
    "trend": views.daily_trend,
    "failures": views.failures,
    "slowest": views.slowest,
    "gaps": views.gaps,
}


@frozen
class Shown:
    """One instance with all that is on record about it, as rows of the views."""

    instance: Row
    ancestors: list[Row]
    """The root first."""
    descendants: list[Row]
    """Parents before their children."""
    counters: dict[str, int]
    """The named counts."""
    increments: list[Row]
    """Those whose latest attempt it or a descendant made."""
    skipped_items: list[Row]
    requests: list[Row]


class Reports(Base):
    def status(
        self, job: str | None = None, *, work_item: object = None, retired: bool = False
    ) -> list[Row]:
        """Rows of `etl_job_status`, by name. A retired job shows if named, or with `retired`."""
        view = views.job_status

        def work(connection: Connection) -> list[Row]:
            _refuse_step(connection, job)
            wanted = _of_job(connection, view, job, work_item)
            if job is None and not retired:
                wanted.append(view.c.retired_at.is_(None))
            return reports.by_job(reports.rows(connection, view, *wanted))

        return self._look(work)

    def instances(
        self,
        job: str | None = None,
        *,
        work_item: object = None,
        status: str | Iterable[str] = (),
        since: When | None = None,
        until: When | None = None,
        steps: bool | None = None,
        limit: int | None = None,
    ) -> Iterator[Row]:
        """Rows of `etl_instances`, newest first, with `since <= started_at < until`.

        Steps are listed unless a job is named, or as `steps` says. Rows are fetched as they are
        asked for.
        """
        view = views.instances

        def work(connection: Connection) -> list[int]:
            wanted = _of_job(connection, view, job, work_item, steps=bool(steps))
            wanted += _with_status(view, status, InstanceStatus)
            if job is None and steps is False:
                wanted.append(~view.c.is_step)
            if since is not None:
                wanted.append(view.c.started_at >= _moment(connection, since, "--since"))
            if until is not None:
                wanted.append(view.c.started_at < _moment(connection, until, "--until"))
            return reports.newest_ids(connection, view, *wanted, limit=_checked(limit))

        return self._fetch(view, self._look(work))

    def increments(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        status: str | Iterable[str] = (),
        limit: int | None = None,
    ) -> Iterator[Row]:
        """Rows of `etl_increments` for a job and its steps, by id. `limit` keeps the newest."""
        view = views.increments

        def work(connection: Connection) -> list[int]:
            job_ids = _job_ids(connection, job, work_item, steps=True)
            wanted = [reports.of_jobs(view, job_ids), *_with_status(view, status, IncrementStatus)]
            if source is not None:
                known = sources.where(connection, reports.of_jobs(tables.source, job_ids))
                if not (
                    named := [one.id for one in known if source in (one.name, shown(one.name))]
                ):
                    hint = nearest(source, [one.name for one in known])
                    raise NotFound(f"{job} has no source {source!r}.{hint}")
                wanted.append(view.c.source_id.in_(named))
            return reports.newest_ids(connection, view, *wanted, limit=_checked(limit))[::-1]

        return self._fetch(view, self._look(work))

    def show(self, id: int) -> Shown:
        """One instance, with its tree, counters, increments and the items that it skipped."""

        def work(connection: Connection) -> Shown:
            having = partial(reports.having, connection)
            run = find_instance(connection, id)
            above: list[int] = []
            while run.parent_id and run.parent_id not in (id, *above):
                above.append(run.parent_id)
                run = instances.get(connection, run.parent_id) or run
            below = [one.id for one in instances.descendants(connection, id)]
            tree = [id, *below]
            return Shown(
                instance=reports.by_ids(connection, views.instances, [id])[0],
                ancestors=reports.by_ids(connection, views.instances, above[::-1]),
                descendants=having(views.instances, "id", below, "id"),
                counters=instances.counters(connection, id),
                increments=having(views.increments, "instance_id", tree, "id"),
                skipped_items=having(
                    views.skipped_items, "instance_id", tree, "increment_id", "place"
                ),
                requests=having(views.requests, "instance_id", [id], "id"),
            )

        return self._look(work)

    def trace(self, id: int) -> list[Row]:
        """Rows of `etl_lineage`, from the id in a row back through every upstream job.

        For an instance's id, as `job.id` or Talend stamps it, the first row is that instance, with
        no `increment_id`. The increments that it worked on follow, each with its own lineage.
        """

        def work(connection: Connection) -> list[Row]:
            if chain := reports.lineage(connection, [id]):
                return chain
            view = views.increments
            worked_on = reports.newest_ids(connection, view, view.c.instance_id == id, limit=None)
            return reports.as_lineage(connection, id) + reports.lineage(connection, worked_on[::-1])

        if found := abs(id) <= MAX_INTEGER and self._look(work):
            return found
        raise unknown_id(id)

    def report(
        self,
        name: str,
        job: str | None = None,
        *,
        work_item: object = None,
        since: When | None = None,
    ) -> list[Row]:
        """Rows of a report's view: "trend" or "failures", newest first, "slowest" or "gaps"."""
        name = name.strip().lower()
        if name not in REPORTS:
            raise NotFound(f"There is no report {name!r}. Use one of: {', '.join(REPORTS)}.")
        if since is not None and name not in ("trend", "failures"):
            raise UsageError(f"--since applies to trend and failures, not to {name}. Leave it out.")
        view = REPORTS[name]

        def work(connection: Connection) -> list[Row]:
            if name != "gaps":
                _refuse_step(connection, job)
            wanted = _of_job(connection, view, job, work_item, steps=True)
            if since is not None:
                moment = _moment(connection, since, "--since")
                by_day = name == "trend"
                wanted.append(
                    view.c.day >= moment.date() if by_day else view.c.started_at >= moment
                )
            return sorted(reports.by_job(reports.rows(connection, view, *wanted)), key=_ORDER[name])

        return self._look(work)

    def job_names(self) -> list[str]:
        """The name of every job and step."""
        return sorted(self._read(jobs.names))

    def _fetch(self, view: TableClause, ids: list[int]) -> Iterator[Row]:
        """A batch at a time, so that neither memory nor a transaction grows with the history."""
        for batch in batches(ids):
            yield from self._read(reports.by_ids, view=view, ids=batch)


def unknown_id(id: int) -> NotFound:
    """For the id in a row."""
    return NotFound(
        f"No increment or instance has the id {id}. Check that the row was loaded under this "
        "control database."
    )


def _place_of_gap(row: Row) -> tuple[Any, ...]:
    starts = (row["time_start"], row["offset_start"], row["increment_id"])
    start = next(one for one in starts if one is not None)
    return row["job"], row["work_item"] or "", row["source"], start


_ORDER: dict[str, Callable[[Row], Any]] = {
    "trend": lambda row: -row["day"].toordinal(),
    "failures": lambda row: -row["id"],
    "slowest": lambda row: -row["avg_seconds"],
    "gaps": _place_of_gap,
}


def _job_ids(connection: Connection, job: str, work_item: object, *, steps: bool) -> list[int]:
    find = find_with_steps if steps else find_jobs
    return [one.id for one in find(connection, job, work_item)]


def _refuse_step(connection: Connection, name: str | None) -> None:
    if name is not None and (owner_id := find_jobs(connection, name)[0].owner_id):
        owner = jobs.get(connection, owner_id).name
        raise UsageError(f"{name} is a step, and counts for its job. Name that: {owner}")


def _of_job(
    connection: Connection,
    view: TableClause,
    job: str | None,
    work_item: object,
    *,
    steps: bool = False,
) -> list[ColumnElement[bool]]:
    if job is not None:
        return [reports.of_jobs(view, _job_ids(connection, job, work_item, steps=steps))]
    if work_item is None:
        return []
    item = (named := item_named(work_item)) and storable(named)
    if not jobs.where(connection, tables.job.c.work_item == item):
        raise NotFound(f"No job has the work item {work_item!r}. etlmanage status lists them.")
    return [view.c.work_item == item]


def _with_status(
    view: TableClause, given: str | Iterable[str], words: type[Enum]
) -> list[ColumnElement[bool]]:
    known: Collection[str] = [word.value for word in words]
    text = given if isinstance(given, str) else ",".join(given)
    wanted = [one.strip().lower().replace("-", "_") for one in text.split(",") if one.strip()]
    for one in wanted:
        if one not in known:
            raise UsageError(f"No status is called {one!r}. Use one of: {', '.join(known)}.")
    return [view.c.status.in_(wanted)] if wanted else []


def _checked(limit: int | None) -> int | None:
    return None if limit is None else positive(limit, "limit")


def _moment(connection: Connection, when: When, what: str) -> datetime:
    if isinstance(when, timedelta) or (
        isinstance(when, str) and re.fullmatch(r"\s*([\d.]+\s*[A-Za-z]+\s*)+", when[:100])
    ):
        return ids.clock(connection) - times.parse_duration(when, what)
    return times.parse_moment(when, timezone.utc, what)
