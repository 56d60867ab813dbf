"""A job's or a step's page."""

from __future__ import annotations

from datetime import datetime
from statistics import median

from sqlalchemy import Connection

from etlmanage.dashboard import limits, queries
from etlmanage.dashboard.drawing import trend
from etlmanage.dashboard.drawing.ledgers import LedgerPage, ledger_page
from etlmanage.dashboard.health import with_health
from etlmanage.dashboard.mirrors import mirrored_tables
from etlmanage.dashboard.pages import Page
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.states import States
from etlmanage.errors import NotFound
from etlmanage.ledger import ids, jobs, sources
from etlmanage.ledger.rows import Values
from etlmanage.ledger.schema import tables, views
from etlmanage.model.records import JobRecord, SourceKind
from etlmanage.monitor import reports


def job_page(
    reader: Reader,
    id: int,
    *,
    all_time: bool,
    runs_before: int | None,
    source_id: int | None,
    before: int | None,
) -> Page:
    """A job or a step. `before` pages through the ledger of `source_id`."""
    records = reader.read(lambda connection, _: jobs.where(connection, tables.job.c.id == id))
    if not records:
        raise NotFound(f"There is no job with the id {id}. The overview lists them all.")
    [record] = records
    is_step = bool(record.owner_id)
    checked = [] if is_step else reader.statuses_with_problems(record.name, record.work_item)
    history = trend.all_time(reader, id) if all_time else trend.latest(reader, id, runs_before)

    def read(connection: Connection, states: States) -> Page:
        now = ids.clock(connection)
        job_sources = _sources(connection, record)
        with_ledgers = [
            source
            for source in job_sources
            if source["kind"] != SourceKind.MIRROR or source["source_id"] == source_id
        ]
        latest = states.runs(queries.runs(connection, id, limits.MEDIAN_OF))
        durations = [run["seconds"] for run in latest if run["status"] == "succeeded"]
        open_increments = queries.open_increments(connection, id, limits.SHORT_LIST + 1)
        return {
            "now": now,
            "job": record,
            "owner": jobs.get(connection, record.owner_id) if record.owner_id else None,
            "status": with_health(*checked[0], states) if checked else None,
            "steps": jobs.steps_of(connection, id),
            "median_seconds": median(durations) if durations else None,
            "median_of": len(durations),
            "trend": history,
            "tables": mirrored_tables(connection, job_sources),
            "sources": with_ledgers,
            "ledgers": _ledgers(connection, states, with_ledgers, source_id, before, now),
            "open": states.increments(open_increments),
        }

    return reader.read(read)


def _sources(connection: Connection, job: JobRecord) -> list[Values]:
    """A step's own sources, or a job's with those of its steps. Those with failures come first."""
    c = views.sources.c
    owner = c.job_id if job.owner_id else c.family_id
    rows = reports.rows(connection, views.sources, owner == job.id, order=[c.source_id])
    return sorted(rows, key=lambda source: not source["failed_increments"])


def _ledgers(
    connection: Connection,
    states: States,
    job_sources: list[Values],
    chosen_id: int | None,
    before: int | None,
    now: datetime,
) -> list[tuple[Values, LedgerPage]]:
    """A page of the chosen source's ledger or, if none is chosen, the latest of the first few."""
    drawn = [source for source in job_sources if source["source_id"] == chosen_id]
    if not drawn:
        drawn = job_sources[: limits.LEDGERS]
        before = None
    ledgers = []
    for source in drawn:
        record = sources.get(connection, source["source_id"])
        owners = (jobs.get(connection, source[name]) for name in ("job_id", "family_id"))
        is_retired = any(owner.retired_at for owner in owners)
        due_until = None if is_retired else now
        page = ledger_page(connection, states, record, before, due_until=due_until)
        ledgers.append((source, page))
    return ledgers
