"""`delete_missing()`: whose rows it may delete."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Table

from etlmanage.errors import SourceError, UsageError
from etlmanage.feeds import feed_of
from etlmanage.ledger import increments, instances
from etlmanage.records import IncrementRecord
from etlmanage.runtime.moments import Checked
from etlmanage.targets.base import Assignment, TableName, Write, Written


def delete_missing(
    run: Checked,
    write: Write,
    table: TableName,
    declared: Table | None,
    present: object,
    max_share: float,
) -> Written:
    assignment = write.assignment
    if not (key := assignment.keys.get(table)):
        raise UsageError(
            f'delete_missing() needs the key of {table}. Pass keys={{"{table}": "id"}} to '
            "job_instance."
        )

    def choose(held: Mapping[int, int], missing: Mapping[Any, int]) -> list[int]:
        mine, finished = assignment.ledger.read(_own_among, assignment, held)
        writers = {(one.job, one.source) for one in mine if not one.retracted}
        if len(writers) > 1:
            names = sorted(repr(source) if source else job for job, source in writers)
            raise UsageError(
                f"{table} holds rows of several sources of this job ({', '.join(names[:5])}), "
                "and one list of keys cannot speak for all. Nothing was deleted. Give each "
                "source a job or a work_item of its own."
            )
        chosen = [id for id in finished if missing.get(id)]
        gone, total = sum(missing[id] for id in chosen), sum(held[one.id] for one in mine)
        if gone > max_share * total:
            raise SourceError(
                f"{gone:,} of this job's {total:,} rows in {table} are missing from the keys, "
                f"which is more than max_share={max_share:g}. Nothing was deleted. Check that "
                "the keys are complete. If they are, raise max_share, up to 1."
            )
        return chosen

    return write.delete_missing(table, feed_of(present, key), declared, choose)


def _own_among(
    connection: Connection, assignment: Assignment, ids: Mapping[int, int]
) -> tuple[list[IncrementRecord], list[int]]:
    """Those of this job, and which of them had finished before its run began."""
    run = instances.get(connection, assignment.ledger.id)
    while run and run.scope_id and run.parent_id:
        run = instances.get(connection, run.parent_id)
    assert run
    found = increments.by_ids(connection, ids)
    mine = [one for one in found if one.family_id == assignment.record.family_id]
    ended = (one for one in mine if one.ended_at and one.ended_at <= run.started_at)
    return mine, [one.id for one in ended if not one.is_loading]
