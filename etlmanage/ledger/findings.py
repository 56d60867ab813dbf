"""Findings: what a run saw in the source or the target, and cannot safely explain.

A finding's row goes when its cause is undone. One that is accepted stays, as the new baseline.
"""

from __future__ import annotations

from dataclasses import fields
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import events, jobs
from etlmanage.ledger.schema.tables import finding
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.records import JobRecord, Word
from etlmanage.secrets.error_text import safe_text
from etlmanage.servers import server_of

c = finding.c


class Kind(Word):
    OTHER_DATABASE = "other_database"
    SOURCE_REWOUND = "source_rewound"
    ALREADY_LOADED = "already_loaded"
    EMPTIED = "emptied"
    UPSERTED_INPUT = "upserted_input"
    SOURCE_CHANGED = "source_changed"
    MASS_DELETE = "mass_delete"
    SHARED_KEY = "shared_key"
    LATE_ROWS = "late_rows"
    TARGET_CHANGED = "target_changed"
    VOLUME = "volume"


@frozen
class Finding:
    kind: Kind
    job_id: int
    source_id: int | None = None
    increment_id: int | None = None
    table_name: str | None = None
    seen: str = ""
    """What accepting it makes the baseline."""
    message: str = ""
    move: str = ""
    stops: bool = False
    accepted_at: datetime | None = None

    @property
    def key(self) -> str:
        """What it is about. There is one finding for each."""
        about = (self.kind, self.job_id, self.source_id, self.increment_id, self.table_name)
        return digest(*map(str, about))


_FIELDS = [one.name for one in fields(Finding)]


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[Finding]:
    rows = connection.execute(select(*(c[name] for name in _FIELDS)).where(*conditions)).mappings()
    found: list[Any] = [{**row, "kind": Kind(row["kind"])} for row in rows]
    return [Finding(**one) for one in found]


def note(connection: Connection, seen: Finding, instance_id: int | None) -> bool:
    """False if just this was accepted."""
    known = next(iter(where(connection, c.key_hash == seen.key)), None)
    if known and known.accepted_at and known.seen == seen.seen:
        return False
    values = {name: getattr(seen, name) for name in _FIELDS} | {"instance_id": instance_id}
    values.update(kind=str(seen.kind), message=safe_text(seen.message), move=safe_text(seen.move))
    is_new = not known or known.accepted_at is not None
    if not known:
        keys = {"key_hash": seen.key, "family_id": jobs.get(connection, seen.job_id).family_id}
        new = server_of(connection).insert_if_absent(finding).values(found_at=now())
        connection.execute(new, values | keys)
    else:
        times = {"found_at": now()} if is_new else {}
        connection.execute(update(finding).where(c.key_hash == seen.key).values(values | times))
    if is_new:
        about = (instance_id, seen.increment_id)
        events.note_finding(connection, seen.job_id, seen.kind, seen.message, *about)
    return True


def note_as_accepted(connection: Connection, seen: Finding) -> None:
    """For what the run itself has found to be right."""
    close(connection, c.key_hash == seen.key)
    values = {name: getattr(seen, name) for name in _FIELDS} | {"kind": str(seen.kind)}
    keys = {"key_hash": seen.key, "family_id": jobs.get(connection, seen.job_id).family_id}
    connection.execute(
        insert(finding).values(values | keys | {"found_at": now(), "accepted_at": now()})
    )


def close(connection: Connection, *conditions: ColumnElement[bool]) -> None:
    connection.execute(delete(finding).where(*conditions))


def accept(connection: Connection, ids: list[int]) -> None:
    connection.execute(update(finding).where(c.id.in_(ids)).values(accepted_at=now()))


def accepting(job: JobRecord, source: str | None = None, *, kind: Kind) -> str:
    """The command that accepts a finding, and leaves those of other kinds open."""
    return f"etlmanage accept {job.with_source(source)} --kind {kind} --reason WHY"
