"""`etlmanage show`: all that is on record about one instance."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.lookup import find_instance
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import views
from etlmanage.model.frozen import frozen
from etlmanage.model.records import InstanceRecord
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row


@frozen
class Shown:
    """One instance with all that is on record about it, as rows of the views."""

    instance: Row
    ancestors: list[Row]
    """The root first."""
    descendants: list[Row]
    """Parents before their children."""
    counters: dict[str, int]
    """The named counts."""
    increments: list[Row]
    """The increments whose latest attempt the instance or a descendant made."""
    skipped_items: list[Row]
    requests: list[Row]


class ShowCommand(Base):
    def show(self, id: int) -> Shown:
        """One instance, with its tree, counters, increments and the items that it skipped."""
        return self._refresh_and_read(lambda connection: _read_instance(connection, id))


def _read_instance(connection: Connection, id: int) -> Shown:
    ancestor_ids = _ancestor_ids(connection, find_instance(connection, id))
    descendant_ids = [run.id for run in instances.descendants(connection, id)]
    tree_ids = [id, *descendant_ids]
    return Shown(
        instance=reports.by_ids(connection, views.instances, [id])[0],
        ancestors=reports.by_ids(connection, views.instances, ancestor_ids),
        descendants=reports.rows_with_ids(connection, views.instances, "id", descendant_ids, "id"),
        counters=instances.counters(connection, id),
        increments=reports.rows_with_ids(
            connection, views.increments, "instance_id", tree_ids, "id"
        ),
        skipped_items=reports.rows_with_ids(
            connection, views.skipped_items, "instance_id", tree_ids, "increment_id", "place"
        ),
        requests=reports.rows_with_ids(connection, views.requests, "instance_id", [id], "id"),
    )


def _ancestor_ids(connection: Connection, run: InstanceRecord) -> list[int]:
    """Return the ids of a run's ancestors, the root first. A missing one or a circle ends them."""
    nearest_first: list[int] = []
    parent_id = run.parent_id
    while parent_id and parent_id != run.id and parent_id not in nearest_first:
        nearest_first.append(parent_id)
        parent = instances.get(connection, parent_id)
        parent_id = parent.parent_id if parent else None
    return nearest_first[::-1]
