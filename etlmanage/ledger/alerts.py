"""Which problems people have been told of, and the messages that wait to be delivered.

A message is stored in the commit that notes its problems as told, so there is one, whoever looks.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import instances, jobs, problems, reports, views
from etlmanage.ledger.problems import Problem
from etlmanage.ledger.reports import Row
from etlmanage.ledger.rows import batches
from etlmanage.ledger.tables import alert, job
from etlmanage.records import job_label

CLAIM_SECONDS = 60
KEPT_SECONDS = 7 * 86_400

c = alert.c
Told = dict[str, list[Any]]
"""By a problem's topic: its text, and the job's last instance when it was last seen anew."""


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
    told: Told


def with_news(connection: Connection, job_ids: Collection[int]) -> list[int]:
    return [one.status["job_id"] for one in _news(connection, job_ids)]


def note(connection: Connection, job_id: int) -> None:
    """Store one message with all that is new or over for a job."""
    found = jobs.get(connection, job_id)
    jobs.find(connection, found.name, found.work_item, lock=True)
    for news in _news(connection, [job_id]):
        jobs.change(connection, job_id, told=json.dumps(news.told) if news.told else None)
        state = "has a problem" if news.begun else "has one less" if news.told else "is well again"
        title = f"{job_label(news.status['job'], news.status['work_item'])} {state}"
        parts = [f"{one.text}\n{one.move}" for one in news.begun]
        parts += [f"This is over: {text}" for text in news.over]
        values = {"title": title, "body": "\n\n".join(parts), "is_good": not news.begun}
        connection.execute(insert(alert).values(job_id=job_id, created_at=now(), **values))


def _news(connection: Connection, job_ids: Collection[int]) -> list[_News]:
    statuses = reports.having(connection, views.job_status, "job_id", job_ids, "job_id")
    stored = select(job.c.id, job.c.told).where(job.c.told.is_not(None))
    told = {
        id: json.loads(text)
        for some in batches(job_ids)
        for id, text in connection.execute(stored.where(job.c.id.in_(some)))
    }
    found = problems.by_job(connection, statuses)
    each = (
        _compare(connection, row, found[row["job_id"]], told.get(row["job_id"], {}))
        for row in statuses
    )
    return [one for one in each if one.begun or one.over]


def _compare(connection: Connection, status: Row, found: dict[str, Problem], told: Told) -> _News:
    begun = {topic: one for topic, one in found.items() if topic not in told}
    # Failures in a row are one problem. One after a success is new, though an older one is open.
    if (run := found.get(problems.RUNS)) and problems.RUNS in told:
        i = instances.c
        since = (
            i.job_id == status["job_id"],
            i.id.between(told[problems.RUNS][1], run.instance_id),
        )
        if connection.scalar(select(func.max(i.id)).where(*since, i.status == "succeeded")):
            begun[problems.RUNS] = run
    # A run that has taken up failed work has not mended it yet.
    success = status["last_success_id"] or 0
    is_trying = status["status"] == "running"
    kept = {
        topic: [text, seen]
        for topic, (text, seen) in told.items()
        if topic in found or (is_trying and success <= seen)
    }
    over = [text for topic, (text, _) in told.items() if topic not in kept]
    for topic, one in begun.items():
        seen = one.instance_id if topic == problems.RUNS else status["last_instance_id"]
        kept[topic] = [one.text, seen or 0]
    return _News(status, list(begun.values()), over, kept)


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
