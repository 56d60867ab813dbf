"""The graph of jobs: how each stands, how fresh it is, and which feeds which."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime

from sqlalchemy import Connection, select

from etlmanage.ledger import jobs
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import job, mirror_input, source
from etlmanage.model.frozen import frozen
from etlmanage.monitor.problems import CheckResult, Problem
from etlmanage.monitor.reports import Row

STATES = ("broken", "late", "blocked", "running", "healthy", "retired")
"""Worst first."""

LATE_KINDS = ("held_back", "overdue")
"""The problems that make a job late. Any other kind makes it broken."""


@frozen
class WorkItem:
    job_id: int
    work_item: str | None
    state: str
    as_of: datetime | None
    blocked_by: str | None


@frozen
class Node:
    """A job with its steps, and with its work items folded: it has the worst of their values."""

    job: str
    state: str
    as_of: datetime | None
    blocked_by: str | None
    work_items: list[WorkItem]
    """Worst first. A job without work items has one, which is None."""


@frozen
class Edge:
    producer: str
    consumer: str
    is_wait: bool
    """Whether it comes from `wait_for=`, and not from a job whose output it takes."""


@frozen
class Graph:
    """Sorted by name. It may have cycles, and a job may be its own producer."""

    nodes: list[Node]
    edges: list[Edge]


def state_of(status: Row, problems: Collection[Problem]) -> str:
    """One of `STATES`, for a row of `etl_job_status` and that job's problems."""
    if status["retired_at"]:
        return "retired"
    if any(problem.kind not in LATE_KINDS for problem in problems):
        return "broken"
    if problems:
        return "late"
    if status["blocked_by"]:
        return "blocked"
    return "running" if status["status"] == "running" else "healthy"


def job_graph(connection: Connection, checked: CheckResult) -> Graph:
    """The graph of the checked jobs. A source that is no longer in use gives no edge."""
    items_by_job = defaultdict(list)
    for status in checked.statuses:
        problems = [problem for _, problem in checked.topics.get(status["job_id"], [])]
        item = WorkItem(
            job_id=status["job_id"],
            work_item=status["work_item"],
            state=state_of(status, problems),
            as_of=status["as_of"],
            blocked_by=status["blocked_by"],
        )
        items_by_job[status["job"]].append(item)
    nodes = [_folded(name, items) for name, items in sorted(items_by_job.items())]
    shown_names = {row["job_id"]: row["job"] for row in checked.statuses}
    edges = {*_consumer_edges(connection, shown_names), *_mirror_edges(connection, shown_names)}
    return Graph(
        nodes=nodes,
        edges=sorted(edges, key=lambda edge: (edge.producer, edge.consumer, edge.is_wait)),
    )


def _folded(name: str, items: list[WorkItem]) -> Node:
    items = sorted(items, key=lambda item: (STATES.index(item.state), item.work_item or ""))
    counted = [item for item in items if item.state != "retired"] or items
    times = [item.as_of for item in counted if item.as_of]
    return Node(
        job=name,
        state=items[0].state,
        as_of=min(times) if len(times) == len(counted) else None,
        blocked_by=next((item.blocked_by for item in items if item.blocked_by), None),
        work_items=items,
    )


def _consumer_edges(connection: Connection, shown_names: dict[int, str]) -> Iterator[Edge]:
    """The edges of `upstream()` among the jobs with these ids and names."""
    view = views.freshness.c
    inputs = (
        select(view.family_id, source.c.upstream_job, source.c.wait_for)
        .join_from(source, views.freshness, view.source_id == source.c.id)
        .where(source.c.upstream_job.is_not(None), view.precedence == 1)
        .distinct()
    )
    stored_names = select(job.c.name, job.c.id).where(job.c.owner_id.is_(None))
    shown_by_name = {
        name: shown_names[id] for name, id in connection.execute(stored_names) if id in shown_names
    }
    for family_id, upstream_job, wait_for in connection.execute(inputs):
        named = [(upstream_job, False), *((name, True) for name in json.loads(wait_for or "[]"))]
        for name, is_wait in named:
            # A step is drawn as its job, which has the longest of the names that it begins with.
            owners = [owner for owner in jobs.with_owners(name) if owner in shown_by_name]
            if owners and family_id in shown_names:
                producer = shown_by_name[max(owners, key=len)]
                yield Edge(producer=producer, consumer=shown_names[family_id], is_wait=is_wait)


def _mirror_edges(connection: Connection, shown_names: dict[int, str]) -> Iterator[Edge]:
    """The edges to each mirror of the target, from the jobs that write what it reads."""
    view = views.freshness.c
    links = (
        select(mirror_input.c.writer_id, view.family_id)
        .join_from(mirror_input, views.freshness, view.source_id == mirror_input.c.source_id)
        .where(view.precedence == 1)
        .distinct()
    )
    for writer_id, reader_id in connection.execute(links):
        if writer_id in shown_names and reader_id in shown_names:
            yield Edge(
                producer=shown_names[writer_id], consumer=shown_names[reader_id], is_wait=False
            )
