"""A SQL database as a target: rows and their receipt commit in one of its transactions."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from sqlalchemy import Connection

from etlmanage.db import Database, DatabaseSpec, Fault, Role, open_database
from etlmanage.errors import DatabaseError, Locked, NotFound, UsageError
from etlmanage.model.places import Place
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Label, Receipt
from etlmanage.servers.base import TURN_WAIT
from etlmanage.system import faults
from etlmanage.targets.base import (
    TAKEOVER_WAIT,
    Assignment,
    Keys,
    SharedTarget,
    Survey,
    TableName,
    Target,
    Write,
)
from etlmanage.targets.sql import looks, receipts
from etlmanage.targets.sql.connection import no_transactions
from etlmanage.targets.sql.load import Load
from etlmanage.targets.sql.write import SqlWrite, commit_load

T = TypeVar("T")


def open_target(spec: DatabaseSpec) -> SqlTarget:
    return SqlTarget(open_database(spec, Role.TARGET))


class SqlTarget(Target):
    def __init__(self, database: Database) -> None:
        self.database = database
        self.name, self.file = database.name, database.path
        self._unsafe: Collection[str] = ()  # as of `survey`: an earlier run's may have been altered

    def write(self, assignment: Assignment) -> Write:
        return SqlWrite(assignment, self.database)

    def take_over(self, blank: Receipt, record: IncrementRecord, wait: float | None) -> Receipt:
        return self._change("takeover", lambda db: receipts.take_over(db, blank), wait)

    def owner(self, control_guid: str, wait: float | None = None) -> str:
        database = self.database

        def find() -> tuple[str, int] | None:
            try:
                return self.read(receipts.read_owner, wait)
            except DatabaseError as error:
                fault = database.fault(error)
                is_unclear = fault is Fault.OTHER  # not every driver's errors are known
                if fault is Fault.NO_TABLE or (is_unclear and not self.read(receipts.are_there)):
                    return None
                raise

        def create() -> None:
            with faults.around("target receipt tables"), database.connection() as connection:
                with database.server.schema_lock(connection, control=False):
                    receipts.create_tables(connection, control_guid)

        database.refresh()
        try:
            if (found := find()) is None:
                try:
                    database.retry(create, outage=2, lock=wait or TURN_WAIT)
                except Locked:  # a snapshot does not show the row of a process that was faster
                    if find() is None:
                        raise
                found = find()
            elif found[1] <= receipts.FORMAT and not database.facts.get("was_tried"):
                self._try_out(wait)
            database.facts["was_tried"] = True
        except DatabaseError as error:
            if database.path or database.fault(error) is not Fault.NO_RIGHT:
                raise
            backend = database.server.backend_for(database.url.get_backend_name())
            raise DatabaseError(
                f"Cannot make or use the receipts, etl_receipt and etl_receipt_owner, in {self}: "
                f"{database.reason(error.__context__ or error)}. Let this user create tables "
                f"there, or have a DBA create them and grant {receipts.rights(database.server)}: "
                f"etlmanage db sql --receipts --dialect {backend}"
            ) from None
        assert found
        if found[1] > receipts.FORMAT:
            raise DatabaseError(
                f"The receipts in {self} have format {found[1]}, and this etlmanage knows only up "
                f"to {receipts.FORMAT}. Upgrade etlmanage on this machine."
            )
        return found[0]

    def receipts(self, ids: Collection[int], wait: float | None = None) -> dict[int, Receipt]:
        return self.read(lambda db: receipts.read(db, ids), wait)

    def families(self) -> set[str]:
        return self.read(receipts.families)

    def receipts_of(self, family: str) -> list[Receipt]:
        return self.read(lambda db: receipts.of_family(db, family))

    def survey(
        self, family: str, work_item: str | None, ids: Collection[int], wait: float | None = None
    ) -> Survey:
        def look(connection: Connection) -> Survey:
            unsafe = self.database.server.target.tables_without_transactions(connection)
            self.database.facts.update(unsafe_tables=unsafe, indexed={}, new_tables={})
            self._unsafe = unsafe
            return Survey(
                receipts=receipts.read(connection, ids),
                newest=receipts.newest(connection, family, work_item),
                highest_increment=receipts.highest_increment(connection),
            )

        return self.read(look, wait)

    def highest_id(self, wait: float | None = None) -> int:
        return self.read(receipts.highest_id, wait)

    def adopt(self, control_guid: str, family: str, work_items: Iterable[str | None]) -> None:
        items = list(work_items)
        self._change("adopt", lambda db: receipts.adopt(db, control_guid, family, items), None)

    def relabel(self, labels: Mapping[int, Label], wait: float | None = None) -> None:
        self._change("relabel", lambda db: receipts.relabel(db, labels), wait)

    def place(self) -> Place:
        return self.database.place()

    def is_indexed(self, table: TableName) -> bool | None:
        return self.read(lambda db: looks.is_indexed(db, table))

    def holder(self, table: TableName, ids: Sequence[int]) -> int | None:
        return self.read(lambda db: looks.holder(db, table, ids))

    def rows_by_increment(self, table: TableName, low: int, high: int) -> dict[int, int]:
        return self.read(lambda db: looks.rows_by_increment(db, table, low, high))

    def has_rows(self, table: TableName) -> bool:
        return self.read(lambda db: looks.has_rows(db, table))

    def has_foreign_rows(self, table: TableName) -> bool:
        return self.read(lambda db: looks.has_foreign_rows(db, table))

    def is_elsewhere(self, table: TableName, ids: Sequence[int]) -> bool:
        return self.read(lambda db: looks.is_elsewhere(db, table, ids))

    def require_there(self) -> None:
        if (path := self.database.path) and not os.path.exists(path):
            raise NotFound(
                f"{path} does not exist. Check the URL. If the target is lost, run the job once: "
                "it makes an empty one."
            )

    def check_tables(self, tables: tuple[TableName, ...], keys: Keys) -> None:
        for name in map(str, tables):
            if name.lower() in self._unsafe:
                raise no_transactions(name)

    def is_same(self, other: Target) -> bool:
        return isinstance(other, SqlTarget) and self.database.is_same(other.database)

    def share(self, clock: Callable[[], datetime]) -> SharedTarget:
        return AtomicTarget(self.database, clock)

    def read(self, work: Callable[[Connection], T], wait: float | None = None) -> T:
        """`wait` shortens the time for which a writer may keep readers out of a file."""
        database = self.database

        def once() -> T:
            with database.connection() as connection:
                database.server.begin_read(connection)
                return work(connection)

        lock = (wait or TURN_WAIT) if database.path else TAKEOVER_WAIT
        return database.retry(once, outage=2, lock=lock)

    def _try_out(self, wait: float | None) -> None:
        """Once in each process, because a URL or an engine may turn transactions off."""
        if self.database.server.target.needs_trial:
            self.read(receipts.try_out, wait)

    def _change(self, name: str, work: Callable[[Connection], T], wait: float | None) -> T:
        """In a short transaction of its own. `work` may be repeated."""

        def once() -> T:
            load = Load(self.database, wait if self.database.path else TAKEOVER_WAIT)
            try:
                with load.own() as connection:
                    result = work(connection)
                commit_load(load, name)
                return result
            finally:
                load.close()

        return self.database.retry(once, outage=2, lock=0)


class AtomicTarget(SqlTarget, SharedTarget):
    """The one transaction of an atomic job. It begins with the first use."""

    def __init__(self, database: Database, clock: Callable[[], datetime]) -> None:
        super().__init__(database)
        self._clock = clock
        self._load: Load | None = None
        self._began_at: datetime | None = None
        self._done: dict[int, IncrementRecord] = {}
        self._replays: list[int] = []

    def write(self, assignment: Assignment) -> Write:
        return _AtomicWrite(assignment, self)

    def load(self, wait: float | None) -> Load:
        if self._load is None:
            # An embedded target has no other writer meanwhile.
            self._began_at = None if self.database.path else self._clock()
            self._load = Load(self.database, wait)
        return self._load

    def note(self, record: IncrementRecord, receipt: Receipt) -> None:
        if receipt.outcome is IncrementStatus.DONE:
            now = replace(record, generation=receipt.generation, progress=receipt.progress)
            self._done[record.id] = now
        if record.action is not Action.LOAD:
            self._replays.append(record.id)

    def commit(self) -> None:
        if self._load:
            commit_load(self._load, "atomic job", self._replays)

    def close(self) -> None:
        load, self._load = self._load, None
        if load:
            load.close()

    def uncommitted(self) -> Mapping[int, IncrementRecord]:
        return self._done

    def sees_until(self) -> datetime | None:
        if self._load is None or self._began_at is None:
            return None
        with self._load.own() as connection:
            keeps_snapshot = self.database.server.target.keeps_snapshot(connection)
        return self._began_at if keeps_snapshot else None

    def read(self, work: Callable[[Connection], T], wait: float | None = None) -> T:
        return self._change("", work, wait) if self._load else super().read(work, wait)

    def _change(self, name: str, work: Callable[[Connection], T], wait: float | None) -> T:
        with self.load(wait).own() as connection:
            return work(connection)


class _AtomicWrite(SqlWrite):
    def __init__(self, assignment: Assignment, target: AtomicTarget) -> None:
        super().__init__(assignment, target.database)
        self._target = target
        self._writes_before: object = None  # those of the job's earlier parts

    def commit(self, receipt: Receipt) -> None:
        self._write_receipt(receipt)
        self._target.note(self.assignment.record, receipt)

    def roll_back(self) -> None:
        if self._load:
            raise UsageError(
                "In an atomic job an increment's writes cannot be undone alone. Call skip() before "
                "you use its connection."
            )

    def close(self, *, disconnect: bool = False) -> None:
        if self._load:
            self._load.connection.keyed_tables = None
        self._load = None

    def close_if_idle(self) -> bool:
        return True  # what comes next shares the transaction

    def is_dirty(self) -> bool:
        return True

    def wrote_by_hand(self) -> bool:
        return self._load is not None  # a step may have written rows under this id

    def _open(self) -> Load:
        load = self._target.load(self.assignment.lock_wait)
        if self.assignment.tables:
            self._writes_before, load.connection.changed_rows = load.writes(), None
        return load

    def _has_unreported_write(self, load: Load) -> bool:
        return load.wrote_since(self._writes_before)
