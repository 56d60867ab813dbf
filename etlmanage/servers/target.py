"""A server's part as a target."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from sqlalchemy import (
    ColumnClause,
    ColumnElement,
    Connection,
    CursorResult,
    Index,
    Table,
    TableClause,
    inspect,
    literal_column,
    select,
    text,
    tuple_,
    update,
)
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint
from sqlalchemy.schema import CreateIndex, CreateTable

from etlmanage.servers.sql_text import NamePart, Syntax
from etlmanage.servers.transaction import LoadTransaction

if TYPE_CHECKING:
    from etlmanage.servers.definitions import Definition
    from etlmanage.servers.inserts import Inserter


class TargetPart(ABC):
    """The part of a server that can be a target."""

    has_savepoints: ClassVar[bool] = True
    errors_abort: ClassVar[bool] = False
    """Whether a query that fails also fails its whole transaction."""
    has_search_path: ClassVar[bool] = False
    names_broken_foreign_key: ClassVar[bool] = True
    """Whether the error for a broken foreign key says which key it is."""
    has_row_locks: ClassVar[bool] = True
    has_scratch_tables: ClassVar[bool] = True
    makes_tables: ClassVar[bool] = True
    """Whether etlmanage knows its DDL, and so can make a mirror's or a plain copy's table."""
    has_transactional_ddl: ClassVar[bool] = True
    """If not, each statement of DDL commits."""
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

    def definition(
        self, connection: Connection, table: TableClause, *, is_same_server: bool
    ) -> Definition:
        """Return the part that makes and changes a table. Only for one that `makes_tables`."""
        raise NotImplementedError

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

    def has_index(self, connection: Connection, index: Index) -> bool:
        assert index.table is not None
        schema = connection.schema_for_object(index.table)
        return inspect(connection).has_index(index.table.name, str(index.name), schema)

    def durable_result(self, result: CursorResult[Any]) -> CursorResult[Any]:
        """Return the result in a form that stays whole after the connection's next statement."""
        return result

    def finish_stream(self, result: CursorResult[Any]) -> None:
        """Keep a streamed result whole, now that another statement is about to be sent."""

    def join_by_index(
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

    def sessions_waiting_for(self, connection: Connection, session_id: int) -> list[str]:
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

    def schemas_with_table(self, connection: Connection, table: str) -> list[str]:
        """List the schemas that have a table of that name with a numeric `increment_id`."""
        query = text(
            "SELECT table_schema FROM information_schema.columns"
            " WHERE table_name = :name AND lower(column_name) = 'increment_id'"
            " AND (lower(data_type) LIKE '%int%' OR lower(data_type) IN ('numeric', 'decimal'))"
        )
        return list(connection.scalars(query, {"name": table}))
