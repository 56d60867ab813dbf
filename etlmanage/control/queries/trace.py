"""`etlmanage trace`: from the id in a row back to where the row came from."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.errors import NotFound
from etlmanage.ledger.schema import views
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row


class TraceCommand(Base):
    def trace(self, id: int) -> list[Row]:
        """Rows of `etl_lineage`, from the id in a row back through every upstream job.

        For an instance's id, as `job.id` or Talend stamps it, the first row is that instance, with
        no `increment_id`. The increments that it worked on follow, each with its own lineage.
        Last come the windows that any of these has waited for, with its id in `awaited_by`.
        """
        if abs(id) > MAX_INTEGER:
            raise unknown_id(id)
        lineage = self._refresh_and_read(lambda connection: _read_lineage(connection, id))
        if not lineage:
            raise unknown_id(id)
        return lineage


def unknown_id(id: int) -> NotFound:
    """Make the error for an id, taken from a row, that no increment or instance has."""
    return NotFound(
        f"No increment or instance has the id {id}. Check that the row was loaded under this "
        "control database."
    )


def _read_lineage(connection: Connection, id: int) -> list[Row]:
    """Read what the increment or instance was made from, and then the windows waited for."""
    made_from: list[Row] = [{**row, "awaited_by": None} for row in _read_chains(connection, id)]
    waiting_ids = {row["increment_id"] for row in made_from if row["awaited_jobs"]}
    waits = reports.rows_with_ids(
        connection, views.waits, "increment_id", waiting_ids, "increment_id", "awaited_id"
    )
    awaited = reports.lineage(connection, [wait["awaited_id"] for wait in waits])
    return made_from + [
        {**window, "awaited_by": wait["increment_id"]}
        for wait, window in zip(waits, awaited, strict=True)  # a window has no upstream increment
    ]


def _read_chains(connection: Connection, id: int) -> list[Row]:
    """Read the lineage of the increment with this id or, if there is none, of the instance."""
    if of_increment := reports.lineage(connection, [id]):
        return of_increment
    view = views.increments
    worked_on = reports.newest_ids(connection, view, view.c.instance_id == id, limit=None)
    oldest_first = worked_on[::-1]
    return reports.instance_as_lineage(connection, id) + reports.lineage(connection, oldest_first)
