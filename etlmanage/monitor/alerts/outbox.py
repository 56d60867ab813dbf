"""The messages that wait to be delivered, in `etl_alert`.

A message is stored in the commit that records its problems as alerted. So there is exactly one,
however many processes check the job.
"""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import Connection, delete, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import jobs
from etlmanage.ledger.schema.tables import alert
from etlmanage.model.frozen import frozen
from etlmanage.model.records import job_label
from etlmanage.monitor.alerts import changes
from etlmanage.monitor.alerts.changes import Change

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


def add_message(connection: Connection, job_id: int) -> None:
    """Store one message with all that is new or over for a job, if there is any."""
    job = jobs.get(connection, job_id)
    # The job is checked again under its lock, since another process may have been faster.
    jobs.find(connection, job.name, job.work_item, lock=True)
    for change in changes.find(connection, changes.check_job(connection, job_id)):
        changes.record_as_alerted(connection, change)
        connection.execute(
            insert(alert).values(
                job_id=job_id,
                created_at=now(),
                title=_title(change),
                body=_body(change),
                is_good=not change.new,
            )
        )


def _title(change: Change) -> str:
    label = job_label(change.status["job"], change.status["work_item"])
    if change.status["retired_at"]:
        return f"{label} is retired"
    if change.new:
        return f"{label} has a problem"
    if change.alerted:
        return f"{label} has one less"
    return f"{label} is well again"


def _body(change: Change) -> str:
    paragraphs = [f"{problem.text}\n{problem.move}" for problem in change.new]
    paragraphs += [f"This is over: {text}" for text in change.over]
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
