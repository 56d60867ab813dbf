"""The increments that hold the keys of a write: whose rows it may take, and what that means."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.evidence import Taking
from etlmanage.ledger import increments, instances
from etlmanage.records import IncrementRecord, job_label
from etlmanage.runtime.moments import Checked
from etlmanage.targets.base import Assignment, TableName, Written


class Holders:
    """One attempt's. `is_unique` says that the source has each key once, in all its windows."""

    def __init__(self, run: Checked, assignment: Assignment) -> None:
        self._run, self._record, self._ledger = run, assignment.record, assignment.ledger
        self._known: dict[int, IncrementRecord] = {}
        self._moves_counted_in: TableName | None = None

    def may_take(self, table: TableName, ids: set[int], *, is_unique: bool) -> set[int]:
        """The earlier ones, with those that no ledger knows, such as from before etlmanage."""
        record = self._record

        def look(connection: Connection) -> dict[int, IncrementRecord]:
            self._known |= {holder.id: holder for holder in increments.by_ids(connection, ids)}
            return increments.stems(connection, [record.id, *ids])

        stems = self._ledger.read(look) if ids else {}
        known = [self._known[id] for id in ids if id in self._known]
        for holder in known:
            if holder.family_id != record.family_id:
                raise UsageError(
                    f"{record.label} of {self._ledger.job.label} would overwrite a row of "
                    f"{job_label(holder.job, holder.work_item)} in {table}, from its increment "
                    f"{holder.id}. Add a column that tells their rows apart to the key, or use a "
                    "table for each."
                )

        def is_later(holder: IncrementRecord) -> bool:
            if holder.source_id != record.source_id:
                return holder.id > record.id
            return _is_later((stems[holder.id], holder.id), (stems[record.id], record.id))

        later = [holder for holder in known if is_later(holder)]
        if later and is_unique:  # so a row that is in this window now has moved back
            older = self._ledger.read(increments.done_before, record, [h.id for h in later])
            later = [holder for holder in later if holder.id not in older]
        if later and record.source_id is None:  # its id is older than those of its own run's parts
            by = instances.c.id.in_({holder.instance_id for holder in later})
            runs = self._ledger.read(instances.where, by)
            own = {r.id for r in runs if (r.scope_id or r.origin_id) == record.piece.scope_id}
            later = [holder for holder in later if holder.instance_id not in own]
        return ids - {holder.id for holder in later}

    def takings(self, table: TableName, done: Written, *, is_unique: bool) -> dict[int, Taking]:
        """By holder, what a write has taken."""
        if is_unique:  # all such tables show the same moves, so only the first counts them
            self._moves_counted_in = self._moves_counted_in or table
        found = {}
        for (id, generation), rows in done.taken.items():
            holder = self._known.get(id)
            is_same_source = holder is not None and holder.source_id == self._record.source_id
            has_left = is_unique and is_same_source
            moved = rows if has_left and table == self._moves_counted_in else 0
            found[id] = Taking(generation, rows=rows, moved=moved, is_shared=not has_left)
        return found


def _is_later(one: tuple[Any, int], other: tuple[Any, int]) -> bool:
    """Each is the increment that it stems from, and its own id."""
    (first, id), (second, other_id) = one, other
    if first.source_id == second.source_id and first.start != second.start:
        return bool(first.start > second.start)
    return (first.id, id) > (second.id, other_id)
