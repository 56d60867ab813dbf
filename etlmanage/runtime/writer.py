"""An attempt's `write()` and `delete_missing()`: whose rows it may take, and which it took."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Table, TableClause

from etlmanage.errors import SourceError, UsageError
from etlmanage.evidence import Taking
from etlmanage.feeds import feed_of
from etlmanage.ledger import increments, instances
from etlmanage.records import IncrementRecord, add_counts, job_label
from etlmanage.sources.base import Reading
from etlmanage.targets.base import RowCounts, TableName, Write, Written


class Writer:
    """`evidence` is that of all work so far, committed or not."""

    def __init__(self, write: Write, reading: Reading) -> None:
        self._write, self._reading, self._assignment = write, reading, write.assignment
        self._record, self._me = write.assignment.record, write.assignment.ledger
        self.evidence = self._record.progress.evidence
        self.calls = 0
        self._holders: dict[int, IncrementRecord] = {}

    def note(self, **facts: Any) -> None:
        self.evidence = replace(self.evidence, **facts)

    def put(self, table: object, rows: object) -> int:
        name = self._declared(table, "write()")
        self.calls += 1
        declared = table if isinstance(table, Table) else None
        done = self._write.put(name, feed_of(rows), declared, lambda ids: self._earlier(name, ids))
        keys = self._assignment.keys
        unique = [one for one in keys if done.taken and self._has_key_of_source(one)]

        def taking(id: int, generation: int, rows: int) -> Taking:
            holder = self._holders.get(id)
            has_left = bool(
                name in unique and holder and holder.source_id == self._record.source_id
            )
            # All tables with the source's key show the same moves, so only the first counts them.
            return Taking(generation, rows, rows * (has_left and name == unique[0]), not has_left)

        self._note_taken(done, taking)
        left = add_counts(self.evidence.target_rows or {}, {str(name).lower(): done.added})
        yielded = tuple(sorted({*self.evidence.yielded_to, *done.yielded_to}))
        self.note(target_rows=left, yielded_to=yielded)
        return done.rows

    def _has_key_of_source(self, name: TableName) -> bool:
        among_others = name.name if len(self._assignment.tables) > 1 else None
        return self._reading.is_unique_by(self._assignment.keys[name], among_others)

    def count_left(self, after_replay: RowCounts | None) -> None:
        """Before the last commit. What `write()` has counted holds if nothing else has written."""
        tables, keys = self._assignment.tables, self._assignment.keys
        left, filled = dict(self.evidence.target_rows or {}), []
        exact = {name.lower(): rows for name, rows in (after_replay or {}).items()}
        by_hand = self.evidence.by_hand or self._write.wrote_by_hand()
        is_whole = bool(left) and not by_hand
        for table in (one for one in tables if one != self._assignment.input_table):
            name = str(table).lower()
            rows = exact.get(name, left.pop(name, 0) if is_whole or table in keys else None)
            left.pop(name, None)
            if by_hand and not rows:
                counted, has_any = self._write.look_at(table)
                rows = counted if rows is None else rows
                filled += [name] * (has_any and not rows)
            left |= {} if rows is None else {name: rows}
        self.note(target_rows=left, by_hand=by_hand and bool(tables), filled=tuple(filled))

    def delete_missing(self, table: object, present: object, max_share: float) -> int:
        name = self._declared(table, "delete_missing()")
        if not (key := self._assignment.keys.get(name)):
            raise UsageError(
                f'delete_missing() needs the key of {name}. Pass keys={{"{name}": "id"}} to '
                "job_instance."
            )

        def choose(held: Mapping[int, int], missing: Mapping[Any, int]) -> list[int]:
            mine, finished = self._me.read(self._own_among, held)
            writers = {(one.job, one.source) for one in mine if not one.retracted}
            if len(writers) > 1:
                names = sorted(repr(source) if source else job for job, source in writers)
                raise UsageError(
                    f"{name} holds rows of several sources of this job ({', '.join(names[:5])}), "
                    "and one list of keys cannot speak for all. Nothing was deleted. Give each "
                    "source a job or a work_item of its own."
                )
            chosen = [id for id in finished if missing.get(id)]
            gone, total = sum(missing[id] for id in chosen), sum(held[one.id] for one in mine)
            if gone > max_share * total:
                raise SourceError(
                    f"{gone:,} of this job's {total:,} rows in {name} are missing from the keys, "
                    f"which is more than max_share={max_share:g}. Nothing was deleted. Check that "
                    "the keys are complete. If they are, raise max_share, up to 1."
                )
            return chosen

        declared = table if isinstance(table, Table) else None
        done = self._write.delete_missing(name, feed_of(present, key), declared, choose)
        self._note_taken(done, lambda _, generation, rows: Taking(generation, rows))
        return done.rows

    def _declared(self, table: object, what: str) -> TableName:
        known = self._assignment.tables
        if not isinstance(table, (str, TableClause)):
            raise UsageError(f"{what} takes a table's name or a SQLAlchemy table, not {table!r}.")
        text = table if isinstance(table, str) else table.fullname
        exact = [one for one in known if str(one) == text]
        alike = [one for one in known if str(one).lower() == text.lower()]
        found = exact or alike or [one for one in known if one.name.lower() == text.lower()]
        if len(found) == 1:
            return found[0]
        others = f" It declares: {', '.join(map(str, known))}." if known else ""
        raise UsageError(
            f"{what} needs a table that the job declares, so that a replay can take its rows "
            f'back. Pass target= and tables=["{text}"], or keys=, to job_instance.{others}'
        )

    def _earlier(self, name: TableName, ids: set[int]) -> set[int]:
        """With those that no ledger knows, such as the rows from before etlmanage."""

        def look(connection: Connection) -> dict[int, IncrementRecord]:
            self._holders |= {one.id: one for one in increments.by_ids(connection, ids)}
            return increments.stems(connection, [self._record.id, *ids])

        stems = self._me.read(look) if ids else {}
        known = [self._holders[id] for id in ids if id in self._holders]
        for one in known:
            if one.family_id != self._record.family_id:
                raise UsageError(
                    f"{self._record.label} of {self._me.job.label} would overwrite a row of "
                    f"{job_label(one.job, one.work_item)} in {name}, from its increment {one.id}. "
                    "Add a column that tells their rows apart to the key, or use a table for each."
                )
        me = self._record

        def is_later(one: IncrementRecord) -> bool:
            if one.source_id != me.source_id:
                return one.id > me.id
            return _is_later((stems[one.id], one.id), (stems[me.id], me.id))

        later = [one for one in known if is_later(one)]
        if later and self._reading.is_current and self._has_key_of_source(name):
            # The source has each key once, so a row that is in this window now has moved back.
            older = self._me.read(increments.done_before, me, [one.id for one in later])
            later = [one for one in later if one.id not in older]
        if later and me.source_id is None:  # its id is older than those of its own run's parts
            runs = self._me.read(
                instances.where, instances.c.id.in_({one.instance_id for one in later})
            )
            own = {run.id for run in runs if (run.scope_id or run.origin_id) == me.piece.scope_id}
            later = [one for one in later if one.instance_id not in own]
        return ids - {one.id for one in later}

    def _note_taken(self, done: Written, taking: Callable[[int, int, int], Taking]) -> None:
        taken = dict(self.evidence.taken)
        for (id, generation), rows in done.taken.items():
            taken[id] = taking(id, generation, rows).after(taken.get(id))
        self.note(taken=taken)

    def _own_among(
        self, connection: Connection, ids: Mapping[int, int]
    ) -> tuple[list[IncrementRecord], list[int]]:
        """Those of this job, and which of them had finished before its run began."""
        run = instances.get(connection, self._me.id)
        while run and run.scope_id and run.parent_id:
            run = instances.get(connection, run.parent_id)
        assert run
        found = increments.by_ids(connection, ids)
        mine = [one for one in found if one.family_id == self._record.family_id]
        ended = (one for one in mine if one.ended_at and one.ended_at <= run.started_at)
        return mine, [one.id for one in ended if not one.is_loading]


def _is_later(one: tuple[Any, int], other: tuple[Any, int]) -> bool:
    """Each is the increment that it stems from, and its own id."""
    (first, id), (second, other_id) = one, other
    if first.source_id == second.source_id and first.start != second.start:
        return bool(first.start > second.start)
    return (first.id, id) > (second.id, other_id)
