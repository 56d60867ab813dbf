"""Which of a job's problems are new since its last alert, and which are over."""

from __future__ import annotations

import json
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from etlmanage.db.id_lists import among
from etlmanage.ledger import jobs
from etlmanage.ledger.findings import Kind
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import finding, instance, job, request
from etlmanage.model.frozen import frozen
from etlmanage.monitor import problems, reports
from etlmanage.monitor.alerts.causes import Causes
from etlmanage.monitor.problems import CheckResult, Problem
from etlmanage.monitor.reports import Row
from etlmanage.monitor.unresolved_runs import UNSUCCESSFUL

_SEARCH_DEPTH = 20
"""How many of a job's successes, and of its requests, are searched for the one before a failure."""


class AlertedProblem(NamedTuple):
    """A problem that an alert has named. `etl_job.told` stores them by topic, as JSON lists."""

    text: str
    last_instance_id: int
    """The job's last run at the time of the alert."""
    since: float
    """What `_since` gave at that time."""
    sent_by: int | None = None
    """The id of the work item whose alert stands for this problem too. None if it sent its own."""


Alerted = dict[str, AlertedProblem]
"""A job's alerted problems, by topic."""


@frozen
class Change:
    """How a job's problems differ from those that alerts have named."""

    status: Row
    """The job's row of `etl_job_status`."""
    new: dict[str, Problem]
    over: Alerted
    alerted: Alerted
    """The problems that stand as named once this change is in an alert."""

    @property
    def job_id(self) -> int:
        return int(self.status["job_id"])


class _SharedAlerts:
    """The alerts that stand for several work items. Each job's are read once, when first needed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._by_name: dict[str, tuple[Causes, set[int | None]]] = {}

    def has_left(self, status: Row, topic: str, known: AlertedProblem, problem: Problem) -> bool:
        """Whether a work item had a cause in common with others, and now has another.

        Otherwise failures in a row are one problem, whatever their texts.
        """
        if status["work_item"] is None:
            return False
        if status["job"] not in self._by_name:
            self._by_name[status["job"]] = self._read(status["job"])
        causes, senders = self._by_name[status["job"]]
        is_shared = known.sent_by is not None or status["job_id"] in senders
        return is_shared and not causes.are_same(topic, known.text, problem.text)

    def _read(self, shown_name: str) -> tuple[Causes, set[int | None]]:
        """Read a job's causes, and the ids of the work items whose alerts stand for others."""
        work_items = jobs.shown_as(self._connection, shown_name)
        work_items = work_items or jobs.named(self._connection, shown_name)
        alerted = read_alerted(self._connection, [item.id for item in work_items])
        senders = {problem.sent_by for of_item in alerted.values() for problem in of_item.values()}
        return Causes(item.work_item for item in work_items), senders


def check_jobs(connection: Connection, job_ids: list[int]) -> CheckResult:
    statuses = reports.rows_with_ids(connection, views.job_status, "job_id", job_ids, "job_id")
    return problems.check(connection, statuses)


def find(connection: Connection, checked: CheckResult) -> list[Change]:
    """Find the change of each checked job for which a problem is new or over."""
    alerted_by_job = read_alerted(connection, [row["job_id"] for row in checked.statuses])
    shared = _SharedAlerts(connection)
    changes = []
    for status in checked.statuses:
        job_id = status["job_id"]
        # Of a job's failed runs, which share a topic, `dict` keeps the newest.
        current = dict(checked.topics.get(job_id, []))
        earlier = alerted_by_job.get(job_id, {})
        change = _compare(connection, status, current, earlier, shared)
        if change.new or change.over:
            changes.append(change)
    return changes


def record_as_alerted(connection: Connection, job_id: int, alerted: Alerted) -> None:
    jobs.change(connection, job_id, told=json.dumps(alerted) if alerted else None)


def read_alerted(connection: Connection, job_ids: list[int]) -> dict[int, Alerted]:
    query = select(job.c.id, job.c.told).where(among(job.c.id, job_ids), job.c.told.is_not(None))
    return {
        job_id: {topic: AlertedProblem(*fields) for topic, fields in json.loads(stored).items()}
        for job_id, stored in connection.execute(query)
    }


def _compare(
    connection: Connection,
    status: Row,
    current: dict[str, Problem],
    earlier: Alerted,
    shared: _SharedAlerts,
) -> Change:
    """Compare a job's current problems with those that earlier alerts named, both by topic."""
    alerted = {}
    over = {}
    for topic, old in earlier.items():
        if topic in current or _is_being_retried(status, old):
            alerted[topic] = old
        else:
            over[topic] = old
    new = {}
    for topic, problem in current.items():
        since = _since(connection, status["job_id"], problem)
        known = earlier.get(topic)
        if known and shared.has_left(status, topic, known, problem):
            over[topic] = known
        elif known and since <= known.since:
            continue
        new[topic] = problem
        alerted[topic] = AlertedProblem(
            text=problem.text, last_instance_id=status["last_instance_id"] or 0, since=since
        )
    return Change(status=status, new=new, over=over, alerted=alerted)


def _is_being_retried(status: Row, problem: AlertedProblem) -> bool:
    """A run that has taken up failed work hides the problem, but has not ended it yet."""
    has_succeeded_since = (status["last_success_id"] or 0) > problem.last_instance_id
    return status["status"] == "running" and not has_succeeded_since


def _since(connection: Connection, job_id: int, problem: Problem) -> float:
    """A Unix time that moves on only when the problem begins anew. 0 if there is none.

    It shows a problem that has ended and come back with no check in between.
    """
    if problem.kind in map(str, Kind):
        latest = _latest_finding(connection, job_id, problem.kind)
    elif problem.kind in UNSUCCESSFUL:
        latest = _resolution_before(connection, job_id, problem.instance_id)
    else:
        latest = None
    return latest.timestamp() if latest else 0.0


def _latest_finding(connection: Connection, job_id: int, kind: str) -> datetime | None:
    query = select(func.max(finding.c.found_at)).where(
        finding.c.family_id == job_id, finding.c.kind == kind, finding.c.accepted_at.is_(None)
    )
    found_at: datetime | None = connection.scalar(query)
    return found_at


def _resolution_before(connection: Connection, job_id: int, run_id: int | None) -> datetime | None:
    """The time of the last success, abandon or skip before that run ended.

    Failures in a row are one problem, and each of these ends such a row.
    """
    ended_at = connection.scalar(select(instance.c.ended_at).where(instance.c.id == run_id))
    successes = (
        select(instance.c.ended_at)
        .where(instance.c.job_id == job_id, instance.c.status == "succeeded")
        .order_by(instance.c.id.desc())
    )
    requests = (
        select(request.c.requested_at)
        .where(request.c.job_id == job_id, request.c.action.in_(["abandon", "skip"]))
        .order_by(request.c.id.desc())
    )
    times: list[datetime] = []
    for query in (successes, requests):
        times += connection.scalars(query.limit(_SEARCH_DEPTH))
    if ended_at:
        times = [time for time in times if time <= ended_at]
    return max(filter(None, times), default=None)
