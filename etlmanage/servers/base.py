"""What etlmanage needs from a kind of database. Each server's package fills in its parts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from urllib.parse import unquote, urlsplit

from sqlalchemy import (
    URL,
    Connection,
    Dialect,
    Insert,
    Select,
    Table,
    TableClause,
    inspect,
    make_url,
)
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError

from etlmanage.errors import UsageError
from etlmanage.servers.control import ControlPart
from etlmanage.servers.faults import Constraint, Fault
from etlmanage.servers.target import TargetPart

if TYPE_CHECKING:
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.servers.snapshots import Snapshot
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


# As SQLite, DuckDB, Firebird, SQL Server and Oracle word them.
_CONSTRAINT_MESSAGES = {
    Constraint.FOREIGN_KEY: re.compile(r"(?i)(foreign key|reference) constraint|ORA-0229[12]"),
    Constraint.UNIQUE: re.compile(r"(?i)unique( key)? constraint|duplicate (key|value)"),
}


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
    control: ControlPart
    target: TargetPart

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

    def snapshot(self, connection: Connection) -> Snapshot:
        """Return the part through which a mirror reads."""
        from etlmanage.servers.snapshots import Snapshot

        return Snapshot(connection, self.reader)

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

    def add_if_absent(self, connection: Connection, table: Table, row: Mapping[str, Any]) -> None:
        """Insert the row, unless the table has one with its key."""
        connection.execute(self.insert_if_absent(table).values(row))

    def insert_if_absent(self, table: Table) -> Insert:
        """Return an INSERT that passes over a row whose key is there already."""
        raise NotImplementedError

    def time_range_template(self) -> str:
        """Return a template of SQL for `start <= {column} < end`.

        Its other placeholders are the forms of a bound, which conditions.py lists.
        """
        return range_template("{column}", form="value")

    def time_range_template_for_counts(
        self, connection: Connection, table: Any, column: Any, ranges: Any, notes: list[Any]
    ) -> str:
        """Return a template like `time_range_template`, which need hold only for these ranges.

        The column is indexed. In `notes` the server may keep what it learns, for the rest of a run.
        """
        return self.time_range_template()

    def quoted(self, name: str) -> str | None:
        """Spell a column's name as SQL, where SQLAlchemy's own spelling would not be safe."""
        return None


def range_template(expression: str, *, form: str) -> str:
    """Return SQL for `start <= expression < end`, with placeholders for bounds in that form."""
    return f"{expression} >= {{{form}_start}} AND {expression} < {{{form}_end}}"
