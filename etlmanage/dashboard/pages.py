"""What each page shows: the values of its template. Every list is bounded by `limits`."""

from __future__ import annotations

import json
from collections import Counter
from datetime import datetime
from statistics import median
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage.dashboard import limits, lineage, queries, search, trend
from etlmanage.dashboard.health import HEALTH_GROUPS, with_health
from etlmanage.dashboard.ledgers import LedgerPage, ledger_page
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.states import States
from etlmanage.dashboard.timeline import timeline
from etlmanage.errors import NotFound
from etlmanage.ledger import ids, jobs, sources
from etlmanage.ledger.rows import Values
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import tables, views
from etlmanage.model.records import InstanceRecord, JobRecord
from etlmanage.monitor import reports

Page = dict[str, Any]


def overview(reader: Reader, text: str, health: str, skip: int) -> Page:
    """The jobs that match the search `text` and have that `health`, after the first `skip`."""
    checked = reader.statuses_with_problems()

    def read(connection: Connection, states: States) -> Page:
        matching = [
            with_health(status, problems, states)
            for status, problems in checked
            if search.matches(text, status["job"], status["work_item"])
        ]
        chosen = [row for row in matching if health in ("", row["health"])]
        chosen.sort(key=lambda row: HEALTH_GROUPS.index(row["health"]))
        start_of_last_page = (len(chosen) - 1) // limits.JOBS * limits.JOBS
        start = max(min(skip, start_of_last_page), 0)
        end = start + limits.JOBS
        shown = chosen[start:end]
        for row in shown:
            row["runs"] = states.runs(queries.runs(connection, row["job_id"], limits.STRIP))
        return {
            "now": ids.clock(connection),
            "jobs": shown,
            "tally": Counter(row["health"] for row in matching),
            "steps": search.steps(connection, text, {row["job_id"] for row in matching}),
            "by_id": search.by_id(connection, text),
            "misjudged": states.misjudged(),
            "previous": max(start - limits.JOBS, 0) if start else None,
            "next": end if len(chosen) > end else None,
        }

    return reader.read(read)


def job(
    reader: Reader,
    id: int,
    *,
    all_time: bool,
    runs_before: int | None,
    source_id: int | None,
    before: int | None,
) -> Page:
    """A job or a step. `before` pages through the ledger of `source_id`."""
    records = reader.read(lambda connection, _: jobs.where(connection, tables.job.c.id == id))
    if not records:
        raise NotFound(f"There is no job with the id {id}. The overview lists them all.")
    [record] = records
    is_step = bool(record.owner_id)
    checked = [] if is_step else reader.statuses_with_problems(record.name, record.work_item)
    history = trend.all_time(reader, id) if all_time else trend.latest(reader, id, runs_before)

    def read(connection: Connection, states: States) -> Page:
        steps = jobs.steps_of(connection, id)
        job_sources = _sources(connection, record)
        latest = states.runs(queries.runs(connection, id, limits.MEDIAN_OF))
        durations = [run["seconds"] for run in latest if run["status"] == "succeeded"]
        return {
            "now": ids.clock(connection),
            "job": record,
            "owner": jobs.get(connection, record.owner_id) if record.owner_id else None,
            "status": with_health(*checked[0], states) if checked else None,
            "steps": steps[: limits.ROWS],
            "median_seconds": median(durations) if durations else None,
            "median_of": len(durations),
            "trend": history,
            "sources": job_sources,
            "ledgers": _ledgers(connection, states, job_sources, source_id, before),
            "open": states.increments(queries.open_increments(connection, id, limits.SHORT_LIST)),
        }

    return reader.read(read)


def _sources(connection: Connection, job: JobRecord) -> list[Values]:
    """A step's own sources, or a job's with those of its steps. Those with failures come first."""
    c = views.sources.c
    owner = c.job_id if job.owner_id else c.family_id
    rows = reports.rows(connection, views.sources, owner == job.id, order=[c.source_id])
    return sorted(rows, key=lambda source: not source["failed_increments"])


def _ledgers(
    connection: Connection,
    states: States,
    job_sources: list[Values],
    chosen_id: int | None,
    before: int | None,
) -> list[tuple[Values, LedgerPage]]:
    """A page of the chosen source's ledger or, if none is chosen, the latest of the first few."""
    drawn = [source for source in job_sources if source["source_id"] == chosen_id]
    if not drawn:
        drawn = job_sources[: limits.LEDGERS]
        before = None
    ledgers = []
    for source in drawn:
        record = sources.get(connection, source["source_id"])
        ledgers.append((source, ledger_page(connection, states, record, before)))
    return ledgers


def instance(reader: Reader, id: int) -> Page:
    def read(connection: Connection, states: States) -> Page:
        record = instances.get(connection, id)
        if record is None:
            raise NotFound(
                f"There is no instance {id}. If there was, etlmanage purge has dropped it. Its "
                "increments and its job's daily totals are kept."
            )
        run = _run(connection, states, record)
        now = ids.clock(connection)
        descendants = queries.descendants(connection, id, limits.ROWS + 1)
        below = states.runs(descendants[: limits.ROWS])
        run_ids = [id, *(descendant["id"] for descendant in below)]
        most_increments = limits.ROWS + len(run_ids)  # a run or step may be an increment itself
        increments = states.increments(queries.worked_on(connection, run_ids, most_increments))
        of_sources = [row for row in increments if row["source_id"]]
        parents = reports.by_ids(connection, views.instances, [record.parent_id or 0])
        return {
            "now": now,
            "run": run,
            "params": record.params,
            "parent": parents[0] if parents else None,
            "resumes": record.origin_id if record.origin_id != id else None,
            "own": [row for row in increments if not row["source_id"] and row["instance_id"] == id],
            "timeline": timeline(run, below, of_sources, now),
            "cut": len(descendants) > limits.ROWS or len(increments) >= most_increments,
            "continued": [row for row in increments if row["is_continued"]],
            "kept": queries.existing_runs(connection, [record.origin_id, record.resumed_by or id]),
            "counters": sorted(instances.counters(connection, id).items()),
            "findings": _findings(connection, views.findings.c.instance_id.in_(run_ids)),
            "skipped": queries.skipped_items(connection, run_ids, limits.ROWS),
        }

    return reader.read(read)


def _run(connection: Connection, states: States, record: InstanceRecord) -> Values:
    """The run's row of `etl_instances`, corrected by what is known of its process."""
    [row] = reports.by_ids(connection, views.instances, [record.id])
    if record.id in states.alive:  # paused past its lease, which the view takes for a death
        row.update(return_code=None, message=None, ended_at=None)
    elif record.id in states.dead and row["status"] == "running":
        row["message"] = f"Process {record.pid} on {record.host} is gone."
    [run] = states.runs([row])
    return run


def increment(reader: Reader, id: int) -> Page | None:
    """An increment with its lineage and history. None if the id is not an increment's."""

    def read(connection: Connection, states: States) -> Page | None:
        chain = reports.lineage(connection, [id])
        if not chain:
            return None
        [row] = reports.by_ids(connection, views.increments, [id])
        above = queries.increments(connection, [link["increment_id"] for link in chain])
        below = lineage.consumers(connection, id, limits.ROWS)
        nodes = lineage.nodes(connection, states.increments(above + below))
        history = _history(connection, row)
        run_ids = [node["instance_id"] for node in nodes.values() if node["instance_id"]]
        return {
            "now": ids.clock(connection),
            "increment": {**row, **nodes[id]},
            "counters": sorted(json.loads(row["counters"] or "{}").items()),
            "origin": nodes[chain[-1]["increment_id"]],
            "findings": _findings(connection, views.findings.c.increment_id == id),
            "lineage": list(nodes.values()),
            "cut": len(below) == limits.ROWS,
            "kept": queries.existing_runs(connection, run_ids),
            "history": history,
        }

    return reader.read(read)


def _history(connection: Connection, row: Values) -> list[tuple[datetime, Values]]:
    """An increment's requests and earlier attempts, each with its time, newest first."""
    requests = queries.requests(connection, row["job_id"], row["id"], limits.SHORT_LIST)
    history = [(request["requested_at"], request) for request in requests]
    for attempt in queries.attempts(connection, row["id"], limits.SHORT_LIST):
        when = attempt["started_at"] or attempt["ended_at"] or row["created_at"]
        history.append((when, attempt))
    return sorted(history, key=lambda event: event[0], reverse=True)


def _findings(connection: Connection, about: ColumnElement[bool]) -> list[Values]:
    rows = reports.rows(connection, views.findings, about, order=[views.findings.c.id])
    return rows[: limits.SHORT_LIST]
