"""The tables of a mirror, as a job's page lists them. It reads all of the job's increments."""

from __future__ import annotations

from sqlalchemy import Connection, func, select

from etlmanage.dashboard import queries
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema.tables import increment
from etlmanage.mirror.tables import Holdings, holdings_on_record
from etlmanage.model.records import SourceKind


def mirrored_tables(connection: Connection, sources: list[Values]) -> list[Values]:
    """The mirrors among these rows of `etl_sources`, by name, after those that need a person.

    Each gains its `rows`, its last `change` if it has had one, and the kinds of its `findings`.
    """
    mirrors = [source for source in sources if source["kind"] == SourceKind.MIRROR]
    holdings: dict[int, Holdings] = {}
    changes: dict[int, Values] = {}
    findings: dict[int, list[str]] = {}
    for job_id in {source["job_id"] for source in mirrors}:
        holdings.update(holdings_on_record(connection, job_id))
        changes.update(_last_changes(connection, job_id))
        findings.update(queries.finding_kinds(connection, job_id, by="source_id"))
    tables = [
        {
            **source,
            "rows": holdings.get(source["source_id"], Holdings()).rows,
            "change": changes.get(source["source_id"]),
            "findings": findings.get(source["source_id"], []),
        }
        for source in mirrors
    ]
    return sorted(
        tables, key=lambda row: (not row["failed_increments"], not row["findings"], row["source"])
    )


def _last_changes(connection: Connection, job_id: int) -> dict[int, Values]:
    """By source, its last finished increment. A run that finds no change makes none."""
    c = increment.c
    last_ids = select(func.max(c.id)).where(c.job_id == job_id, c.status == "done")
    last = last_ids.group_by(c.source_id).subquery()
    query = select(c.source_id, c.id, c.ended_at, c.count_output, c.count_deleted)
    rows = connection.execute(query.join_from(increment, last, c.id == last.c[0]))
    return {row.source_id: row._asdict() for row in rows}
