"""The work of one attempt in a SQL target."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, ReplayRefused, UsageError
from etlmanage.model.records import Action, Receipt
from etlmanage.system import faults
from etlmanage.targets.base import (
    Assignment,
    Choose,
    MayAdd,
    MayTake,
    RowCounts,
    TableName,
    Unreadable,
    Write,
    Written,
    locked_by_dead,
    taken_over,
)
from etlmanage.targets.sql import constraints, looks, receipts, tables
from etlmanage.targets.sql.clearing import Cleared
from etlmanage.targets.sql.connection import TargetConnection
from etlmanage.targets.sql.keys.own_inserts import KeyedTables
from etlmanage.targets.sql.load import Load
from etlmanage.values.rows.feeds import Feed

if TYPE_CHECKING:
    from etlmanage.targets.sql.keys.mending import CopiedRows
    from etlmanage.targets.sql.keys.unstaged_mending import UnstagedCopiedRows
    from etlmanage.targets.sql.writing import Writing


class SqlWrite(Write):
    def __init__(self, assignment: Assignment, database: Database) -> None:
        super().__init__(assignment)
        self._database = database
        self._has_receipt = assignment.has_receipt
        self._load: Load | None = None
        self._cleared: Cleared | None = None
        self._remembered: dict[TableName, CopiedRows | UnstagedCopiedRows] = {}
        self._is_half_written = False
        self._sends, self._was_handed_out = 0, False

    def connection(self) -> TargetConnection:
        connection, keyed = self._used().connection, self.assignment.keys
        self._was_handed_out = True
        connection.keyed_tables = KeyedTables(map(str, keyed)) if keyed else None
        return connection

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        with self._whole() as load, self._advising(load, table):
            return self._writing.put(load, table, feed, declared, may_take)

    def add_lacking(
        self, table: TableName, feed: Feed, declared: Any, key: Sequence[str], may_add: MayAdd
    ) -> Written:
        with self._whole() as load, self._advising(load, table):
            load.connection.screen_table(str(table))
            done = self._copied_rows(table, key).add_lacking(feed, declared, may_add)
            self._writing.sends += 1
            return done

    def nullable_columns(self, table: TableName) -> Collection[str]:
        with self.own() as db:
            found = tables.spelled(db, table)
            return self._database.server.nullable_columns(db, tables.clause(found)) if found else ()

    def delete_missing(
        self, table: TableName, present: Feed, declared: Any, choose: Choose
    ) -> Written:
        with self._whole() as load, self._advising(load, table):
            return self._writing.delete_missing(load, table, present, declared, choose)

    def _advising(self, load: Load, table: TableName) -> AbstractContextManager[None]:
        return constraints.advising(load, table, self.assignment.keys.get(table))

    @contextmanager
    def own(self) -> Iterator[Connection]:
        """For etlmanage's own statements in this transaction."""
        with self._used().own() as connection:
            yield connection

    def begin(self) -> None:
        self._used().begin()

    def go_on(self) -> None:
        self._used().go_on()

    def commit(self, receipt: Receipt) -> None:
        record = self.assignment.record
        self._write_receipt(receipt)
        replays = [] if record.action is Action.LOAD else [record.id]
        commit_load(self._used(), "finish" if receipt.outcome else "checkpoint", replays)
        self._has_receipt = True

    def clear(self, *, required: bool, in_place: bool = False) -> RowCounts:
        if not self.assignment.tables:
            return {}
        keyed = self.assignment.keys if in_place else None
        spared = self._writing.begin_replay(self._used(), keyed) if keyed else ()
        with self.own() as connection:
            self._cleared = Cleared(connection, self.assignment, required=required, spared=spared)
        if any(self._cleared.rows.values()):
            self._used().watch_locks(f"increment {self.assignment.record.id}")
        return self._cleared.rows

    def begin_mending(self) -> None:
        if self.assignment.keys:
            self._writing.begin_replay(self._used(), self.assignment.keys)
        with self.own() as connection:
            spared = tables.resolve(connection, self.assignment, required=True)
            self._cleared = Cleared(connection, self.assignment, required=True, spared=spared)

    def remember_keys(self, tables: Collection[TableName], key: Sequence[str]) -> None:
        for table in tables:
            with suppress(UsageError):  # the table or the key is gone, which `clear` deals with
                rows = self._copied_rows(table, key)
                rows.remember()
                self._remembered[table] = rows

    def count_forgotten(self) -> RowCounts:
        remembered, self._remembered = self._remembered, {}
        return {str(table): rows.count_forgotten() for table, rows in remembered.items()}

    def committed_early(self) -> bool:
        if self._database.server.target.stops_commits:
            return False
        with self.own():
            return self._used().connection.load_transaction.committed_early(
                self.assignment.record.id
            )

    def end_in_place(self, *, delete: bool) -> int:
        if not self.assignment.keys or not self._cleared:
            return 0
        self._used().check()
        with self.own() as connection:
            left = self._writing.count_unwritten(connection)
            if left and delete:
                for some in self._writing.unwritten(connection):
                    self._cleared.delete(connection, some)
        self._writing.end_replay()
        return left

    def count_rows(self) -> RowCounts:
        self._used().check()
        with self.own() as connection:
            return self._cleared.count_again(connection) if self._cleared else {}

    def wrote_by_hand(self) -> bool:
        # The driver's connection can be reached in more ways than `dbapi`.
        is_unseen = self._was_handed_out and not self._sends
        return is_unseen or bool(self._load and self._load.connection.was_written)

    def look_at(self, table: TableName) -> tuple[int | None, bool]:
        id, known = self.assignment.record.id, self._database.facts.setdefault("indexed", {})
        self._used().check()
        with self.own() as db, suppress(Unreadable):
            if known.get(table) is None:
                known[table] = looks.is_indexed(db, table)
            rows = looks.rows_by_increment(db, table, id, id).get(id, 0) if known[table] else None
            return rows, bool(rows) or looks.has_rows(db, table)
        return None, False

    def roll_back(self) -> None:
        if self._load:
            self._is_half_written = False
            self._load.roll_back()
            self._load.go_on()

    def close(self, *, disconnect: bool = False) -> None:
        load, self._load = self._load, None
        if load:
            load.close(disconnect=disconnect)

    def close_if_idle(self) -> bool:
        if self._load and not self._load.may_discard():
            return False
        # The script may have kept the driver's connection, and what it wrote there would be lost.
        self.close(disconnect=True)
        return True

    def is_dirty(self) -> bool:
        return self._load is not None and self._load.is_dirty()

    def has_output(self) -> bool:
        if (load := self._load) is None:
            return False
        load.check()
        if (reported := load.connection.changed_rows) is not False:
            return reported or self._has_unreported_write(load)
        # A savepoint has undone the last write. Only then is it worth what may be a scan.
        with load.own() as db:
            found = tables.resolve(db, self.assignment, required=False)
            return any(tables.has_rows(db, one, self.assignment.record.id) for one in found)

    def mark(self) -> object:
        return self._load, self._load and self._load.writes(), self._sends

    def wrote_since(self, mark: object) -> bool:
        assert isinstance(mark, tuple)
        load, writes, sends = mark
        if sends != self._sends:
            return True
        return bool(self._load and self._load.wrote_since(writes if load is self._load else None))

    @contextmanager
    def undoable(self) -> Iterator[None]:
        nests = self._database.server.target.has_savepoints
        try:
            with self.connection().begin_nested() if nests else super().undoable():
                yield
        except Exception:
            if self._load:
                self._load.connection.require_transaction()  # the error may have ended all of it
            raise

    def explain(self, error: BaseException) -> BaseException:
        plain: BaseException | None = self._load.explain(error) if self._load else None
        if self.assignment.lock_wait and self._database.fault(error) is Fault.LOCKED:
            plain = locked_by_dead(self.assignment.record, error)
        if plain is None:
            return error
        plain.__cause__ = error
        return plain

    @cached_property
    def _writing(self) -> Writing:
        if not self._database.server.target.has_scratch_tables:
            from etlmanage.targets.sql.keys.unstaged import UnstagedWriting

            return UnstagedWriting(self.assignment)
        from etlmanage.targets.sql.writing import Writing

        return Writing(self.assignment)

    def _copied_rows(self, table: TableName, key: Sequence[str]) -> CopiedRows | UnstagedCopiedRows:
        from etlmanage.targets.sql.destination import Destination

        to, id = Destination.of(self._used(), table), self.assignment.record.id
        if not self._database.server.target.has_scratch_tables:
            from etlmanage.targets.sql.keys.unstaged_mending import UnstagedCopiedRows

            return UnstagedCopiedRows(to, key, id)
        from etlmanage.targets.sql.keys.mending import CopiedRows

        return CopiedRows(to, key, id)

    @contextmanager
    def _whole(self) -> Iterator[Load]:
        """Around a write, of which no part may be committed alone."""
        load, before = self._used(), self._writing.sends
        load.connection.require_transaction()
        try:
            yield load
        except BaseException:
            is_undone = load.connection.in_nested_transaction()  # or soon will be
            self._is_half_written |= self._writing.sends != before and not is_undone
            raise
        if self._writing.sends != before:
            self._sends += 1
            load.connection.changed_rows = True

    def _used(self) -> Load:
        if self._load is None:
            self._load, self.was_used = self._open(), True
            try:
                self._load.work_for(self.assignment.record.id, self.assignment.record.epoch)
            except BaseException:
                self.close()
                raise
        return self._load

    def _open(self) -> Load:
        return Load(self._database, self.assignment.lock_wait)

    def _has_unreported_write(self, load: Load) -> bool:
        return load.wrote_since(None) or load.is_dirty()

    def _write_receipt(self, receipt: Receipt) -> None:
        if self._is_half_written:
            raise UsageError(
                "A write() failed, and some of its rows may have arrived, so nothing was "
                "committed. Let its error leave the block or, to go on after it, call it inside "
                "connection.begin_nested()."
            )
        self._used().check()
        with self.own() as connection:
            if not receipts.write(connection, receipt, exists=self._has_receipt):
                raise taken_over(self.assignment.record)


def commit_load(load: Load, name: str, replays: Sequence[int] = ()) -> None:
    """A deferred constraint is checked only now. If it fails, it refuses `replays`."""
    try:
        with faults.around(f"target {name}"):
            load.commit()
    except DatabaseError as error:
        if not replays or load.database.fault(error) is not Fault.CONSTRAINT:
            raise
        raise ReplayRefused(
            f"The replay or retraction of increment {', '.join(map(str, replays))} was rolled "
            f"back: it breaks a constraint ({Database.reason(error.__context__ or error)}). If "
            "other rows refer to its rows, list their table in tables=, retract them first, or "
            "drop the foreign key."
        ) from None
