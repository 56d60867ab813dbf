"""The increments that hold the keys of a write: whose rows it may take, and what that means."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.ledger import increments, jobs
from etlmanage.ledger.runs import instances
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.targets.base import Assignment, TableName, Written
from etlmanage.writing import holders
from etlmanage.writing.holders import Holder
from etlmanage.writing.moments import Checked, WriteMoments


class Holders:
    """One attempt's. `is_unique` says that the source has each key once, in all its windows."""

    def __init__(self, run: Checked, assignment: Assignment) -> None:
        self._run, self._record, self._ledger = run, assignment.record, assignment.ledger
        self._of_other_sources: set[int] = set()
        self._of_other_work_items: set[int] = set()
        self._moves_counted_in: TableName | None = None

    def may_take(self, table: TableName, ids: set[int], *, is_unique: bool) -> set[int]:
        """The earlier ones, with those that no ledger knows, such as from before etlmanage.

        Between work items there is no order: the last load wins, if they may share keys at all.
        """
        record = self._record

        def look(connection: Connection) -> tuple[dict[int, Holder], dict[int, Holder]]:
            found = holders.read(connection, [record.id, *ids])
            return found, holders.stems(connection, found)

        found, stems = self._ledger.read(look)
        known = [found[id] for id in sorted(ids) if id in found]
        own = [holder for holder in known if holder.family_id == record.family_id]
        if foreign := [holder for holder in known if holder.family_id != record.family_id]:
            self._require_shared(table, foreign)
            self._of_other_work_items.update(holder.id for holder in foreign)
        alike = {holder.id for holder in own if holder.source_id == record.source_id}
        self._of_other_sources |= ids - alike

        def is_later(holder: Holder) -> bool:
            if holder.source_id != record.source_id:
                return holder.id > record.id
            theirs, ours = stems[holder.id], stems[record.id]
            if theirs.source_id == ours.source_id and theirs.start != ours.start:
                return bool(theirs.start > ours.start)
            return (theirs.id, holder.id) > (ours.id, record.id)

        later = [holder for holder in own if is_later(holder)]
        if later and is_unique:  # so a row that is in this window now has moved back
            older = self._ledger.read(increments.done_before, record, [h.id for h in later])
            later = [holder for holder in later if holder.id not in older]
        if later and record.source_id is None:  # its id is older than those of its own run's parts
            by = instances.c.id.in_({holder.instance_id for holder in later})
            runs = self._ledger.read(instances.where, by)
            parts = {r.id for r in runs if (r.scope_id or r.origin_id) == record.piece.scope_id}
            later = [holder for holder in later if holder.instance_id not in parts]
        return ids - {holder.id for holder in later}

    def takings(self, table: TableName, done: Written, *, is_unique: bool) -> RowsTakenById:
        """By holder, what a write has taken."""
        if is_unique:  # all such tables show the same moves, so only the first counts them
            self._moves_counted_in = self._moves_counted_in or table

        def explained(id: int, taking: RowsTaken) -> RowsTaken:
            if not is_unique or id in self._of_other_sources:
                return taking._replace(is_shared=True, is_foreign=id in self._of_other_work_items)
            return taking._replace(moved=taking.rows) if table == self._moves_counted_in else taking

        return RowsTakenById((id, explained(id, taking)) for id, taking in done.taken.entries())

    def _require_shared(self, table: TableName, foreign: list[Holder]) -> None:
        job = self._ledger.read(jobs.get, self._record.family_id)
        one_each = {holder.family_id: holder for holder in foreign}
        others = {h.id: self._ledger.read(jobs.get, family) for family, h in one_each.items()}
        for id, other in others.items():
            if other.name != job.name:
                raise UsageError(
                    f"{self._record.label} of {self._ledger.job.label} would overwrite a row of "
                    f"{other.label} in {table}, from its increment {id}. Add a column that tells "
                    "their rows apart to the key, or use a table for each."
                )
        self._run.look(WriteMoments.before_taking, self._record, table, next(iter(others.values())))
