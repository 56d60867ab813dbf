"""The messages that wait to be delivered, in `etl_alert`.

A message is stored in the commit that records its problems as alerted. So there is exactly one,
however many processes check the job.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection

from sqlalchemy import Connection, delete, insert, select, update

from etlmanage.db.id_lists import among
from etlmanage.db.types import now
from etlmanage.ledger import jobs
from etlmanage.ledger.schema.tables import alert, request
from etlmanage.model.frozen import frozen
from etlmanage.model.records import job_label
from etlmanage.monitor.alerts import changes
from etlmanage.monitor.alerts.causes import Causes
from etlmanage.monitor.alerts.news import News, news_of

CLAIM_SECONDS = 60
"""How long other processes leave a message to the one that has claimed it."""
KEPT_SECONDS = 7 * 86_400
"""After so long, a message that a receiver keeps refusing is given up."""

c = alert.c


@frozen
class Message:
    id: int
    job_id: int
    title: str
    body: str
    is_good: bool
    """Whether it names no new problem."""
    sent_to: list[str]
    """The names of the receivers that have it."""


def add_messages(connection: Connection, job_ids: list[int]) -> set[int]:
    """Store a message for each of these work items of one job that has news.

    Returns the ids of the work items under which messages now wait.
    """
    name = jobs.get(connection, job_ids[0]).name
    work_items = [job for job in jobs.named(connection, name) if job.name == name]
    all_ids = [job.id for job in work_items]
    # All are locked, since they may share a cause. Then these are checked again, since another
    # process may have been faster.
    jobs.lock(connection, all_ids)
    alerted = changes.read_alerted(connection, all_ids)
    # So are those whose problem a command may have ended, or it would keep a new alert back.
    checked_ids = sorted({*job_ids, *_with_requests(connection, list(alerted))})
    changed = changes.find(connection, changes.check_jobs(connection, checked_ids))
    all_news = news_of(changed, alerted, Causes(job.work_item for job in work_items))
    for of_item in all_news:
        changes.record_as_alerted(connection, of_item.status["job_id"], of_item.alerted)
        alerted[of_item.status["job_id"]] = of_item.alerted
    is_job_well = not any(alerted.values())
    return {
        _add_message(connection, of_item, is_job_well=is_job_well)
        for of_item in all_news
        if of_item.new or of_item.over
    }


def _with_requests(connection: Connection, job_ids: list[int]) -> list[int]:
    query = select(request.c.job_id).where(among(request.c.job_id, job_ids)).distinct()
    return list(connection.scalars(query))


def _add_message(connection: Connection, news: News, *, is_job_well: bool) -> int:
    # A work item's messages are delivered in order, so an end waits under the one that began it.
    first_sender = next((problem.sent_by for problem in news.over if problem.sent_by), None)
    job_id: int = first_sender or news.status["job_id"]
    connection.execute(
        insert(alert).values(
            job_id=job_id,
            created_at=now(),
            title=_title(news, is_job_well=is_job_well),
            body=_body(news),
            is_good=not news.new,
        )
    )
    return job_id


def _title(news: News, *, is_job_well: bool) -> str:
    label = job_label(news.status["job"], news.status["work_item"])
    if news.status["retired_at"]:
        return f"{label} is retired"
    if news.new:
        return f"{label} has a problem"
    is_well = not news.alerted
    if any(problem.sent_by for problem in news.over):  # it ends for several work items
        label = news.status["job"]
        is_well = is_job_well
    return f"{label} is well again" if is_well else f"{label} has one less"


def _body(news: News) -> str:
    paragraphs = [f"{problem.text}\n{problem.move}" for problem in news.new]
    if news.new and news.status["work_item"] is not None:
        paragraphs.append(
            "Other work items send no alert for the same cause. To see them all: "
            f"etlmanage check {shlex.quote(news.status['job'])}"
        )
    for problem in news.over:
        scope = " for every work item" if problem.sent_by else ""
        paragraphs.append(f"This is over{scope}: {problem.text}")
    return "\n\n".join(paragraphs)


def waiting(connection: Connection, job_ids: Collection[int]) -> list[int]:
    """The ids of these jobs' messages, oldest first."""
    wanted = set(job_ids)
    messages = connection.execute(select(c.id, c.job_id).order_by(c.id))
    return [id for id, job_id in messages if job_id in wanted]


def claim(connection: Connection, id: int) -> Message | None:
    """Take a message to send it.

    None if it is gone, or if another process is sending it or an earlier message of its job.
    """
    row = connection.execute(select(alert).where(c.id == id).with_for_update()).first()
    if row is None:
        return None
    being_sent = select(c.id).where(c.id <= id, c.claimed_until > now(), c.job_id == row.job_id)
    if connection.scalar(being_sent.limit(1)):
        return None
    connection.execute(update(alert).where(c.id == id).values(claimed_until=now(CLAIM_SECONDS)))
    return Message(
        id=id,
        job_id=row.job_id,
        title=row.title,
        body=row.body,
        is_good=row.is_good,
        sent_to=(row.sent_to or "").split(),
    )


def record_delivery(
    connection: Connection, id: int, sent_to: Collection[str], *, is_complete: bool
) -> None:
    """Delete a message that everyone has, or that is too old. Release any other for a later try."""
    removal = delete(alert).where(c.id == id)
    if not is_complete:
        removal = removal.where(c.created_at < now(-KEPT_SECONDS))
    if not connection.execute(removal).rowcount:
        release = update(alert).where(c.id == id)
        connection.execute(release.values(sent_to=" ".join(sent_to), claimed_until=None))
