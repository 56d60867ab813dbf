"""What etlmanage needs from a kind of database. Each server's package fills in its parts."""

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
"""For each index of a table: its columns, and whether it is unique."""


class Constraint(Enum):
    """The kinds of constraint that compare a row with other rows."""

    UNIQUE = auto()
    FOREIGN_KEY = auto()


# As SQLite, DuckDB, Firebird, SQL Server and Oracle word them.
_CONSTRAINT_MESSAGES = {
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
    """What the server replied to one statement."""

    changed_rows: int
    rows: Sequence[Any]
    last_id: Any


class Control:
    """The part of a server that can be the control database.

    This standard one sends each statement by itself, and draws ids by inserting into a table.
    """

    def begin_batch(self, connection: Connection, *, write: bool) -> list[str] | None:
        """Return the statements that open a batch, in place of a call of `Server.begin`.

        None means that there are no batches: `send` takes only one statement at a time.
        """
        return None

    def send(self, connection: Connection, statements: Sequence[Sql]) -> list[Answer]:
        """Run the statements on the driver's own connection, and return an answer for each."""
        [statement] = statements
        cursor = connection.connection.cursor()
        cursor.execute(statement.text, statement.parameters or ())
        rows = cursor.fetchall() if cursor.description else ()
        answer = Answer(
            changed_rows=cursor.rowcount, rows=rows, last_id=getattr(cursor, "lastrowid", None)
        )
        cursor.close()
        if statement.must_change and not answer.changed_rows:
            raise Unchanged
        return [answer]

    def next_id(self, counter: Table) -> str:
        """Return SQL that draws an id, and gives it as its result or as the id of a new row."""
        return f"INSERT INTO {counter.name} VALUES (NULL)"

    def last_id(self, connection: Connection, counter: Table) -> int:
        """Return the highest id that has been drawn, or 0."""
        return connection.scalar(select(func.max(counter.c.id))) or 0

    def raise_counter(self, connection: Connection, counter: Table, to: int) -> None:
        """Make sure that every id drawn from now on is higher than `to`."""
        if self.last_id(connection, counter) < to:
            with suppress(IntegrityError):  # another process has raised it meanwhile
                connection.execute(insert(counter), {"id": to})

    def storable(self, connection: Connection, text: str) -> str:
        """Return the text with escapes for the characters that the database may not hold."""
        return text


class Loading(ABC):
    """The part of a server that can be a target."""

    has_savepoints: ClassVar[bool] = True
    errors_abort: ClassVar[bool] = False
    """Whether a query that fails also fails its whole transaction."""
    has_search_path: ClassVar[bool] = False
    names_broken_foreign_key: ClassVar[bool] = True
    """Whether the error for a broken foreign key says which key it is."""
    has_row_locks: ClassVar[bool] = True
    has_scratch_tables: ClassVar[bool] = True
    takes_any_text: ClassVar[bool] = True
    """Whether long text can be compared, and comes back as it was even if it is empty."""
    longest_list: ClassVar[int] = 10_000
    """The most values that may follow IN."""
    stops_commits: ClassVar[bool] = True
    """Whether its `LoadTransaction` can keep a script from committing, whatever that sends."""
    needs_trial: ClassVar[bool] = False
    """Whether `try_out` must pass before it is used as a target."""
    own_tables: ClassVar[tuple[Table, ...]] = ()
    """The tables that it needs beside those of the receipts."""
    enforces_foreign_keys: ClassVar[str] = "SELECT true"
    """A query for whether this session enforces foreign keys."""
    row_address: ClassVar[tuple[str, ...]] = ()
    """The system columns that tell rows apart in a table without a primary key."""
    syntax: ClassVar[Syntax] = Syntax()

    ends_transaction: ClassVar[re.Pattern[str]] = re.compile(
        r"(commit|end|abort|begin|start\s+transaction|prepare\s+transaction"
        r"|rollback(?!\s+(work\s+|transaction\s+)?to\b))\b",
        re.IGNORECASE,
    )
    """Matches the start of a statement that would end the transaction.

    It is refused before it is sent, for a clear error. `LoadTransaction` stops what this misses.
    """

    @abstractmethod
    def transaction(self, connection: Connection) -> LoadTransaction: ...

    @abstractmethod
    def inserter(self, connection: Connection, table: TableClause) -> Inserter: ...

    def create(self, connection: Connection, item: Table | Index) -> None:
        """Create a table or an index, unless it is there.

        The catalog is asked first, because even IF NOT EXISTS needs the right to create.
        """
        if isinstance(item, Index):
            if not self.has_index(connection, item):
                connection.execute(CreateIndex(item))
        elif not inspect(connection).has_table(item.name, connection.schema_for_object(item)):
            connection.execute(CreateTable(item, if_not_exists=True))

    def try_out(self, connection: Connection, table: Table, row: Mapping[str, Any]) -> None:
        """Raise unless the server can keep receipts. This is for a server that `needs_trial`."""

    def add_if_absent(
        self, connection: Connection, server: Server, table: Table, row: Mapping[str, Any]
    ) -> None:
        """Insert the row, unless the table has one with its key."""
        connection.execute(server.insert_if_absent(table).values(row))

    def has_index(self, connection: Connection, index: Index) -> bool:
        assert index.table is not None
        schema = connection.schema_for_object(index.table)
        return inspect(connection).has_index(index.table.name, str(index.name), schema)

    def kept(self, result: CursorResult[Any]) -> CursorResult[Any]:
        """Return the result in a form that stays whole after the connection's next statement."""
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
        """Return conditions that join `staged` to the table by the index on its unique `key`.

        `keys` is the number of staged rows. None means that plain equality is as fast.
        """
        return None

    def rows_changed(self, result: CursorResult[Any]) -> int:
        return result.rowcount

    def keeps_snapshot(self, connection: Connection) -> bool:
        """Whether the open transaction goes on reading as of its beginning."""
        return True

    def waiting_for(self, connection: Connection, session_id: int) -> list[str]:
        """Describe each session that waits for a lock which the given session holds."""
        return []

    def tables_without_transactions(self, connection: Connection) -> frozenset[str]:
        """Name the tables that a rollback does not undo: in lower case, with and without schema."""
        return frozenset()

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        """Return a value that is equal for all names that mean one table in this session."""
        *qualifiers, table = (part.text.lower() for part in name)
        schema = qualifiers[-1] if qualifiers else None
        default_schema = connection.dialect.default_schema_name or ""
        return schema or default_schema.lower(), table

    def written_table(self, sql: str, at: int) -> str | None:
        """Name the table that is written to by the statement which begins at `sql[at]`.

        Only a server that has `tables_without_transactions` needs to tell.
        """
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
        unstamped = select(*key).select_from(table).where(column.is_(None)).limit(rows)
        if table.primary_key:
            unstamped = unstamped.order_by(*key)
        if self.has_row_locks:
            unstamped = unstamped.with_for_update(skip_locked=True)
        # A CTE, because PostgreSQL may run a plain subquery again for each row and pass the limit.
        chosen = unstamped.correlate(None).cte("chosen")
        address = tuple_(*key) if len(key) > 1 else key[0]
        connection.execute(update(table).where(address.in_(select(chosen))).values({column: id}))

    def foreign_keys(
        self, connection: Connection, schema: str | None
    ) -> dict[str, list[ReflectedForeignKeyConstraint]]:
        """Return a whole schema's foreign keys by table, or none if the session ignores them."""
        if not connection.exec_driver_sql(self.enforces_foreign_keys).scalar():
            return {}
        reflected = inspect(connection).get_multi_foreign_keys(schema)
        return {table_name: keys for (_, table_name), keys in reflected.items()}

    def schemas_with_foreign_keys(self, connection: Connection) -> list[str]:
        """List the schemas in which a foreign key refers to a table of another schema."""
        return []

    def namesakes(self, connection: Connection, table: str) -> list[str]:
        """List the schemas that have a table of that name with a numeric `increment_id`."""
        query = text(
            "SELECT table_schema FROM information_schema.columns"
            " WHERE table_name = :name AND lower(column_name) = 'increment_id'"
            " AND (lower(data_type) LIKE '%int%' OR lower(data_type) IN ('numeric', 'decimal'))"
        )
        return list(connection.scalars(query, {"name": table}))


class Server:
    """A kind of database. As it stands here it can be a source, which shows no open transactions.

    One with a `control` or `target` part also fills in `now`, `schema_lock` and `insert_if_absent`.
    """

    name: ClassVar[str] = "other"
    driver: ClassVar[str | None] = None
    """The scheme that takes the place of one that names no driver."""
    drivers: ClassVar[tuple[str, ...]] = ()
    """The drivers that are tested. If there are none, any is accepted."""
    extra: ClassVar[str | None] = None
    """The extra of the etlmanage package that installs its driver."""
    embedded: ClassVar[bool] = False
    """Whether it is a file with one writer at a time."""
    has_cursors: ClassVar[bool] = False
    """Whether a connection can do other work while it streams a result."""
    now: ClassVar[tuple[str, str]] = "CURRENT_TIMESTAMP", "(CURRENT_TIMESTAMP + {})"
    """SQL for its clock in UTC, and for the time `{}` seconds later."""

    # A server lacks the attribute for a role that it cannot have.
    control: Control
    target: Loading

    # As a source

    def probe(self, connection: Connection) -> Probe:
        """Return the part that answers questions about a source."""
        from etlmanage.servers.probe import Probe

        return Probe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.reads import Reader

        return Reader(connection, query, table)

    # Facts about a database

    def describe(self, connection: Connection) -> tuple[str | None, str | None]:
        """Return two texts by which to recognize this database.

        The first tells it from a copy of it, whatever address leads there. The second says where
        its data lies, and is given only if a restart can change the first.
        """
        return None, None

    def nullable_columns(self, connection: Connection, table: TableClause) -> list[str]:
        columns = inspect(connection).get_columns(table.name, table.schema)
        return [column["name"] for column in columns if column["nullable"]]

    def indexes(self, connection: Connection, table: TableClause) -> Indexes | None:
        """List the table's indexes. None on a server where a scan does as well as an index."""
        catalog = inspect(connection)
        try:
            unique_constraints = catalog.get_unique_constraints(table.name, table.schema)
        except NotImplementedError:  # SQL Server's are among its indexes
            unique_constraints = []
        primary_key = catalog.get_pk_constraint(table.name, table.schema)
        indexes: Indexes = [(primary_key["constrained_columns"], True)]
        for constraint in unique_constraints:
            indexes.append((constraint["column_names"], True))
        for index in catalog.get_indexes(table.name, table.schema):
            columns = [str(name) for name in index["column_names"]]
            indexes.append((columns, bool(index["unique"])))
        return indexes

    def session_zone(self, connection: Connection, owner: str) -> Zone | None:
        """Return the session's time zone, if it has one. `owner` names the session in a message."""
        return None

    def path(self, url: URL) -> str | None:
        """Return the file of an embedded database."""
        if not self.embedded:
            return None
        name = url.database or ""
        if "uri" in url.query and name.startswith("file:"):
            name = unquote(urlsplit(name).path)
        return os.path.realpath(name)

    def temporary_folder(self) -> str | None:
        """Return the folder for its temporary tables and sorts, if that is this machine's own."""
        return None

    # Errors

    def fault(self, error: BaseException) -> Fault:
        """Classify the driver's own exception."""
        return Fault.OTHER

    def breaks_constraint(self, error: DBAPIError) -> bool:
        """Whether the error reports a broken constraint. Not every driver raises IntegrityError."""
        fault = self.fault(error.orig or error)
        return isinstance(error, IntegrityError) or fault is Fault.CONSTRAINT

    def broken_constraint(self, error: BaseException) -> Constraint | None:
        """Return the kind of constraint that the driver's own exception reports, if any."""
        for constraint, pattern in _CONSTRAINT_MESSAGES.items():
            if pattern.search(str(error)):
                return constraint
        return None

    # Connections

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        """Return the keyword arguments for `create_engine`."""
        return {"pool_pre_ping": True}

    def connect(self, make: Callable[[], C], path: str | None) -> C:
        """Open a connection by calling `make`. `path` is the file of an embedded database."""
        return make()

    def prepare(self, connection: Connection) -> None:
        """Set up a new driver connection. This is called once, outside any transaction."""

    def disown(self, driver: Any) -> None:
        """In a forked child, keep what is left of the parent's work from using the connection."""

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        """Undo settings before a connection goes back to its pool.

        With `borrowed`, the pool is the user's. With `was_open`, a transaction has just been
        rolled back.
        """

    def autocommits(self, driver: Any) -> bool:
        return bool(getattr(driver, "autocommit", False))

    # Transactions

    def begin(self, connection: Connection, *, write: bool) -> None:
        """Start one of etlmanage's own short transactions, in which lock waits are bounded."""

    def begin_read(self, connection: Connection) -> None:
        """Start a short transaction that reads a target, where even a reader may meet a lock."""
        self.begin(connection, write=True)

    def schema_lock(self, connection: Connection, *, control: bool) -> AbstractContextManager[None]:
        """Hold one transaction for DDL, which no other process runs at the same time."""
        raise NotImplementedError

    # Spelling SQL

    def backend_for(self, given: str) -> str:
        """Return the server's name in a URL. One without a name of its own keeps the given one."""
        return given if self.name == Server.name else self.name

    def offline_dialect(self, backend: str) -> Dialect:
        """Return a dialect for SQL that is only printed."""
        try:
            dialect_class = make_url(f"{backend}://").get_dialect()
            return dialect_class()
        except ArgumentError:
            raise UsageError(
                f"There is no SQLAlchemy dialect {backend!r}. Install it, or correct the name."
            ) from None

    def insert_if_absent(self, table: Table) -> Insert:
        """Return an INSERT that passes over a row whose key is there already."""
        raise NotImplementedError

    def time_between(self) -> str:
        """Return a template of SQL for `start <= {column} < end`.

        Its other placeholders are the forms of a bound, which conditions.py lists.
        """
        return range_template("{column}", form="value")

    def time_to_count(
        self, connection: Connection, table: Any, column: Any, ranges: Any, notes: list[Any]
    ) -> str:
        """Return a template like `time_between`, which need hold only for these ranges.

        The column is indexed. In `notes` the server may keep what it learns, for the rest of a run.
        """
        return self.time_between()

    def quoted(self, name: str) -> str | None:
        """Spell a column's name as SQL, where SQLAlchemy's own spelling would not be safe."""
        return None


def range_template(expression: str, *, form: str) -> str:
    """Return SQL for `start <= expression < end`, with placeholders for bounds in that form."""
    return f"{expression} >= {{{form}_start}} AND {expression} < {{{form}_end}}"
