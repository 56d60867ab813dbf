"""The increments that hold the keys of a write: whose rows it may take, and what that means."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.runs import instances
from etlmanage.model.records import JobRecord
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.targets.base_write import Assignment, Written
from etlmanage.targets.table_names import TableName
from etlmanage.writing import holders
from etlmanage.writing.holders import Holder
from etlmanage.writing.moments import Checked, WriteMoments


class Takeovers:
    """Decides whose rows one attempt may take over, and says what it has taken.

    `is_unique` says that the source has each key once, in all its windows.
    """

    def __init__(self, run: Checked, assignment: Assignment) -> None:
        self._run = run
        self._record = assignment.record
        self._ledger = assignment.ledger
        self._ids_of_other_sources: set[int] = set()
        self._ids_of_other_work_items: set[int] = set()
        self._moves_counted_in: TableName | None = None

    def may_take(self, table: TableName, ids: set[int], *, is_unique: bool) -> set[int]:
        """Of the increments with these ids, return those whose rows may be overwritten.

        Those are the earlier ones, and those that no ledger knows, such as from before etlmanage.
        Between work items there is no order: the last load wins, if they may share keys at all.
        """
        record = self._record
        by_id, stems = self._ledger.read(_read_with_stems, [record.id, *ids])
        known = [by_id[id] for id in sorted(ids) if id in by_id]
        own = [holder for holder in known if holder.family_id == record.family_id]
        foreign = [holder for holder in known if holder.family_id != record.family_id]
        if foreign:
            self._require_shared(table, foreign)
            self._ids_of_other_work_items.update(holder.id for holder in foreign)
        ids_of_same_source = {holder.id for holder in own if holder.source_id == record.source_id}
        self._ids_of_other_sources |= ids - ids_of_same_source

        later = [holder for holder in own if self._is_later(holder, stems)]
        if later and is_unique:
            later = self._without_loaded_before(later)
        if later and record.source_id is None:
            later = self._without_parts_of_own_run(later)
        return ids - {holder.id for holder in later}

    def rows_taken(self, table: TableName, written: Written, *, is_unique: bool) -> RowsTakenById:
        """What a write has taken from each holder, and whether those rows moved or are shared."""
        if is_unique and self._moves_counted_in is None:
            self._moves_counted_in = table  # all such tables show the same moves, so one counts

        def explained(id: int, taken: RowsTaken) -> RowsTaken:
            if not is_unique or id in self._ids_of_other_sources:
                is_foreign = id in self._ids_of_other_work_items
                return taken._replace(is_shared=True, is_foreign=is_foreign)
            if table == self._moves_counted_in:
                return taken._replace(moved=taken.rows)
            return taken

        return RowsTakenById((id, explained(id, taken)) for id, taken in written.taken.entries())

    def _is_later(self, holder: Holder, stems: dict[int, Holder]) -> bool:
        """Whether a holder of the same job and work item comes after this increment."""
        record = self._record
        if holder.source_id != record.source_id:
            return holder.id > record.id
        their_stem = stems[holder.id]
        own_stem = stems[record.id]
        if their_stem.source_id == own_stem.source_id and their_stem.start != own_stem.start:
            return bool(their_stem.start > own_stem.start)
        return (their_stem.id, holder.id) > (own_stem.id, record.id)

    def _without_loaded_before(self, later: list[Holder]) -> list[Holder]:
        """Leave out the holders that were done before this attempt.

        The source has each key once, so a row of theirs that is in this window now has moved back.
        """
        later_ids = [holder.id for holder in later]
        done_before = self._ledger.read(increments.done_before, self._record, later_ids)
        return [holder for holder in later if holder.id not in done_before]

    def _without_parts_of_own_run(self, later: list[Holder]) -> list[Holder]:
        """Leave out the holders that are parts of the run that this increment stands for.

        They only seem later: a run's own increment has an older id than all its parts.
        """
        instance_ids = {holder.instance_id for holder in later}
        runs = self._ledger.read(instances.where, instances.c.id.in_(instance_ids))
        own_scope_id = self._record.piece.scope_id
        own_run_ids = {run.id for run in runs if (run.scope_id or run.origin_id) == own_scope_id}
        return [holder for holder in later if holder.instance_id not in own_run_ids]

    def _require_shared(self, table: TableName, foreign: list[Holder]) -> None:
        """Refuse to overwrite another job's rows, and let the checks judge another work item's."""
        job = self._ledger.read(jobs.get, self._record.family_id)
        holder_by_family = {holder.family_id: holder for holder in foreign}
        job_by_holder_id: dict[int, JobRecord] = {}
        for family_id, holder in holder_by_family.items():
            job_by_holder_id[holder.id] = self._ledger.read(jobs.get, family_id)
        for holder_id, other in job_by_holder_id.items():
            if other.name != job.name:
                raise UsageError(
                    f"{self._record.label} of {self._ledger.job.label} would overwrite a row of "
                    f"{other.label} in {table}, from its increment {holder_id}. Add a column that "
                    "tells their rows apart to the key, or use a table for each."
                )
        other_work_item = next(iter(job_by_holder_id.values()))
        self._run.run_checks(WriteMoments.before_taking, self._record, table, other_work_item)


def _read_with_stems(
    connection: Connection, ids: list[int]
) -> tuple[dict[int, Holder], dict[int, Holder]]:
    """These increments and their stems, both by the increment's id."""
    by_id = holders.read(connection, ids)
    return by_id, holders.stems(connection, by_id)
