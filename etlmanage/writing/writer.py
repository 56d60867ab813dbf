"""An attempt's `write()` and `delete_missing()`, and the evidence of what they did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from typing import Any

from sqlalchemy import Table, TableClause

from etlmanage.errors import UsageError
from etlmanage.model.evidence import Evidence
from etlmanage.model.records import Action, IncrementRecord, add_counts
from etlmanage.model.rows_taken import RowsTakenById
from etlmanage.sources.base import Copy, Reading
from etlmanage.targets.base import MOST_NEW_KEYS, Key, RowCounts, TableName, Write
from etlmanage.values.rows.feeds import feed_of
from etlmanage.values.rules import Rules
from etlmanage.writing import deletions
from etlmanage.writing.keys import Holders
from etlmanage.writing.mending import Mending
from etlmanage.writing.moments import Checked, WriteMoments
from etlmanage.writing.plain_copies import Copies
from etlmanage.writing.replayed_keys import Replayed, Replays


class Writer:
    """`evidence` is that of all work so far, committed or not. `last` is of the load before."""

    def __init__(self, run: Checked, write: Write, reading: Reading, last: Evidence) -> None:
        self._run, self._write, self._reading = run, write, reading
        self._assignment, self._record = write.assignment, write.assignment.record
        self._holders = Holders(run, write.assignment)
        self.copies = Copies(reading, write.assignment.keys)
        self.mending = Mending(write, self.copies, last) if self._record.is_mending else None
        self.evidence = self._record.progress.evidence
        self.calls = 0
        self._new_keys: dict[TableName, list[Key]] = {}
        """In a replay or mending, by each table for which all are known."""
        if self._record.action is Action.REPLAY:
            self._new_keys = {table: [] for table in write.assignment.keys}

    def note(self, **facts: Any) -> None:
        self.evidence = replace(self.evidence, **facts)

    def note_kept(self, last: IncrementRecord) -> None:
        """Under `--keep-rows`, tables without a key have the old rows beside the new."""
        keyed = {str(table).lower() for table in self._assignment.keys}
        before = last.progress.evidence.target_rows or {}
        if left := {name: rows for name, rows in before.items() if rows and name not in keyed}:
            self.note(target_rows=left, kept=(last.source_rows or 0) + last.rows_kept)

    def put(self, table: object, rows: object, timezone: tzinfo | None) -> int:
        name = self._declared(table, "write()")
        declared = table if isinstance(table, Table) else None
        self.calls += 1
        copy = self._reading.copy_in(rows)
        is_first = not self.copies.has_written(name)  # a further write may add other columns
        self.copies.note_write(name, copy)
        if copy and is_first:
            self._follow_shape(name, rows, copy)
        is_unique = bool(copy and not copy.may_overlap and self.copies.key_in(name, copy))
        may_take = partial(self._holders.may_take, name, is_unique=is_unique)
        feed = feed_of(rows, self._rules(name, timezone, is_copy=copy is not None))
        try:
            done = (self.mending or self._write).put(name, feed, declared, may_take)
        except BaseException:
            self.copies.note_other_use()  # the script may go on without these rows
            raise
        self._note_taken(self._holders.takings(name, done, is_unique=is_unique))
        self._note_new_keys(name, done.new_keys)
        left = add_counts(self.evidence.target_rows or {}, {str(name).lower(): done.added})
        self.note(target_rows=left)
        if done.yielded_to:
            self.note(yielded_to=tuple(sorted({*self.evidence.yielded_to, *done.yielded_to})))
        return done.rows

    def delete_missing(
        self, table: object, present: object, max_share: float, timezone: tzinfo | None
    ) -> int:
        name = self._declared(table, "delete_missing()")
        declared = table if isinstance(table, Table) else None
        feed = feed_of(present, self._rules(name, timezone), self._assignment.keys.get(name, ()))
        done = deletions.delete_missing(self._run, self._write, name, declared, feed, max_share)
        self._note_taken(done.taken)
        return done.rows

    def count_left(self, after_replay: RowCounts | None) -> None:
        """Before the last commit. What `write()` has counted holds if nothing else has written."""
        tables, keys = self._assignment.tables, self._assignment.keys
        left, filled = dict(self.evidence.target_rows or {}), []
        exact = {name.lower(): rows for name, rows in (after_replay or {}).items()}
        by_hand = not self.copies.tables and (self.evidence.by_hand or self._write.wrote_by_hand())
        is_whole = bool(left) and not by_hand
        for table in (one for one in tables if one != self._assignment.input_table):
            name = str(table).lower()
            rows = exact.get(name, left.pop(name, 0) if is_whole or table in keys else None)
            left.pop(name, None)
            if by_hand and not rows:
                counted, has_any = self._write.look_at(table)
                rows = counted if rows is None else rows
                if has_any and not rows:
                    filled.append(name)
            if rows is not None:
                left[name] = rows
        self.note(target_rows=left, by_hand=by_hand and bool(tables), filled=tuple(filled))
        self.note(key=self.copies.key, copied=self.copies.tables)
        if not by_hand:
            self._remember_replay()

    def _rules(self, table: TableName, timezone: tzinfo | None, *, is_copy: bool = False) -> Rules:
        key = self._assignment.keys.get(table, ())
        return Rules(is_copy=is_copy, key=key, timezone=timezone, zones=self._reading.zones)

    def _follow_shape(self, table: TableName, rows: object, copy: Copy) -> None:
        """A row that is written again must not keep its old value of a column that is gone."""
        self._run.look(WriteMoments.before_copy, self._record.source_id or 0, table, copy)
        if copy.gone:
            nullable = set(map(str.lower, self._write.nullable_columns(table)))
            self._reading.add_nulls(rows, [name for name in copy.gone if name.lower() in nullable])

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

    def _note_taken(self, takings: RowsTakenById) -> None:
        if takings:
            self.note(taken=self.evidence.taken.plus(takings))

    def _note_new_keys(self, table: TableName, keys: Sequence[Key] | None) -> None:
        known = self._new_keys.pop(table, None)
        if known is not None and keys is not None and len(known) + len(keys) < MOST_NEW_KEYS:
            known.extend(keys)
            self._new_keys[table] = known

    def _remember_replay(self) -> None:
        record = self._record
        if self._new_keys and record.receipted_at:
            replayed = Replayed(
                family_id=record.family_id,
                epoch=record.epoch,
                loaded_at=record.receipted_at,
                new_keys=self._new_keys,
            )
            Replays.of(self._assignment.ledger.database).add(replayed)
