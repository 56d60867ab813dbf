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
from etlmanage.targets.base_write import MOST_NEW_KEYS, CopiedTable, Key, RowCounts, Write, Written
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import feed_of
from etlmanage.values.rules import WriteRules
from etlmanage.writing import deletions
from etlmanage.writing.mending import Mending
from etlmanage.writing.moments import Checked, WriteMoments
from etlmanage.writing.plain_copies import Copies
from etlmanage.writing.replayed_keys import Replayed, Replays
from etlmanage.writing.takeovers import Takeovers


class Writer:
    """Writes and deletes for one attempt. `last` is the evidence of the load before, if any."""

    def __init__(self, run: Checked, write: Write, reading: Reading, last: Evidence) -> None:
        self._run = run
        self._write = write
        self._reading = reading
        self._assignment = write.assignment
        self._record = write.assignment.record
        self._takeovers = Takeovers(run, write.assignment)
        self.copies = Copies(reading, write.assignment.keys)
        self.mending = Mending(write, self.copies, last) if self._record.is_mending else None
        self.evidence = self._record.progress.evidence
        """The evidence of all work so far, committed or not."""
        self.calls = 0
        """How often `write()` was called."""
        self._new_keys: dict[TableName, list[Key]] = {}
        """The keys that a replay or mending has added, by each table for which all are known."""
        if self._record.action is Action.REPLAY:
            self._new_keys = {table: [] for table in write.assignment.keys}

    def note(self, **facts: Any) -> None:
        """Set these fields of the evidence."""
        self.evidence = replace(self.evidence, **facts)

    def note_kept(self, last: IncrementRecord) -> None:
        """Count the old rows that `--keep-rows` leaves beside the new, in tables without a key."""
        keyed = {str(table).lower() for table in self._assignment.keys}
        old_rows = last.progress.evidence.target_rows or {}
        kept_rows = {name: rows for name, rows in old_rows.items() if rows and name not in keyed}
        if kept_rows:
            self.note(target_rows=kept_rows, kept=(last.source_rows or 0) + last.rows_kept)

    def put(self, table: object, rows: object, timezone: tzinfo | None) -> int:
        """Carry out a call of `write()`, and return the number of rows."""
        name = self._declared_name(table, "write()")
        declared = table if isinstance(table, Table) else None
        self.calls += 1
        copy = self._reading.describe_copy(rows)
        is_first = not self.copies.has_written(name)  # a further write may add other columns
        self.copies.note_write(name, copy)
        is_unique = bool(copy and not copy.may_overlap and self.copies.key_in(name, copy))
        may_take = partial(self._takeovers.may_take, name, is_unique=is_unique)
        rules = self._rules(name, timezone, is_copy=copy is not None)
        destination = self.mending or self._write
        try:
            if copy:
                rules = self._write.prepare_copy(name, self._copied_table(name, copy), rules)
            if copy and is_first:
                self._compare_columns(name, rows, copy)
            written = destination.put(name, feed_of(rows, rules), declared, may_take)
        except BaseException:
            self.copies.note_other_use()  # the script may go on without these rows
            raise
        self._note_written(name, written, is_unique=is_unique)
        return written.rows

    def delete_missing(
        self, table: object, present: object, max_share: float, timezone: tzinfo | None
    ) -> int:
        """Carry out a call of `delete_missing()`, and return the number of deleted rows."""
        name = self._declared_name(table, "delete_missing()")
        declared = table if isinstance(table, Table) else None
        key = self._assignment.keys.get(name, ())
        feed = feed_of(present, self._rules(name, timezone), key)
        deleted = deletions.delete_missing(
            self._run, self._write, name, declared=declared, present=feed, max_share=max_share
        )
        self._note_taken(deleted.taken)
        return deleted.rows

    def note_target_rows(self, after_replay: RowCounts | None) -> None:
        """Note how many rows the increment leaves in each table, before its last commit.

        `after_replay` are exact counts, if a replay has just taken them.
        """
        tables = self._assignment.tables
        is_plain_copy = bool(self.copies.tables)
        by_hand = not is_plain_copy and (self.evidence.by_hand or self._write.wrote_by_hand())
        target_rows = dict(self.evidence.target_rows or {})
        exact_rows = {name.lower(): rows for name, rows in (after_replay or {}).items()}
        # What `write()` has counted holds if nothing else has written.
        only_write_has_written = bool(target_rows) and not by_hand
        filled = []
        for table in tables:
            if table == self._assignment.input_table:
                continue
            name = str(table).lower()
            written_rows = target_rows.pop(name, 0)
            rows: int | None = None
            if name in exact_rows:
                rows = exact_rows[name]
            elif only_write_has_written or table in self._assignment.keys:
                rows = written_rows
            if by_hand and not rows:
                cheap_count, has_any_row = self._write.count_if_cheap(table)
                if rows is None:
                    rows = cheap_count
                if has_any_row and not rows:
                    filled.append(name)
            if rows is not None:
                target_rows[name] = rows
        self.note(
            target_rows=target_rows,
            by_hand=by_hand and bool(tables),
            filled=tuple(filled),
            key=self.copies.key,
            copied=self.copies.tables,
        )
        if not by_hand:
            self._remember_replay()

    def _rules(
        self, table: TableName, timezone: tzinfo | None, *, is_copy: bool = False
    ) -> WriteRules:
        key = self._assignment.keys.get(table, ())
        return WriteRules(is_copy=is_copy, key=key, timezone=timezone, zones=self._reading.zones)

    def _copied_table(self, table: TableName, copy: Copy) -> CopiedTable:
        def before_creating(was_made: bool) -> None:
            source_id = self._record.source_id or 0
            self._run.run_checks(WriteMoments.before_creating, source_id, table, was_made)

        return CopiedTable(
            server=copy.server,
            columns=copy.columns,
            primary_key=copy.primary_key,
            read_types=copy.read_types,
            before_creating=before_creating,
        )

    def _compare_columns(self, table: TableName, rows: object, copy: Copy) -> None:
        """Have the checks compare the copy's columns, and add NULL for those that are gone.

        A row that is written again must not keep its old value of such a column.
        """
        self._run.run_checks(WriteMoments.before_copy, self._record.source_id or 0, table, copy)
        if copy.dropped_columns:
            nullable = {name.lower() for name in self._write.nullable_columns(table)}
            self._reading.add_nulls(
                rows, [name for name in copy.dropped_columns if name.lower() in nullable]
            )

    def _declared_name(self, table: object, what: str) -> TableName:
        """Find the table among those that the job declares, or refuse it."""
        if not isinstance(table, (str, TableClause)):
            raise UsageError(f"{what} takes a table's name or a SQLAlchemy table, not {table!r}.")
        text = table if isinstance(table, str) else str(table.fullname)
        declared = self._assignment.tables
        matches = _best_matches(text, declared)
        if len(matches) == 1:
            return matches[0]
        others = f" It declares: {', '.join(map(str, declared))}." if declared else ""
        raise UsageError(
            f"{what} needs a table that the job declares, so that a replay can take its rows "
            f'back. Pass target= and tables=["{text}"], or keys=, to job_instance.{others}'
        )

    def _note_written(self, table: TableName, written: Written, *, is_unique: bool) -> None:
        self._note_taken(self._takeovers.rows_taken(table, written, is_unique=is_unique))
        self._note_new_keys(table, written.new_keys)
        added = {str(table).lower(): written.added}
        self.note(target_rows=add_counts(self.evidence.target_rows or {}, added))
        if written.yielded_to:
            yielded_to = {*self.evidence.yielded_to, *written.yielded_to}
            self.note(yielded_to=tuple(sorted(yielded_to)))

    def _note_taken(self, taken: RowsTakenById) -> None:
        if taken:
            self.note(taken=self.evidence.taken.plus(taken))

    def _note_new_keys(self, table: TableName, keys: Sequence[Key] | None) -> None:
        """Add to the table's new keys, or give the table up if some are unknown or too many."""
        known = self._new_keys.pop(table, None)
        if known is None or keys is None:
            return
        if len(known) + len(keys) < MOST_NEW_KEYS:
            known.extend(keys)
            self._new_keys[table] = known

    def _remember_replay(self) -> None:
        """Keep a replay's new keys for a later `delete_missing()` in this process."""
        record = self._record
        if self._new_keys and record.receipted_at:
            replayed = Replayed(
                family_id=record.family_id,
                epoch=record.epoch,
                loaded_at=record.receipted_at,
                new_keys=self._new_keys,
            )
            Replays.of(self._assignment.ledger.database).add(replayed)


def _best_matches(text: str, tables: Sequence[TableName]) -> list[TableName]:
    """The tables that the text names: exactly, or else in any case, or else without a schema."""
    exact = [table for table in tables if str(table) == text]
    in_any_case = [table for table in tables if str(table).lower() == text.lower()]
    without_schema = [table for table in tables if table.name.lower() == text.lower()]
    return exact or in_any_case or without_schema
