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
from etlmanage.ledger import findings, instances, jobs, problems, reports, views
from etlmanage.ledger.problems import Problem
from etlmanage.ledger.reports import Row
from etlmanage.ledger.rows import batches
from etlmanage.ledger.tables import alert, job, request
from etlmanage.records import job_label

CLAIM_SECONDS = 60
KEPT_SECONDS = 7 * 86_400

c = alert.c
Told = dict[str, list[Any]]
"""By a problem's topic: its text, the job's last instance then, and `_since`."""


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
        state = "is retired" if news.status["retired_at"] else state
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
    since = {topic: _since(connection, status["job_id"], one) for topic, one in found.items()}
    begun = {t: one for t, one in found.items() if t not in told or since[t] > told[t][2]}
    # A run that has taken up failed work has not mended it yet.
    success = status["last_success_id"] or 0
    is_trying = status["status"] == "running"
    kept = {t: one for t, one in told.items() if t in found or (is_trying and success <= one[1])}
    over = [one[0] for topic, one in told.items() if topic not in kept]
    kept |= {t: [one.text, status["last_instance_id"] or 0, since[t]] for t, one in begun.items()}
    return _News(status, list(begun.values()), over, kept)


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
