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
from etlmanage.targets.base import Assignment, TableName, Write, Written
from etlmanage.values.rows.feeds import Feed
from etlmanage.writing import holders
from etlmanage.writing.holders import OwnHolder
from etlmanage.writing.moments import Checked, Deletion, WriteMoments
from etlmanage.writing.replayed_keys import Replays

_NAMED_WRITERS = 5


def delete_missing(
    run: Checked,
    write: Write,
    table: TableName,
    declared: Table | None,
    present: Feed,
    max_share: float,
) -> Written:
    assignment = write.assignment
    if table not in assignment.keys:
        raise UsageError(
            f'delete_missing() needs the key of {table}. Pass keys={{"{table}": "id"}} to '
            "job_instance."
        )

    choice = _Choice(run, assignment, table, max_share)
    done = write.delete_missing(table, present, declared, choice)
    return replace(done, taken=RowsTakenById(choice.explained(done.taken)))


class _Choice:
    """Chooses the rows that this job and work item had written before its run began."""

    def __init__(
        self, run: Checked, assignment: Assignment, table: TableName, max_share: float
    ) -> None:
        self._run, self._ledger, self._table = run, assignment.ledger, table
        self._family_id, self._max_share = assignment.record.family_id, max_share
        job_run = self._ledger.read(_run_of_job, self._ledger.id)
        self._began = job_run.started_at
        replays = Replays.of(self._ledger.database).during(job_run)
        known = [replayed for replayed in replays if table in replayed.new_keys]
        self.new_keys = [key for replayed in known for key in replayed.new_keys[table]]
        self._replay_epochs = {replayed.epoch for replayed in known}
        self._writers: dict[tuple[int, int | None], int] = {}
        """By job or step, and source, one of its increments."""
        self._total = self._chosen = 0

    def count(self, rows: Mapping[int, int]) -> None:
        for holder in self._own(rows):
            self._total += rows[holder.id]
            if not holder.retracted and len(self._writers) < _NAMED_WRITERS:
                self._writers[holder.job_id, holder.source_id] = holder.id

    def among(self, missing: Mapping[int, int], *, has_new_keys: bool) -> list[int]:
        replays = self._replay_epochs if has_new_keys else ()
        chosen = [h.id for h in self._own(missing) if h.is_older or h.epoch in replays]
        self._chosen += sum(missing[id] for id in chosen)
        return chosen

    def confirm(self, *, is_list_empty: bool) -> None:
        if len(self._writers) > 1:
            writers = self._ledger.read(increments.listed, self._writers.values())
            names = sorted(repr(w.source) if w.source else w.job for w in writers)
            raise UsageError(
                f"{self._table} holds rows of several sources of this job ({', '.join(names)}), "
                "and one list of keys cannot speak for all. Nothing was deleted. Give each "
                "source a job or a work_item of its own."
            )
        deletion = Deletion(
            table=self._table,
            rows=self._chosen,
            total=self._total,
            max_share=self._max_share,
            is_list_empty=is_list_empty,
        )
        self._run.look(WriteMoments.before_deleting, deletion)

    def explained(self, taken: RowsTakenById) -> Iterator[tuple[int, RowsTaken]]:
        """A foreign key may have deleted rows of other jobs too."""
        for some in batches(taken):
            own = {holder.id for holder in self._own(some)}
            for id in some:
                yield id, taken[id]._replace(is_foreign=id not in own)

    def _own(self, ids: Collection[int]) -> list[OwnHolder]:
        return self._ledger.read(holders.of_family, list(ids), self._family_id, self._began)


def _run_of_job(connection: Connection, id: int) -> InstanceRecord:
    """That instance or, for a step, its job's."""
    run = instances.get(connection, id)
    while run and run.scope_id and run.parent_id:
        run = instances.get(connection, run.parent_id)
    assert run
    return run
