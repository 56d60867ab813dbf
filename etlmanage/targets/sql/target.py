"""The `Target` for a SQL database, and the one that the writes of an atomic job share."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from sqlalchemy import Connection

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, Locked, NotFound, UsageError
from etlmanage.model.places import Place
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Label, Receipt
from etlmanage.servers.base import TURN_WAIT
from etlmanage.system import faults
from etlmanage.targets.base import TAKEOVER_WAIT, SharedTarget, Survey, Target
from etlmanage.targets.base_write import Assignment, Write
from etlmanage.targets.sql import receipts, table_queries
from etlmanage.targets.sql.connection import RowChanges, no_transactions
from etlmanage.targets.sql.receipts import Owner
from etlmanage.targets.sql.transactions import Load
from etlmanage.targets.sql.write import SqlWrite, commit_load
from etlmanage.targets.table_names import Keys, TableName

T = TypeVar("T")


class SqlTarget(Target):
    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name
        self.file = database.path
        self._tables_without_transactions: Collection[str] = ()
        """As of `survey`. Those that an earlier run found may have been altered since."""

    def write(self, assignment: Assignment) -> Write:
        return SqlWrite(assignment, self.database)

    def take_over(self, blank: Receipt, record: IncrementRecord, wait: float | None) -> Receipt:
        return self._change("takeover", lambda db: receipts.take_over(db, blank), wait)

    def owner(self, control_guid: str, wait: float | None = None) -> str:
        self.database.refresh()
        try:
            owner = self._prepare_receipts(control_guid, wait)
        except DatabaseError as error:
            if self.database.path or self.database.fault(error) is not Fault.NO_RIGHT:
                raise
            raise self._no_right_to_receipts(error) from None
        if owner.format > receipts.FORMAT:
            raise DatabaseError(
                f"The receipts in {self} have format {owner.format}, and this etlmanage knows only "
                f"up to {receipts.FORMAT}. Upgrade etlmanage on this machine."
            )
        return owner.control_guid

    def receipts(self, ids: Collection[int], wait: float | None = None) -> dict[int, Receipt]:
        return self.read(lambda db: receipts.read(db, ids), wait)

    def families(self) -> set[str]:
        return self.read(receipts.families)

    def receipts_of(self, family: str) -> list[Receipt]:
        return self.read(lambda db: receipts.of_family(db, family))

    def survey(
        self, family: str, work_item: str | None, ids: Collection[int], wait: float | None = None
    ) -> Survey:
        def read_survey(connection: Connection) -> Survey:
            unsafe_tables = self.database.server.target.tables_without_transactions(connection)
            # A run begins, so what earlier runs have learned about the tables is dropped.
            self.database.facts.update(
                unsafe_tables=unsafe_tables, indexed={}, new_tables={}, ready={}
            )
            self._tables_without_transactions = unsafe_tables
            return Survey(
                receipts=receipts.read(connection, ids),
                newest=receipts.newest(connection, family, work_item),
                highest_increment=receipts.highest_increment(connection),
            )

        return self.read(read_survey, wait)

    def highest_id(self, wait: float | None = None) -> int:
        return self.read(receipts.highest_id, wait)

    def adopt(self, control_guid: str, family: str, work_items: Iterable[str | None]) -> None:
        items = list(work_items)  # the change may be repeated
        self._change("adopt", lambda db: receipts.adopt(db, control_guid, family, items), wait=None)

    def relabel(self, labels: Mapping[int, Label], wait: float | None = None) -> None:
        from etlmanage.targets.sql.own import records

        def relabel(connection: Connection) -> None:
            records.follow_rename(connection, labels)
            receipts.relabel(connection, labels)

        self._change("relabel", relabel, wait)

    def place(self) -> Place:
        return self.database.place()

    def is_indexed(self, table: TableName) -> bool | None:
        return self.read(lambda db: table_queries.is_indexed(db, table))

    def find_holder(self, table: TableName, ids: Sequence[int]) -> int | None:
        return self.read(lambda db: table_queries.find_holder(db, table, ids))

    def rows_by_increment(self, table: TableName, low: int, high: int) -> dict[int, int]:
        return self.read(lambda db: table_queries.rows_by_increment(db, table, low, high))

    def has_rows(self, table: TableName) -> bool:
        return self.read(lambda db: table_queries.has_rows(db, table))

    def has_made(self, table: TableName) -> bool:
        if not self.database.server.target.makes_tables:
            return False
        from etlmanage.targets.sql.own import copies

        return self.read(lambda db: copies.was_made(db, table))

    def has_foreign_rows(self, table: TableName) -> bool:
        return self.read(lambda db: table_queries.has_foreign_rows(db, table))

    def is_elsewhere(self, table: TableName, ids: Sequence[int]) -> bool:
        return self.read(lambda db: table_queries.is_elsewhere(db, table, ids))

    def require_exists(self) -> None:
        path = self.database.path
        if path and not os.path.exists(path):
            raise NotFound(
                f"{path} does not exist. Check the URL. If the target is lost, run the job once: "
                "it makes an empty one."
            )

    def check_tables(self, tables: tuple[TableName, ...], keys: Keys) -> None:
        for name in map(str, tables):
            if name.lower() in self._tables_without_transactions:
                raise no_transactions(name)

    def is_same(self, other: Target) -> bool:
        return isinstance(other, SqlTarget) and self.database.is_same(other.database)

    def share(self, clock: Callable[[], datetime]) -> SharedTarget:
        return AtomicTarget(self.database, clock)

    def read(self, query: Callable[[Connection], T], wait: float | None = None) -> T:
        """Call `query` in a transaction that only reads. It may be called again.

        `wait` shortens the time for which a writer may keep readers out of a file.
        """
        database = self.database

        def read_once() -> T:
            with database.connection() as connection:
                database.server.begin_read(connection)
                return query(connection)

        lock_wait = (wait or TURN_WAIT) if database.path else TAKEOVER_WAIT
        return database.retry(read_once, outage=2, lock=lock_wait)

    def _change(self, name: str, change: Callable[[Connection], T], wait: float | None) -> T:
        """Call `change` in a short transaction of its own, and commit. It may be called again."""

        def change_once() -> T:
            lock_wait = wait if self.database.path else TAKEOVER_WAIT
            load = Load(self.database, lock_wait)
            try:
                with load.unguarded() as connection:
                    result = change(connection)
                commit_load(load, name)
                return result
            finally:
                load.close()

        return self.database.retry(change_once, outage=2, lock=0)

    def _prepare_receipts(self, control_guid: str, wait: float | None) -> Owner:
        """Create the tables for receipts, or try out those that are there. Returns their owner."""
        owner = self._read_owner(wait)
        if owner is None:
            self._create_receipt_tables(control_guid, wait)
            owner = self._read_owner(wait)
        elif owner.format <= receipts.FORMAT and self._needs_trial():
            self.read(receipts.try_out, wait)
        self.database.facts["was_tried"] = True
        assert owner
        return owner

    def _needs_trial(self) -> bool:
        # Once in each process, because a URL or an engine may turn transactions off.
        return self.database.server.target.needs_trial and not self.database.facts.get("was_tried")

    def _read_owner(self, wait: float | None) -> Owner | None:
        """Read whose the target is. None if its tables for receipts are not there yet."""
        try:
            return self.read(receipts.read_owner, wait)
        except DatabaseError as error:
            fault = self.database.fault(error)
            if fault is Fault.NO_TABLE:
                return None
            is_unclear = fault is Fault.OTHER  # not every driver's errors are known
            if is_unclear and not self.read(receipts.tables_exist):
                return None
            raise

    def _create_receipt_tables(self, control_guid: str, wait: float | None) -> None:
        database = self.database

        def create() -> None:
            with faults.around("target receipt tables"), database.connection() as connection:
                with database.server.schema_lock(connection, control=False):
                    receipts.create_tables(connection, control_guid)

        try:
            database.retry(create, outage=2, lock=wait or TURN_WAIT)
        except Locked:  # a snapshot does not show the row of a process that was faster
            if self._read_owner(wait) is None:
                raise

    def _no_right_to_receipts(self, error: DatabaseError) -> DatabaseError:
        database = self.database
        backend = database.server.backend_for(database.url.get_backend_name())
        reason = database.reason(error.__context__ or error)
        rights = receipts.rights_needed(database.server)
        return DatabaseError(
            f"Cannot make or use the receipts, etl_receipt and etl_receipt_owner, in {self}: "
            f"{reason}. Let this user create tables there, or have a DBA create them and grant "
            f"{rights}: etlmanage db sql --receipts --dialect {backend}"
        )


class AtomicTarget(SqlTarget, SharedTarget):
    """The one transaction of an atomic job. It begins with the first use."""

    def __init__(self, database: Database, clock: Callable[[], datetime]) -> None:
        super().__init__(database)
        self._clock = clock
        self._load: Load | None = None
        self._began_at: datetime | None = None
        self._finished: dict[int, IncrementRecord] = {}
        self._replay_ids: list[int] = []

    def write(self, assignment: Assignment) -> Write:
        return _AtomicWrite(assignment, self)

    @property
    def has_begun(self) -> bool:
        return self._load is not None

    def shared_load(self, wait: float | None) -> Load:
        """Return the load that all writes share, and begin it if this is the first use."""
        if self._load is None:
            # An embedded target has no other writer meanwhile.
            self._began_at = None if self.database.path else self._clock()
            self._load = Load(self.database, wait)
        return self._load

    def note_receipt(self, record: IncrementRecord, receipt: Receipt) -> None:
        """Note that a write has added this receipt to the transaction."""
        if receipt.outcome is IncrementStatus.DONE:
            self._finished[record.id] = replace(
                record, generation=receipt.generation, progress=receipt.progress
            )
        if record.action is not Action.LOAD:
            self._replay_ids.append(record.id)

    def commit(self) -> None:
        if self._load:
            commit_load(self._load, "atomic job", self._replay_ids)

    def close(self) -> None:
        load = self._load
        self._load = None
        if load:
            load.close()

    def uncommitted(self) -> Mapping[int, IncrementRecord]:
        return self._finished

    def snapshot_time(self) -> datetime | None:
        if self._load is None or self._began_at is None:
            return None
        with self._load.unguarded() as connection:
            keeps_snapshot = self.database.server.target.keeps_snapshot(connection)
        return self._began_at if keeps_snapshot else None

    def read(self, query: Callable[[Connection], T], wait: float | None = None) -> T:
        if self._load is None:
            return super().read(query, wait)
        with self._load.unguarded() as connection:
            return query(connection)

    def _change(self, name: str, change: Callable[[Connection], T], wait: float | None) -> T:
        with self.shared_load(wait).unguarded() as connection:
            return change(connection)


class _AtomicWrite(SqlWrite):
    """A write in an atomic job. It neither commits nor closes the load that it shares."""

    def __init__(self, assignment: Assignment, target: AtomicTarget) -> None:
        super().__init__(assignment, target.database)
        self._target = target
        self._marker_at_open: object = None
        """Stands for the writes of the job's earlier parts."""

    def commit(self, receipt: Receipt) -> None:
        self._write_receipt(receipt)
        self._target.note_receipt(self.assignment.record, receipt)

    def roll_back(self) -> None:
        if self._load:
            raise UsageError(
                "In an atomic job an increment's writes cannot be undone alone. Call skip() before "
                "you use its connection."
            )

    def close(self, *, disconnect: bool = False) -> None:
        if self._load:
            self._load.connection.guard_inserts(None)
        self._load = None

    def can_pause(self) -> bool:
        return False

    def close_if_idle(self) -> bool:
        return True  # what comes next shares the transaction

    def is_dirty(self) -> bool:
        return True

    def wrote_by_hand(self) -> bool:
        return self._load is not None  # a step may have written rows under this id

    def _open_load(self) -> Load:
        load = self._target.shared_load(self.assignment.lock_wait)
        if self.assignment.tables:
            self._marker_at_open = load.write_marker()
            load.connection.row_changes = RowChanges.UNKNOWN
        return load

    def _has_unreported_write(self, load: Load) -> bool:
        return load.wrote_since(self._marker_at_open)
