"""The work of one attempt in a SQL target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection, delete, select

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, ReplayRefused, UsageError
from etlmanage.model.records import Action, Receipt
from etlmanage.system import faults
from etlmanage.targets.base import Unreadable
from etlmanage.targets.base_write import (
    Assignment,
    CopiedTable,
    DeletionChooser,
    MayAdd,
    MayTake,
    RowCounts,
    Write,
    Written,
    locked_by_dead,
    taken_over,
)
from etlmanage.targets.sql import receipts, table_queries, tables
from etlmanage.targets.sql.clearing import IncrementRows
from etlmanage.targets.sql.connection import RowChanges, TargetConnection
from etlmanage.targets.sql.constraint_advice import advising_on_constraints
from etlmanage.targets.sql.keys.own_inserts import InsertGuard
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed
from etlmanage.values.rules import WriteRules

if TYPE_CHECKING:
    from etlmanage.targets.sql.keys.mending import CopiedRows
    from etlmanage.targets.sql.keys.unstaged_mending import UnstagedCopiedRows
    from etlmanage.targets.sql.row_writer import RowWriter


class _WritesSoFar(NamedTuple):
    """What `write_marker` returns. A tuple, since one may be made for each item of a source."""

    load: Load | None
    load_marker: object
    calls_that_wrote: int


class SqlWrite(Write):
    def __init__(self, assignment: Assignment, database: Database) -> None:
        super().__init__(assignment)
        self._database = database
        self._increment_id = assignment.record.id
        self._has_receipt = assignment.has_receipt
        self._load: Load | None = None
        self._increment_rows: IncrementRows | None = None
        """Set by `clear` or `begin_mending`."""
        self._remembered: dict[TableName, CopiedRows | UnstagedCopiedRows] = {}
        self._is_half_written = False
        self._calls_that_wrote = 0
        """How many calls of `put` and its like have sent rows, and succeeded."""
        self._was_handed_out = False
        """Whether the script has been given the connection."""
        self._preparations: list[Callable[[], object]] = []
        """The calls that have begun a replay, a mending or a retry, and are not committed."""

    # The connection.

    def connection(self) -> TargetConnection:
        connection = self.use_load().connection
        self._was_handed_out = True
        keyed_tables = self.assignment.keys
        connection.guard_inserts(InsertGuard(map(str, keyed_tables)) if keyed_tables else None)
        return connection

    @contextmanager
    def unguarded(self) -> Iterator[Connection]:
        """Give the connection for etlmanage's own statements in this transaction."""
        with self.use_load().unguarded() as connection:
            yield connection

    def use_load(self) -> Load:
        """Return the load, and open it if this is the first use."""
        if self._load is None:
            self._load = self._open_load()
            self.was_used = True
            try:
                self._load.work_for(self._increment_id, self.assignment.record.epoch)
            except BaseException:
                self.close()
                raise
        return self._load

    def _open_load(self) -> Load:
        return Load(self._database, self.assignment.lock_wait)

    def can_pause(self) -> bool:
        """Whether the transaction holds nothing that `paused` could not do again."""
        return not self._was_handed_out and not self._row_writer.parts_sent

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Give up the transaction and its locks for the block, and then begin it anew."""
        preparations = self._preparations
        self.close()
        del self._row_writer
        # Until they are done again, a script that goes on after an error must not commit.
        self._is_half_written = bool(preparations)
        yield
        for prepare in preparations:
            prepare()
        self._is_half_written = False

    # Writing rows.

    def prepare_copy(self, table: TableName, copied: CopiedTable, rules: WriteRules) -> WriteRules:
        from etlmanage.targets.sql.own import following

        return following.prepare(self, self._database, table, copied, rules)

    def put(self, table: TableName, feed: Feed, declared: Any, may_take: MayTake) -> Written:
        with self._all_or_nothing() as load, self._advising(load, table):
            return self._row_writer.put(load, table, feed, declared, may_take)

    def add_lacking(
        self, table: TableName, feed: Feed, declared: Any, key: Sequence[str], may_add: MayAdd
    ) -> Written:
        with self._all_or_nothing() as load, self._advising(load, table):
            load.connection.require_safe_table(str(table))
            written = self._copied_rows(table, key).add_lacking(feed, declared, may_add)
            self._row_writer.parts_sent += 1
            return written

    def delete_missing(
        self, table: TableName, present: Feed, declared: Any, choose: DeletionChooser
    ) -> Written:
        with self._all_or_nothing() as load, self._advising(load, table):
            return self._row_writer.delete_missing(load, table, present, declared, choose)

    def delete_by_column(self, table: TableName, column: str, values: Feed) -> int:
        """Delete and count the rows whose column is NULL or has one of these values."""
        from etlmanage.targets.sql.destination import Destination
        from etlmanage.targets.sql.scratch import scratch_table

        rows_changed = self._database.server.target.rows_changed
        with self._all_or_nothing() as load, self._advising(load, table):
            destination = Destination.of(load, table)
            own = destination.table.c[column]
            with scratch_table(destination, [column], is_indexed=True) as listed:
                for part in destination.parts(values):
                    part.send(listed, {})
                with destination.refusing(destination.table) as connection:
                    # In one statement, the OR would keep a server from joining.
                    return sum(
                        rows_changed(connection.execute(delete(destination.table).where(condition)))
                        for condition in (own.in_(select(listed.c[column])), own.is_(None))
                    )

    def nullable_columns(self, table: TableName) -> Collection[str]:
        with self.unguarded() as connection:
            name = tables.find(connection, table)
            if name is None:
                return ()
            return self._database.server.nullable_columns(connection, tables.clause(name))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[Load]:
        """Surround a call that writes. If it fails halfway, the next commit is refused."""
        load = self.use_load()
        sent_before = self._row_writer.parts_sent
        load.connection.require_transaction()
        try:
            yield load
        except BaseException:
            is_undone = load.connection.in_nested_transaction()  # or soon will be
            if self._row_writer.parts_sent != sent_before and not is_undone:
                self._is_half_written = True
            raise
        if self._row_writer.parts_sent != sent_before:
            self._calls_that_wrote += 1
            load.connection.row_changes = RowChanges.REPORTED

    def _advising(self, load: Load, table: TableName) -> AbstractContextManager[None]:
        return advising_on_constraints(load, table, has_key=bool(self.assignment.keys.get(table)))

    @cached_property
    def _row_writer(self) -> RowWriter:
        if not self._database.server.target.has_scratch_tables:
            from etlmanage.targets.sql.keys.unstaged_writer import UnstagedRowWriter

            return UnstagedRowWriter(self.assignment)
        from etlmanage.targets.sql.row_writer import RowWriter

        return RowWriter(self.assignment)

    def _copied_rows(self, table: TableName, key: Sequence[str]) -> CopiedRows | UnstagedCopiedRows:
        from etlmanage.targets.sql.destination import Destination

        destination = Destination.of(self.use_load(), table)
        if not self._database.server.target.has_scratch_tables:
            from etlmanage.targets.sql.keys.unstaged_mending import UnstagedCopiedRows

            return UnstagedCopiedRows(destination, key, self._increment_id)
        from etlmanage.targets.sql.keys.mending import CopiedRows

        return CopiedRows(destination, key, self._increment_id)

    # Replays and mendings.

    def clear(self, *, required: bool, in_place: bool = False) -> RowCounts:
        if not self.assignment.tables:
            return {}
        self._preparations.append(partial(self.clear, required=required, in_place=in_place))
        spared: Collection[TableName] = ()
        if in_place and self.assignment.keys:
            spared = self._row_writer.begin_replay(self.use_load(), self.assignment.keys)
        with self.unguarded() as connection:
            rows = self._clear_tables(connection, required=required, spared=spared)
        if any(rows.values()):
            self.use_load().watch_locks(f"increment {self._increment_id}")
        return rows

    def begin_mending(self) -> None:
        self._preparations.append(self.begin_mending)
        if self.assignment.keys:
            self._row_writer.begin_replay(self.use_load(), self.assignment.keys)
        with self.unguarded() as connection:
            all_tables = tables.clearable(connection, self.assignment, required=True)
            self._clear_tables(connection, required=True, spared=all_tables)

    def _clear_tables(
        self, connection: Connection, *, required: bool, spared: Collection[TableName]
    ) -> RowCounts:
        names = tables.clearable(connection, self.assignment, required=required)
        increment_rows = IncrementRows(self.assignment, names)
        counts = increment_rows.clear(connection, required=required, spared=spared)
        self._increment_rows = increment_rows
        return counts

    def remember_keys(self, tables: Collection[TableName], key: Sequence[str]) -> None:
        self._preparations.append(partial(self.remember_keys, tables, key))
        for table in tables:
            with suppress(UsageError):  # the table or the key is gone, which `clear` deals with
                rows = self._copied_rows(table, key)
                rows.remember()
                self._remembered[table] = rows

    def count_forgotten(self) -> RowCounts:
        remembered = self._remembered
        self._remembered = {}
        return {str(table): rows.count_forgotten() for table, rows in remembered.items()}

    def committed_early(self) -> bool:
        if self._database.server.target.stops_commits:
            return False
        load = self.use_load()
        with load.unguarded():
            return load.connection.load_transaction.committed_early(self._increment_id)

    def end_in_place(self, *, delete: bool) -> int:
        if not self.assignment.keys or not self._increment_rows:
            return 0
        self.use_load().require_committable()
        with self.unguarded() as connection:
            unwritten = self._row_writer.count_unwritten(connection)
            if unwritten and delete:
                for filters in self._row_writer.unwritten(connection):
                    self._increment_rows.delete(connection, filters)
        self._row_writer.end_replay()
        return unwritten

    def count_rows(self) -> RowCounts:
        self.use_load().require_committable()
        with self.unguarded() as connection:
            return self._increment_rows.count(connection) if self._increment_rows else {}

    # What has been written.

    def wrote_by_hand(self) -> bool:
        # The driver's connection can be reached in more ways than `dbapi`.
        if self._was_handed_out and not self._calls_that_wrote:
            return True
        return self._load is not None and self._load.connection.was_written

    def count_if_cheap(self, table: TableName) -> tuple[int | None, bool]:
        id = self._increment_id
        is_indexed = self._database.facts.setdefault("indexed", {})
        self.use_load().require_committable()
        with self.unguarded() as connection, suppress(Unreadable):
            if is_indexed.get(table) is None:
                is_indexed[table] = table_queries.is_indexed(connection, table)
            own_rows = None
            if is_indexed[table]:
                own_rows = table_queries.rows_by_increment(connection, table, id, id).get(id, 0)
            has_any_row = bool(own_rows) or table_queries.has_rows(connection, table)
            return own_rows, has_any_row
        return None, False

    def is_dirty(self) -> bool:
        return self._load is not None and self._load.is_dirty()

    def has_output(self) -> bool:
        load = self._load
        if load is None:
            return False
        load.require_committable()
        if load.connection.row_changes is RowChanges.REPORTED:
            return True
        if load.connection.row_changes is RowChanges.UNKNOWN:
            return self._has_unreported_write(load)
        # A savepoint has undone the last write. Only then is it worth what may be a scan.
        with load.unguarded() as connection:
            names = tables.clearable(connection, self.assignment, required=False)
            return any(tables.has_rows_of(connection, name, self._increment_id) for name in names)

    def _has_unreported_write(self, load: Load) -> bool:
        return load.wrote_since(None) or load.is_dirty()

    def write_marker(self) -> object:
        return _WritesSoFar(
            load=self._load,
            load_marker=self._load.write_marker() if self._load else None,
            calls_that_wrote=self._calls_that_wrote,
        )

    def wrote_since(self, marker: object) -> bool:
        assert isinstance(marker, _WritesSoFar)
        if marker.calls_that_wrote != self._calls_that_wrote:
            return True
        if self._load is None:
            return False
        is_same_load = marker.load is self._load
        return self._load.wrote_since(marker.load_marker if is_same_load else None)

    # The transaction.

    def begin(self) -> None:
        self.use_load().begin()

    def begin_next(self) -> None:
        self.use_load().begin_next()

    def commit(self, receipt: Receipt) -> None:
        self._write_receipt(receipt)
        is_first_load = self.assignment.record.action is Action.LOAD
        replay_ids = [] if is_first_load else [self._increment_id]
        commit_load(self.use_load(), "finish" if receipt.outcome else "checkpoint", replay_ids)
        self._has_receipt = True
        self._preparations = []

    def _write_receipt(self, receipt: Receipt) -> None:
        if self._is_half_written:
            raise UsageError(
                "A write() failed, and some of its rows may have arrived, so nothing was "
                "committed. Let its error leave the block or, to go on after it, call it inside "
                "connection.begin_nested()."
            )
        self.use_load().require_committable()
        with self.unguarded() as connection:
            if not receipts.write(connection, receipt, exists=self._has_receipt):
                raise taken_over(self.assignment.record)

    def roll_back(self) -> None:
        self._is_half_written = False
        self._preparations = []
        if self._load:
            self._load.roll_back()
            self._load.begin_next()

    def close(self, *, disconnect: bool = False) -> None:
        load = self._load
        self._load = None
        self._preparations = []
        if load:
            load.close(disconnect=disconnect)

    def close_if_idle(self) -> bool:
        if self._load and not self._load.may_discard():
            return False
        # The script may have kept the driver's connection, and what it wrote there would be lost.
        self.close(disconnect=True)
        return True

    @contextmanager
    def undoable(self) -> Iterator[None]:
        has_savepoints = self._database.server.target.has_savepoints
        try:
            block = self.connection().begin_nested() if has_savepoints else super().undoable()
            with block:
                yield
        except Exception:
            if self._load:
                self._load.connection.require_transaction()  # the error may have ended all of it
            raise

    def explain(self, error: BaseException) -> BaseException:
        explained: BaseException | None = self._load.explain(error) if self._load else None
        if self.assignment.lock_wait and self._database.fault(error) is Fault.LOCKED:
            explained = locked_by_dead(self.assignment.record, error)
        if explained is None:
            return error
        explained.__cause__ = error
        return explained


def commit_load(load: Load, name: str, replay_ids: Sequence[int] = ()) -> None:
    """Commit, inside the crash point of that name.

    A deferred constraint is checked only now. If it fails, it refuses the replays in the commit.
    """
    try:
        with faults.around(f"target {name}"):
            load.commit()
    except DatabaseError as error:
        if not replay_ids or load.database.fault(error) is not Fault.CONSTRAINT:
            raise
        ids = ", ".join(map(str, replay_ids))
        reason = Database.reason(error.__context__ or error)
        raise ReplayRefused(
            f"The replay or retraction of increment {ids} was rolled back: it breaks a constraint "
            f"({reason}). If other rows refer to its rows, list their table in tables=, retract "
            "them first, or drop the foreign key."
        ) from None
