"""What the ledger knows of windows whose ids the source may use again."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import Connection, select, update

from etlmanage.records import IncrementRecord, SourceRecord
from etlmanage.store import ledger
from etlmanage.store.ledger import c
from etlmanage.store.tables import increment, request


class Request(NamedTuple):
    id: int = 0
    action: str | None = None


def before(connection: Connection, source: SourceRecord, end: int) -> IncrementRecord | None:
    """The last window that begins before `end`."""
    mine = (c.source_id == source.id, c.offset_start < end, c.offset_start < c.offset_end)
    start = select(c.offset_start).where(*mine).order_by(c.offset_start.desc()).limit(1)
    newest = c.offset_start == start.correlate(None).scalar_subquery()
    return next(iter(ledger.where(connection, *mine, newest)), None)


def last_request(connection: Connection, record: IncrementRecord) -> Request:
    """A blank one if there is none, as in a ledger that was rebuilt from receipts."""
    r = request.c
    about = select(r.id, r.action).where(r.job_id == record.job_id, r.increment_id == record.id)
    return Request(*connection.execute(about.order_by(r.id.desc()).limit(1)).first() or ())


def set_fingerprint(connection: Connection, id: int, fingerprint: str) -> None:
    connection.execute(update(increment).where(c.id == id).values(content_hash=fingerprint))
