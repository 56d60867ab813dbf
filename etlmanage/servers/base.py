"""What etlmanage needs from a kind of database. Each server's module fills in its parts."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from sqlalchemy import (
    URL,
    ColumnClause,
    ColumnElement,
    Connection,
    CursorResult,
    Dialect,
    Index,
    Insert,
    Select,
    Table,
    TableClause,
    func,
    insert,
    inspect,
    literal_column,
    make_url,
    select,
    text,
    tuple_,
    update,
)
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError
from sqlalchemy.schema import CreateIndex, CreateTable

from etlmanage.errors import UsageError
from etlmanage.servers.sql_text import NamePart, Syntax
from etlmanage.servers.transaction import LoadTransaction

if TYPE_CHECKING:
    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.values.rules import Zone

C = TypeVar("C", bound=Connection)

LOCK_WAIT = 5
"""Seconds that one statement on the control database waits for a lock before it is retried."""

IDLE_LIMIT = 15
"""Seconds after which the server ends a control transaction whose process has frozen."""

TURN_WAIT = 600
"""Seconds that a writer waits for its turn at an embedded target."""

Indexes = list[tuple[list[str], bool]]
"""The columns of each, and whether they are unique."""


class Constraint(Enum):
    """The kinds that compare a row with other rows."""

    UNIQUE = auto()
    FOREIGN_KEY = auto()


# As SQLite, DuckDB, Firebird, SQL Server and Oracle word them.
_BROKEN = {
    Constraint.FOREIGN_KEY: re.compile(r"(?i)(foreign key|reference) constraint|ORA-0229[12]"),
    Constraint.UNIQUE: re.compile(r"(?i)unique( key)? constraint|duplicate (key|value)"),
}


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


class Sql(NamedTuple):
    """A statement as the driver takes it."""

    text: str
    parameters: Any = None
    must_change: bool = False


class Unchanged(Exception):
    """A statement that must change a row has found none, and none after it was carried out."""


class Answer(NamedTuple):
    changed_rows: int
    rows: Sequence[Any]
    last_id: Any


class Control:
    """The part of a server that can be the control database. Its counter is a table of ids."""

    def begin_batch(self, connection: Connection, *, write: bool) -> list[str] | None:
        """In place of `Server.begin`, the statements to go first. None if `send` takes only one."""
        return None

    def send(self, connection: Connection, statements: Sequence[Sql]) -> list[Answer]:
        [sql], cursor = statements, connection.connection.cursor()
        cursor.execute(sql.text, sql.parameters or ())
        rows = cursor.fetchall() if cursor.description else ()
        answer = Answer(cursor.rowcount, rows, getattr(cursor, "lastrowid", None))
        cursor.close()
        if sql.must_change and not answer.changed_rows:
            raise Unchanged
        return [answer]

    def next_id(self, counter: Table) -> str:
        """A statement that gives it as its row, or as the id of a new one."""
        return f"INSERT INTO {counter.name} VALUES (NULL)"

    def last_id(self, connection: Connection, counter: Table) -> int:
        return connection.scalar(select(func.max(counter.c.id))) or 0

    def raise_counter(self, connection: Connection, counter: Table, to: int) -> None:
        if self.last_id(connection, counter) < to:
            with suppress(IntegrityError):  # another process has raised it meanwhile
                connection.execute(insert(counter), {"id": to})

    def storable(self, connection: Connection, text: str) -> str:
        """With escapes for what the database's encoding may lack."""
        return text


class Loading(ABC):
    """The part of a server that can be a target."""

    has_savepoints: ClassVar[bool] = True
    errors_abort: ClassVar[bool] = False
    """Whether a query that fails takes the transaction with it."""
    has_search_path: ClassVar[bool] = False
    names_broken_foreign_key: ClassVar[bool] = True
    """Whether its error says which one it is."""
    has_row_locks: ClassVar[bool] = True
    has_scratch_tables: ClassVar[bool] = True
    takes_any_text: ClassVar[bool] = True
    """Whether long text can be compared, and comes back as it was even if it is empty."""
    longest_list: ClassVar[int] = 10_000
    """Of values after IN."""
    stops_commits: ClassVar[bool] = True
    """Whether its `LoadTransaction` can keep a script from committing, whatever that sends."""
    needs_trial: ClassVar[bool] = False
    own_tables: ClassVar[tuple[Table, ...]] = ()
    """What it needs beside the receipts."""
    enforces_foreign_keys: ClassVar[str] = "SELECT true"
    row_address: ClassVar[tuple[str, ...]] = ()
    """What tells rows apart in a table without a primary key."""
    syntax: ClassVar[Syntax] = Syntax()

    ends_transaction: ClassVar[re.Pattern[str]] = re.compile(
        r"(commit|end|abort|begin|start\s+transaction|prepare\s+transaction"
        r"|rollback(?!\s+(work\s+|transaction\s+)?to\b))\b",
        re.IGNORECASE,
    )
    """Refused before it is sent, for a clear error. `LoadTransaction` stops what this misses."""

    @abstractmethod
    def transaction(self, connection: Connection) -> LoadTransaction: ...

    @abstractmethod
    def inserter(self, connection: Connection, table: TableClause) -> Inserter: ...

    def create(self, connection: Connection, item: Table | Index) -> None:
        """Unless it is there: even IF NOT EXISTS needs the right to create."""
        if isinstance(item, Index):
            if not self.has_index(connection, item):
                connection.execute(CreateIndex(item))
        elif not inspect(connection).has_table(item.name, connection.schema_for_object(item)):
            connection.execute(CreateTable(item, if_not_exists=True))

    def try_out(self, connection: Connection, table: Table, row: Mapping[str, Any]) -> None:
        """Raise unless the server can keep receipts, if it `needs_trial`."""

    def add_if_absent(
        self, connection: Connection, server: Server, table: Table, row: Mapping[str, Any]
    ) -> None:
        connection.execute(server.insert_if_absent(table).values(row))

    def has_index(self, connection: Connection, index: Index) -> bool:
        assert index.table is not None
        schema = connection.schema_for_object(index.table)
        return inspect(connection).has_index(index.table.name, str(index.name), schema)

    def kept(self, result: CursorResult[Any]) -> CursorResult[Any]:
        """The result, still whole after the connection's next statement."""
        return result

    def finish_stream(self, result: CursorResult[Any]) -> None:
        """Keep a streamed result whole, now that another statement is about to be sent."""

    def by_index(
        self,
        connection: Connection,
        table: TableClause,
        staged: TableClause,
        key: Sequence[str],
        keys: int,
    ) -> list[ColumnElement[bool]] | None:
        """A faster way to join that many staged keys to the table's unique `key`, if any."""
        return None

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return result.rowcount

    def keeps_snapshot(self, connection: Connection) -> bool:
        """Whether the open transaction goes on reading as of its beginning."""
        return True

    def waiting_for(self, connection: Connection, session_id: int) -> list[str]:
        """The sessions that wait for a lock which that one holds."""
        return []

    def tables_without_transactions(self, connection: Connection) -> frozenset[str]:
        """Their names in lower case, with and without the schema."""
        return frozenset()

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        """A value that is equal for all names that mean one table in this session."""
        *above, table = (part.text.lower() for part in name)
        schema = above.pop() if above else None
        default = connection.dialect.default_schema_name or ""
        return schema or default.lower(), table

    def written_table(self, sql: str, at: int) -> str | None:
        """Needed only where a table may be without transactions."""
        return None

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
        if self.has_row_locks:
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


class Server:
    """A kind of database. As it stands here it can be a source, which shows no open transactions.

    One with a `control` or `target` part also fills in `now`, `schema_lock` and `insert_if_absent`.
    """

    name: ClassVar[str] = "other"
    driver: ClassVar[str | None] = None
    drivers: ClassVar[tuple[str, ...]] = ()
    """Those that are tested. Empty: any."""
    extra: ClassVar[str | None] = None
    embedded: ClassVar[bool] = False
    """A file with one writer at a time."""
    has_cursors: ClassVar[bool] = False
    """Whether a connection can do other work while it streams a result."""
    now: ClassVar[tuple[str, str]] = "CURRENT_TIMESTAMP", "(CURRENT_TIMESTAMP + {})"
    """SQL for its clock in UTC, and for the time `{}` seconds later."""

    control: Control
    target: Loading
    """A server lacks the part for a role that it cannot have."""

    def probe(self, connection: Connection) -> Probe:
        """The part for a source."""
        from etlmanage.servers.probe import Probe

        return Probe(connection)

    def describe(self, connection: Connection) -> tuple[str | None, str | None]:
        """What tells this database from a copy of it, whatever address leads there.

        Second, where its data lies, if a restart can change the first.
        """
        return None, None

    def nullable_columns(self, connection: Connection, table: TableClause) -> list[str]:
        columns = inspect(connection).get_columns(table.name, table.schema)
        return [column["name"] for column in columns if column["nullable"]]

    def indexes(self, connection: Connection, table: TableClause) -> Indexes | None:
        """None where a scan does as well."""
        found, name, schema = inspect(connection), table.name, table.schema
        try:
            unique = found.get_unique_constraints(name, schema)
        except NotImplementedError:  # SQL Server's are among its indexes
            unique = []
        return [
            (found.get_pk_constraint(name, schema)["constrained_columns"], True),
            *((one["column_names"], True) for one in unique),
            *(
                (list(map(str, one["column_names"])), bool(one["unique"]))
                for one in found.get_indexes(name, schema)
            ),
        ]

    def temporary_folder(self) -> str | None:
        """Where it keeps temporary tables and sorts, if that is this machine's temporary folder."""
        return None

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.reads import Reader

        return Reader(connection, query, table)

    def session_zone(self, connection: Connection, owner: str) -> Zone | None:
        """None where a session has none. `owner` names the session in a message."""
        return None

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        return {"pool_pre_ping": True}

    def fault(self, error: BaseException) -> Fault:
        """Classify the driver's own exception."""
        return Fault.OTHER

    def breaks_constraint(self, error: DBAPIError) -> bool:
        """Not every driver raises IntegrityError."""
        fault = self.fault(error.orig or error)
        return isinstance(error, IntegrityError) or fault is Fault.CONSTRAINT

    def broken_constraint(self, error: BaseException) -> Constraint | None:
        """The kind that the driver's own exception reports, if any."""
        return next((kind for kind, words in _BROKEN.items() if words.search(str(error))), None)

    def backend_for(self, given: str) -> str:
        """Its name in a URL, if `given` is the one that led to it."""
        return given if self.name == Server.name else self.name

    def offline_dialect(self, backend: str) -> Dialect:
        """For SQL that is only printed."""
        try:
            return make_url(f"{backend}://").get_dialect()()
        except ArgumentError:
            raise UsageError(
                f"There is no SQLAlchemy dialect {backend!r}. Install it, or correct the name."
            ) from None

    def connect(self, make: Callable[[], C], path: str | None) -> C:
        return make()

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

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        """Undo settings before a connection goes back to its pool, if `borrowed` the user's.

        With `was_open`, a transaction has just been rolled back.
        """

    def autocommits(self, driver: Any) -> bool:
        return bool(getattr(driver, "autocommit", False))

    def begin(self, connection: Connection, *, write: bool) -> None:
        """Start one of etlmanage's own short transactions, in which lock waits are bounded."""

    def begin_read(self, connection: Connection) -> None:
        """As `begin`, for reading a target, where even a reader may meet a lock."""
        self.begin(connection, write=True)

    def schema_lock(self, connection: Connection, *, control: bool) -> AbstractContextManager[None]:
        """One transaction for DDL, which no other process runs at the same time."""
        raise NotImplementedError

    def insert_if_absent(self, table: Table) -> Insert:
        raise NotImplementedError

    def time_between(self) -> str:
        """SQL for `start <= {column} < end`, from the forms of a bound in conditions.py."""
        return within("{column}", "value")

    def time_to_count(
        self, connection: Connection, table: Any, column: Any, ranges: Any, notes: list[Any]
    ) -> str:
        """As `time_between`, for just these ranges of an indexed column. `notes` last for a run."""
        return self.time_between()

    def quoted(self, name: str) -> str | None:
        """A column's name as SQL, where SQLAlchemy's own spelling would not be safe."""
        return None


def within(value: str, form: str) -> str:
    return f"{value} >= {{{form}_start}} AND {value} < {{{form}_end}}"
