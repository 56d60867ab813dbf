"""What each page shows: the values of its template. Every list is bounded."""

from __future__ import annotations

import json
from collections import Counter
from statistics import median
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage.dashboard import queries, search, trend
from etlmanage.dashboard.ledgers import ledger
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.states import States
from etlmanage.dashboard.timeline import timeline
from etlmanage.errors import NotFound
from etlmanage.ledger import ids, jobs, sources
from etlmanage.ledger.rows import Values
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import tables, views
from etlmanage.monitor import reports
from etlmanage.monitor.problems import Problem

Page = dict[str, Any]

JOBS = 50
STRIP = 30
MEDIAN_OF = 100
LEDGERS = 4
ROWS = 200

_FINISHED = ("done", "skipped")

HEALTH = ("broken", "late", "running", "healthy", "retired")
"""The groups of the overview, worst first."""

LATE_KINDS = ("held_back", "overdue")
"""Any other kind of problem makes a job broken."""


def overview(reader: Reader, text: str, health: str, skip: int) -> Page:
    checked = reader.checked()

    def work(connection: Connection, states: States) -> Page:
        found = [
            _judged(row, problems, states)
            for row, problems in checked
            if search.matches(text, row["job"], row["work_item"])
        ]
        chosen = [row for row in found if health in ("", row["health"])]
        chosen.sort(key=lambda row: HEALTH.index(row["health"]))
        first = max(min(skip, (len(chosen) - 1) // JOBS * JOBS), 0)
        shown = chosen[first : first + JOBS]
        for row in shown:
            row["runs"] = states.runs(queries.runs(connection, row["job_id"], STRIP))
        return {
            "now": ids.clock(connection),
            "jobs": shown,
            "tally": Counter(row["health"] for row in found),
            "steps": search.steps(connection, text, {row["job_id"] for row in found}),
            "by_id": search.by_id(connection, text),
            "misjudged": states.misjudged(),
            "previous": max(first - JOBS, 0) if first else None,
            "next": first + JOBS if len(chosen) > first + JOBS else None,
        }

    return reader.read(work)


def _judged(status: Values, problems: list[Problem], states: States) -> Values:
    state = states.status(status["last_instance_id"], status["status"])
    if problems:
        health = "late" if all(one.kind in LATE_KINDS for one in problems) else "broken"
    elif status["retired_at"]:
        health = "retired"
    else:
        health = "running" if status["status"] == "running" else "healthy"
    return {**status, "status": state, "health": health, "problems": problems}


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
    found = reader.read(lambda connection, _: jobs.where(connection, tables.job.c.id == id))
    if not found:
        raise NotFound(f"There is no job with the id {id}. The overview lists them all.")
    [record] = found
    checked = [] if record.owner_id else reader.checked(record.name, record.work_item)
    history = trend.all_time(reader, id) if all_time else trend.latest(reader, id, runs_before)

    def work(connection: Connection, states: States) -> Page:
        steps = jobs.steps_of(connection, id)
        mine = views.sources.c["job_id" if record.owner_id else "family_id"] == id
        inputs = reports.rows(connection, views.sources, mine, order=[views.sources.c.source_id])
        inputs.sort(key=lambda one: not one["failed_increments"])
        drawn = [one for one in inputs if one["source_id"] == source_id]
        paged = before if drawn else None
        latest = states.runs(queries.runs(connection, id, MEDIAN_OF))
        succeeded = [run for run in latest if run["status"] == "succeeded"]
        return {
            "now": ids.clock(connection),
            "job": record,
            "owner": jobs.get(connection, record.owner_id) if record.owner_id else None,
            "status": _judged(*checked[0], states) if checked else None,
            "steps": steps[:ROWS],
            "median_seconds": median(run["seconds"] for run in succeeded) if succeeded else None,
            "median_of": len(succeeded),
            "trend": history,
            "sources": inputs,
            "ledgers": [
                (one, ledger(connection, states, sources.get(connection, one["source_id"]), paged))
                for one in drawn or inputs[:LEDGERS]
            ],
            "open": states.increments(queries.open_increments(connection, id, STRIP)),
        }

    return reader.read(work)


def instance(reader: Reader, id: int) -> Page:
    def work(connection: Connection, states: States) -> Page:
        record = instances.get(connection, id)
        if record is None:
            raise NotFound(
                f"There is no instance {id}. If there was, etlmanage purge has dropped it. Its "
                "increments and its job's daily totals are kept."
            )
        [run] = reports.by_ids(connection, views.instances, [id])
        if id in states.alive:  # paused past its lease, which the view takes for a death
            run.update(return_code=None, message=None, ended_at=None)
        elif id in states.dead and run["status"] == "running":
            run["message"] = f"Process {record.pid} on {record.host} is gone."
        [run] = states.runs([run])
        now = ids.clock(connection)
        tree = queries.descendants(connection, id, ROWS + 1)
        below = states.runs(tree[:ROWS])
        runs = [id, *(one["id"] for one in below)]
        most = ROWS + len(runs)  # a run or step may be an increment itself
        worked_on = states.increments(queries.worked_on(connection, runs, most))
        inputs = [one for one in worked_on if one["source_id"]]
        parents = reports.by_ids(connection, views.instances, [record.parent_id or 0])
        return {
            "now": now,
            "run": run,
            "params": record.params,
            "parent": parents[0] if parents else None,
            "resumes": record.origin_id if record.origin_id != id else None,
            "own": [one for one in worked_on if not one["source_id"] and one["instance_id"] == id],
            "timeline": timeline(run, below, inputs, now),
            "cut": len(tree) > ROWS or len(worked_on) >= most,
            "continued": [one for one in worked_on if one["is_continued"]],
            "kept": queries.existing_runs(connection, [record.origin_id, record.resumed_by or id]),
            "counters": sorted(instances.counters(connection, id).items()),
            "findings": _findings(connection, views.findings.c.instance_id.in_(runs)),
            "skipped": queries.skipped_items(connection, runs, ROWS),
        }

    return reader.read(work)


def increment(reader: Reader, id: int) -> Page | None:
    """None if the id is not an increment's."""

    def work(connection: Connection, states: States) -> Page | None:
        chain = reports.lineage(connection, [id])
        if not chain:
            return None
        [row] = reports.by_ids(connection, views.increments, [id])
        above = queries.increments(connection, [one["increment_id"] for one in chain])
        below = _consumers(connection, id)
        nodes = _lineage(connection, states.increments(above + below))
        asked = queries.requests(connection, row["job_id"], id, STRIP)
        history = [(one["requested_at"], one) for one in asked]
        for one in queries.attempts(connection, id, STRIP):
            history.append((one["started_at"] or one["ended_at"] or row["created_at"], one))
        return {
            "now": ids.clock(connection),
            "increment": {**row, **nodes[id]},
            "counters": sorted(json.loads(row["counters"] or "{}").items()),
            "origin": nodes[chain[-1]["increment_id"]],
            "findings": _findings(connection, views.findings.c.increment_id == id),
            "lineage": list(nodes.values()),
            "cut": len(below) == ROWS,
            "kept": queries.existing_runs(
                connection, [one["instance_id"] for one in nodes.values() if one["instance_id"]]
            ),
            "history": sorted(history, key=lambda event: event[0], reverse=True),
        }

    return reader.read(work)


def _findings(connection: Connection, about: ColumnElement[bool]) -> list[Values]:
    return reports.rows(connection, views.findings, about, order=[views.findings.c.id])[:STRIP]


def _consumers(connection: Connection, id: int) -> list[Values]:
    """A level at a time, up to ROWS."""
    found: list[Values] = []
    level = [id]
    while level and len(found) < ROWS:
        rows = queries.consumers(connection, level, ROWS - len(found))
        found += rows
        level = [row["id"] for row in rows]
    return found


def _lineage(connection: Connection, increments: list[Values]) -> dict[int, Values]:
    """By id. `waits` is "upstream" while its input has yet to change, then "stale", then None."""
    judged = {one["id"]: one for one in increments}
    nodes: dict[int, Values] = {}
    # An increment is younger than its input, which is therefore judged first.
    for row in reports.having(connection, views.lineage, "increment_id", judged, "increment_id"):
        one = nodes[row["increment_id"]] = {**row, **judged[row["increment_id"]]}
        made_from = not one["ignores_replays"] and nodes.get(one["upstream_id"])
        if made_from and (made_from["waits"] or made_from["status"] not in _FINISHED):
            one["waits"] = "upstream"
        else:
            one["waits"] = "stale" if one["is_stale"] else None
        if one["waits"] and one["status"] in _FINISHED:
            one["state"] = "waiting"
    return nodes
