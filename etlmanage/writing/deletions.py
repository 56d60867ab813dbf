"""`delete_missing()`: whose rows it may delete."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from sqlalchemy import Connection, Table

from etlmanage.errors import UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.runs import instances
from etlmanage.model.batches import batches
from etlmanage.model.records import InstanceRecord
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.targets.base_write import Assignment, Write, Written
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed
from etlmanage.writing import holders
from etlmanage.writing.holders import OwnHolder
from etlmanage.writing.moments import Checked, Deletion, WriteMoments
from etlmanage.writing.replayed_keys import Replays

_NAMED_WRITERS = 5
"""How many sources the error names at most, if several have written to the table."""


def delete_missing(
    run: Checked,
    write: Write,
    table: TableName,
    *,
    declared: Table | None,
    present: Feed,
    max_share: float,
) -> Written:
    """Delete the job's rows whose keys are not among those that are `present`."""
    assignment = write.assignment
    if table not in assignment.keys:
        raise UsageError(
            f'delete_missing() needs the key of {table}. Pass keys={{"{table}": "id"}} to '
            "job_instance."
        )

    choice = _Choice(run, assignment, table, max_share)
    deleted = write.delete_missing(table, present, declared, choice)
    return replace(deleted, taken=RowsTakenById(choice.with_foreign_marked(deleted.taken)))


class _Choice:
    """Chooses the rows that this job and work item had written before its run began.

    The target calls `note_rows`, `choose_holders` and `confirm`, in that order.
    """

    def __init__(
        self, run: Checked, assignment: Assignment, table: TableName, max_share: float
    ) -> None:
        self._run = run
        self._ledger = assignment.ledger
        self._table = table
        self._family_id = assignment.record.family_id
        self._max_share = max_share
        job_run = self._ledger.read(_run_of_job, self._ledger.id)
        self._run_began_at = job_run.started_at
        all_replays = Replays.of(self._ledger.database).during(job_run)
        replays = [replayed for replayed in all_replays if table in replayed.new_keys]
        self.new_keys = [key for replayed in replays for key in replayed.new_keys[table]]
        self._replay_epochs = {replayed.epoch for replayed in replays}
        self._writers: dict[tuple[int, int | None], int] = {}
        """By job or step, and source, the id of one of its increments."""
        self._total_rows = 0
        self._chosen_rows = 0

    def note_rows(self, rows: Mapping[int, int]) -> None:
        for holder in self._own_holders(rows):
            self._total_rows += rows[holder.id]
            if not holder.retracted and len(self._writers) < _NAMED_WRITERS:
                self._writers[holder.job_id, holder.source_id] = holder.id

    def choose_holders(self, missing: Mapping[int, int], *, has_new_keys: bool) -> list[int]:
        # The target spares a replay's new keys, so its other rows are as good as older.
        replay_epochs = self._replay_epochs if has_new_keys else ()
        chosen_ids = [
            holder.id
            for holder in self._own_holders(missing)
            if holder.is_older or holder.epoch in replay_epochs
        ]
        self._chosen_rows += sum(missing[id] for id in chosen_ids)
        return chosen_ids

    def confirm(self, *, is_list_empty: bool) -> None:
        if len(self._writers) > 1:
            records = self._ledger.read(increments.listed, self._writers.values())
            names = sorted(
                repr(record.source) if record.source else record.job for record in records
            )
            raise UsageError(
                f"{self._table} holds rows of several sources of this job ({', '.join(names)}), "
                "and one list of keys cannot speak for all. Nothing was deleted. Give each "
                "source a job or a work_item of its own."
            )
        deletion = Deletion(
            table=self._table,
            rows=self._chosen_rows,
            total=self._total_rows,
            max_share=self._max_share,
            is_list_empty=is_list_empty,
        )
        self._run.run_checks(WriteMoments.before_deleting, deletion)

    def with_foreign_marked(self, taken: RowsTakenById) -> Iterator[tuple[int, RowsTaken]]:
        """Mark the deleted rows that were another job's. A foreign key may have deleted such."""
        for ids in batches(taken):
            own_ids = {holder.id for holder in self._own_holders(ids)}
            for id in ids:
                yield id, taken[id]._replace(is_foreign=id not in own_ids)

    def _own_holders(self, ids: Collection[int]) -> list[OwnHolder]:
        return self._ledger.read(holders.of_family, list(ids), self._family_id, self._run_began_at)


def _run_of_job(connection: Connection, id: int) -> InstanceRecord:
    """The run with that id or, if that is a step's, the run of its job."""
    run = instances.get(connection, id)
    while run and run.scope_id and run.parent_id:
        run = instances.get(connection, run.parent_id)
    assert run
    return run
