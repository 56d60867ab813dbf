"""Findings: what a run saw in the source or the target, and cannot safely explain.

A finding's row goes when its cause is undone. One that is accepted stays, as the new baseline.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import events, jobs
from etlmanage.ledger.schema import tables
from etlmanage.model.encoding import digest
from etlmanage.model.frozen import frozen
from etlmanage.model.records import JobRecord, Word
from etlmanage.secrets.error_text import safe_text
from etlmanage.servers import server_of

c = tables.finding.c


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
    TABLE_GONE = "table_gone"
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
    """What to do about it."""
    stops: bool = False
    """Whether it stops the run."""
    accepted_at: datetime | None = None

    @property
    def key(self) -> str:
        """A digest of what it is about. There is one finding for each."""
        about = (self.kind, self.job_id, self.source_id, self.increment_id, self.table_name)
        return digest(*map(str, about))


_FIELDS = [field.name for field in fields(Finding)]


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[Finding]:
    query = select(*(c[name] for name in _FIELDS)).where(*conditions)
    return [_from_row(row) for row in connection.execute(query).mappings()]


def _from_row(row: Mapping[Any, Any]) -> Finding:
    return Finding(**{**row, "kind": Kind(row["kind"])})


def _values(finding: Finding) -> dict[str, Any]:
    values = {name: getattr(finding, name) for name in _FIELDS}
    values["kind"] = str(finding.kind)
    return values


def _keys(connection: Connection, finding: Finding) -> dict[str, Any]:
    """The columns of a new row by which it is looked up."""
    return {"key_hash": finding.key, "family_id": jobs.get(connection, finding.job_id).family_id}


def note(connection: Connection, finding: Finding, instance_id: int | None) -> bool:
    """Store a finding, or update the stored one. Returns False if exactly this was accepted."""
    has_same_key = c.key_hash == finding.key
    stored = next(iter(where(connection, has_same_key)), None)
    if stored and stored.accepted_at and stored.seen == finding.seen:
        return False

    values = _values(finding)
    values["message"] = safe_text(finding.message)
    values["move"] = safe_text(finding.move)
    values["instance_id"] = instance_id
    is_new = stored is None or stored.accepted_at is not None
    if stored is None:
        values.update(_keys(connection, finding))
        statement = server_of(connection).insert_if_absent(tables.finding).values(found_at=now())
        connection.execute(statement, values)
    else:
        if is_new:
            values["found_at"] = now()
        connection.execute(update(tables.finding).where(has_same_key).values(values))

    if is_new:
        events.note_finding(
            connection,
            finding.job_id,
            finding.kind,
            finding.message,
            instance_id=instance_id,
            increment_id=finding.increment_id,
        )
    return True


def note_as_accepted(connection: Connection, finding: Finding) -> None:
    """Store a finding that the run itself has found to be right, as the new baseline."""
    close(connection, c.key_hash == finding.key)
    values = _values(finding) | _keys(connection, finding)
    values.update(found_at=now(), accepted_at=now())
    connection.execute(insert(tables.finding).values(values))


def close(connection: Connection, *conditions: ColumnElement[bool]) -> None:
    """Delete findings, whether they are open or accepted."""
    connection.execute(delete(tables.finding).where(*conditions))


def accept(connection: Connection, ids: list[int]) -> None:
    connection.execute(update(tables.finding).where(c.id.in_(ids)).values(accepted_at=now()))


def accept_command(job: JobRecord, source: str | None = None, *, kind: Kind) -> str:
    """The command that accepts a finding, and leaves those of other kinds open."""
    return f"etlmanage accept {job.arguments_with_source(source)} --kind {kind} --reason WHY"
