"""A run's page."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.dashboard import limits, queries
from etlmanage.dashboard.drawing.timeline import timeline
from etlmanage.dashboard.pages import Page
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.states import States
from etlmanage.errors import NotFound
from etlmanage.ledger import ids
from etlmanage.ledger.rows import Values
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import views
from etlmanage.model.records import InstanceRecord
from etlmanage.monitor import reports


def instance_page(reader: Reader, id: int) -> Page:
    def read(connection: Connection, states: States) -> Page:
        record = instances.get(connection, id)
        if record is None:
            raise NotFound(
                f"There is no instance {id}. If there was, etlmanage purge has dropped it. Its "
                "increments and its job's daily totals are kept."
            )
        run = _run(connection, states, record)
        now = ids.clock(connection)
        descendants = queries.descendants(connection, id, limits.ROWS + 1)
        below = states.runs(descendants[: limits.ROWS])
        run_ids = [id, *(descendant["id"] for descendant in below)]
        most_increments = limits.ROWS + len(run_ids)  # a run or step may be an increment itself
        increments = states.increments(queries.worked_on(connection, run_ids, most_increments))
        of_sources = [row for row in increments if row["source_id"]]
        parents = reports.by_ids(connection, views.instances, [record.parent_id or 0])
        return {
            "now": now,
            "run": run,
            "params": record.params,
            "parent": parents[0] if parents else None,
            "resumes": record.origin_id if record.origin_id != id else None,
            "own": [row for row in increments if not row["source_id"] and row["instance_id"] == id],
            "timeline": timeline(run, below, of_sources, now),
            "cut": len(descendants) > limits.ROWS or len(increments) >= most_increments,
            "continued": [row for row in increments if row["is_continued"]],
            "kept": queries.existing_runs(connection, [record.origin_id, record.resumed_by or id]),
            "counters": sorted(instances.counters(connection, id).items()),
            "findings": queries.findings_of_run(connection, id),
            "skipped": queries.skipped_items(connection, id, limits.ROWS + 1),
            "requests": queries.requests_about_run(connection, record.job_id, id),
        }

    return reader.read(read)


def _run(connection: Connection, states: States, record: InstanceRecord) -> Values:
    """The run's row of `etl_instances`, corrected by what is known of its process."""
    [row] = reports.by_ids(connection, views.instances, [record.id])
    if record.id in states.alive:  # paused past its lease, which the view takes for a death
        row.update(return_code=None, message=None, ended_at=None)
    elif record.id in states.dead and row["status"] == "running":
        row["message"] = f"Process {record.pid} on {record.host} is gone."
    [run] = states.runs([row])
    return run
