"""What etlmanage needs from a kind of database. Each server's module fills this in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

from sqlalchemy import (
    URL,
    ColumnClause,
    Connection,
    CursorResult,
    Index,
    Insert,
    Table,
    TableClause,
    func,
    insert,
    inspect,
    literal_column,
    select,
    text,
    tuple_,
    update,
)
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint

from etlmanage.db.transaction import LoadTransaction

LOCK_WAIT = 5
"""Seconds that one statement on the control database waits for a lock before it is retried."""

IDLE_LIMIT = 15
"""Seconds after which the server ends a control transaction whose process has frozen."""

TURN_WAIT = 600
"""Seconds that a writer waits for its turn at an embedded target."""


class Fault(Enum):
    """What a driver's error means for the caller."""

    LOCKED = auto()  # waited too long for a lock
    CONFLICT = auto()  # lost a deadlock or a race; trying again will do
    OUTAGE = auto()  # the server is away, or its disk is full
    NO_LOGIN = auto()  # the server has no such user or database, or wants another password
    NO_RIGHT = auto()
    NO_TABLE = auto()
    ABORTED = auto()  # an earlier error has failed the whole transaction
    CONSTRAINT = auto()
    POOL = auto()  # the user's engine had no connection to spare
    OTHER = auto()


class Server:
    """The defaults suit a server that etlmanage only reads as a source."""

    name: ClassVar[str] = "other"
    driver: ClassVar[str | None] = None
    drivers: ClassVar[tuple[str, ...]] = ()
    """Those that are tested. Empty: any."""
    extra: ClassVar[str | None] = None
    can_control: ClassVar[bool] = False
    can_target: ClassVar[bool] = False
    embedded: ClassVar[bool] = False
    """A file with one writer at a time."""

    has_savepoints: ClassVar[bool] = True
    enforces_foreign_keys: ClassVar[str] = "SELECT 1"
    row_address: ClassVar[tuple[str, ...]] = ("rowid",)
    """What tells rows apart in a table without a primary key."""

    ends_transaction: ClassVar[re.Pattern[str]] = re.compile(
        r"(commit|end|abort|begin|start\s+transaction|prepare\s+transaction"
        r"|rollback(?!\s+(work\s+|transaction\s+)?to\b))\b",
        re.IGNORECASE,
    )
    """Refused before it is sent, for a clear error. `LoadTransaction` stops what this misses."""

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"pool_pre_ping": True}

    def fault(self, error: BaseException) -> Fault:
        """Classify the driver's own exception."""
        return Fault.OTHER

    def prepare(self, connection: Connection) -> None:
        """Called once for each new driver connection, outside any transaction."""

    def disown(self, driver: Any) -> None:
        """In a forked child, keep what is left of the parent's work from using the connection."""

    def path(self, url: URL) -> str | None:
        """The file of an embedded database."""
        name = url.database or ""
        if "uri" in url.query and name.startswith("file:"):
            name = unquote(urlsplit(name).path)
        return os.path.realpath(name) if self.embedded else None

    # The control database.

    def begin_control(self, connection: Connection, *, write: bool) -> None:
        """Start a transaction in which lock waits are bounded."""

    def release(self, connection: Connection, *, borrowed: bool) -> None:
        """Undo settings before a connection goes back to its pool, if `borrowed` the user's."""

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        """One transaction for DDL, which no other process runs at the same time."""
        self.begin_control(connection, write=True)
        yield
        connection.commit()

    def next_id(self, connection: Connection, counter: Table) -> int:
        return int(
            connection.exec_driver_sql(f"INSERT INTO {counter.name} VALUES (NULL)").lastrowid
        )

    def last_id(self, connection: Connection, counter: Table) -> int:
        return connection.scalar(select(func.max(counter.c.id))) or 0

    def raise_counter(self, connection: Connection, counter: Table, to: int) -> None:
        if self.last_id(connection, counter) < to:
            connection.execute(self.insert_if_absent(counter), {"id": to})

    def insert_if_absent(self, table: Table) -> Insert:
        return insert(table).prefix_with("OR IGNORE")

    # The target.

    def begin_read(self, connection: Connection) -> None:
        """Bound the lock waits of a transaction that only reads."""
        self.begin_control(connection, write=True)

    def has_index(self, connection: Connection, index: Index) -> bool:
        assert index.table is not None
        schema = connection.schema_for_object(index.table)
        return inspect(connection).has_index(index.table.name, str(index.name), schema)

    def kept(self, result: CursorResult[Any]) -> CursorResult[Any]:
        """The result, still whole after the connection's next statement."""
        return result

    def finish_stream(self, result: CursorResult[Any]) -> None:
        """Keep a streamed result whole, now that another statement is about to be sent."""

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return result.rowcount

    def load_transaction(self, connection: Connection) -> LoadTransaction:
        raise NotImplementedError

    def keeps_snapshot(self, connection: Connection) -> bool:
        """Whether the open transaction goes on reading as of its beginning."""
        return True

    def waiting_for(self, connection: Connection, session_id: int) -> list[str]:
        """The sessions that wait for a lock which that one holds."""
        return []

    def tables_without_transactions(self, connection: Connection) -> frozenset[str]:
        """Their names in lower case, with and without the schema."""
        return frozenset()

    def stamp(
        self,
        connection: Connection,
        table: TableClause,
        column: ColumnClause[Any],
        id: int,
        rows: int,
    ) -> None:
        """Set `column` to `id` in up to `rows` rows where it is NULL."""
        key = list(table.primary_key) or [literal_column(name) for name in self.row_address]
        free = select(*key).select_from(table).where(column.is_(None)).limit(rows)
        if table.primary_key:
            free = free.order_by(*key)
        if not self.embedded:
            free = free.with_for_update(skip_locked=True)
        # A CTE, because PostgreSQL may run a plain subquery again for each row and pass the limit.
        chosen = free.correlate(None).cte("chosen")
        address = tuple_(*key) if len(key) > 1 else key[0]
        connection.execute(update(table).where(address.in_(select(chosen))).values({column: id}))

    def foreign_keys(
        self, connection: Connection, schema: str | None
    ) -> dict[str, list[ReflectedForeignKeyConstraint]]:
        """By table, for the whole schema. None where this session does not enforce them."""
        if not connection.exec_driver_sql(self.enforces_foreign_keys).scalar():
            return {}
        found = inspect(connection).get_multi_foreign_keys(schema)
        return {name: keys for (_, name), keys in found.items()}

    def schemas_with_foreign_keys(self, connection: Connection) -> list[str]:
        """Those in which a key refers to a table of another schema."""
        return []

    def namesakes(self, connection: Connection, table: str) -> list[str]:
        """The schemas with a table of that name that has a number called `increment_id`."""
        found = text(
            "SELECT table_schema FROM information_schema.columns"
            " WHERE table_name = :name AND lower(column_name) = 'increment_id'"
            " AND (lower(data_type) LIKE '%int%' OR lower(data_type) IN ('numeric', 'decimal'))"
        )
        return list(connection.scalars(found, {"name": table}))
