"""Which problems people have been told of, and the messages that wait to be delivered.

A message is stored in the commit that notes its problems as told, so there is one, whoever looks.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import findings, jobs
from etlmanage.ledger.rows import among
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import alert, job, request
from etlmanage.model.records import job_label
from etlmanage.monitor import problems, reports
from etlmanage.monitor.problems import Checked, Problem
from etlmanage.monitor.reports import Row

CLAIM_SECONDS = 60
KEPT_SECONDS = 7 * 86_400

c = alert.c


class Told(NamedTuple):
    """A problem that people know of. `etl_job.told` has them by topic."""

    text: str
    last_instance_id: int
    """The job's, when they were told."""
    since: float
    """See `_since`."""


@dataclass(frozen=True)
class Message:
    id: int
    job_id: int
    title: str
    body: str
    is_good: bool
    sent_to: list[str]


@dataclass(frozen=True)
class _News:
    status: Row
    begun: list[Problem]
    over: list[str]
    told: dict[str, Told]


def look(connection: Connection, job_id: int) -> Checked:
    status = reports.having(connection, views.job_status, "job_id", [job_id])
    return problems.check(connection, status)


def with_news(connection: Connection, checked: Checked) -> list[int]:
    """The jobs for which a problem is new or over."""
    return [one.status["job_id"] for one in _news(connection, checked)]


def note(connection: Connection, job_id: int) -> None:
    """Store one message with all that is new or over for a job."""
    found = jobs.get(connection, job_id)
    jobs.find(connection, found.name, found.work_item, lock=True)
    for news in _news(connection, look(connection, job_id)):
        jobs.change(connection, job_id, told=json.dumps(news.told) if news.told else None)
        state = "has a problem" if news.begun else "has one less" if news.told else "is well again"
        state = "is retired" if news.status["retired_at"] else state
        title = f"{job_label(news.status['job'], news.status['work_item'])} {state}"
        parts = [f"{one.text}\n{one.move}" for one in news.begun]
        parts += [f"This is over: {text}" for text in news.over]
        values = {"title": title, "body": "\n\n".join(parts), "is_good": not news.begun}
        connection.execute(insert(alert).values(job_id=job_id, created_at=now(), **values))


def _news(connection: Connection, checked: Checked) -> list[_News]:
    ids = [row["job_id"] for row in checked.statuses]
    stored = select(job.c.id, job.c.told).where(among(job.c.id, ids), job.c.told.is_not(None))
    told = {
        id: {topic: Told(*one) for topic, one in json.loads(text).items()}
        for id, text in connection.execute(stored)
    }
    # Of a job's failed runs, which share a topic, `dict` keeps the newest.
    each = (
        _compare(connection, row, dict(checked.topics.get(id, [])), told.get(id, {}))
        for id, row in zip(ids, checked.statuses, strict=True)
    )
    return [one for one in each if one.begun or one.over]


def _compare(
    connection: Connection, status: Row, found: dict[str, Problem], told: dict[str, Told]
) -> _News:
    def may_be_back(one: Told) -> bool:
        """A run that has taken up failed work has not mended it yet."""
        has_succeeded = (status["last_success_id"] or 0) > one.last_instance_id
        return status["status"] == "running" and not has_succeeded

    kept = {topic: one for topic, one in told.items() if topic in found or may_be_back(one)}
    over = [one.text for topic, one in told.items() if topic not in kept]
    begun = []
    for topic, problem in found.items():
        since = _since(connection, status["job_id"], problem)
        if topic not in told or since > told[topic].since:
            begun.append(problem)
            kept[topic] = Told(problem.text, status["last_instance_id"] or 0, since)
    return _News(status, begun, over, kept)


def _since(connection: Connection, job_id: int, problem: Problem) -> float:
    """A time that moves on only when the problem begins anew, perhaps with nobody looking between.

    Failures in a row are one problem. A success or an operator's answer ends the row.
    """
    f, i, r = findings.c, instances.c, request.c
    found: list[Any] = []
    if problem.kind in map(str, findings.Kind):
        mine = (f.family_id == job_id, f.kind == problem.kind, f.accepted_at.is_(None))
        found = [connection.scalar(select(func.max(f.found_at)).where(*mine))]
    elif problem.kind in problems.OF_RUNS:
        ended = connection.scalar(select(i.ended_at).where(i.id == problem.instance_id))
        good = select(i.ended_at).where(i.job_id == job_id, i.status == "succeeded")
        asked = select(r.requested_at).where(r.job_id == job_id, r.action.in_(["abandon", "skip"]))
        each = (good.order_by(i.id.desc()).limit(20), asked.order_by(r.id.desc()).limit(20))
        found = [at for one in each for at in connection.scalars(one) if not ended or at <= ended]
    return float(max((at.timestamp() for at in found if at), default=0))


def waiting(connection: Connection, job_ids: Collection[int]) -> list[int]:
    """Oldest first."""
    mine, found = set(job_ids), connection.execute(select(c.id, c.job_id).order_by(c.id))
    return [id for id, job_id in found if job_id in mine]


def claim(connection: Connection, id: int) -> Message | None:
    """None if another process is sending it, or an earlier message of its job."""
    row = connection.execute(select(alert).where(c.id == id).with_for_update()).first()
    busy = select(c.id).where(c.id <= id, c.claimed_until > now()).limit(1)
    if row is None or connection.scalar(busy.where(c.job_id == row.job_id)):
        return None
    connection.execute(update(alert).where(c.id == id).values(claimed_until=now(CLAIM_SECONDS)))
    return Message(id, row.job_id, row.title, row.body, row.is_good, (row.sent_to or "").split())


def note_sent(connection: Connection, id: int, to: Collection[str], *, is_done: bool) -> None:
    """One that a receiver has refused for a week is given up."""
    gone = [] if is_done else [c.created_at < now(-KEPT_SECONDS)]
    if not connection.execute(delete(alert).where(c.id == id, *gone)).rowcount:
        values = {"sent_to": " ".join(to), "claimed_until": None}
        connection.execute(update(alert).where(c.id == id).values(values))
