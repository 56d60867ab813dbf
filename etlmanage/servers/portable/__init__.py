"""Any other SQLAlchemy dialect: plain SQL through Core, and nothing taken on trust.

The packages firebird, mssql and oracle add what is known of those servers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint
from sqlalchemy.exc import DBAPIError

from etlmanage.errors import Locked, UsageError
from etlmanage.servers.base import Server
from etlmanage.servers.faults import Fault
from etlmanage.servers.portable import trial
from etlmanage.servers.portable.statements import DDL, ENDINGS
from etlmanage.servers.portable.transaction import FlaggedTransaction, flags
from etlmanage.servers.target import TargetPart

if TYPE_CHECKING:
    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.portable.columns import TableColumns
    from etlmanage.servers.portable.reads import PortableReader
    from etlmanage.values.rules import Zone

READ_AT_ONCE = "etlmanage_read_at_once"
"""An execution option: the result is read to its end before the next statement."""

_FAULTS = {
    "08": Fault.OUTAGE,
    "23": Fault.CONSTRAINT,
    "25P02": Fault.ABORTED,
    "28": Fault.NO_LOGIN,
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "42501": Fault.NO_RIGHT,
    "42S02": Fault.NO_TABLE,
    **dict.fromkeys(("53", "57", "58", "HY001", "HY008"), Fault.OUTAGE),
}
"""By SQLSTATE, or by its class."""


class PortableTargetPart(TargetPart):
    """The portable path's part for a target."""

    errors_abort: ClassVar[bool] = True  # as on PostgreSQL; assumed of a server that is not known
    has_scratch_tables = False
    takes_any_text = False
    stops_commits = False
    longest_list = 1000  # Oracle's
    needs_trial = True
    own_tables = (flags,)
    ends_transaction = re.compile(f"{ENDINGS}|{DDL}", re.IGNORECASE)

    def __init__(self, server: Portable) -> None:
        self._server = server

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return FlaggedTransaction(connection, self._server)

    def inserter(self, connection: sa.Connection, table: sa.TableClause) -> Inserter:
        from etlmanage.servers.portable.inserts import PortableInserter

        return PortableInserter(self._server.columns(connection, table), self._server)

    def create(self, connection: sa.Connection, item: sa.Table | sa.Index) -> None:
        """Create it unless it is there, with no lock and no IF NOT EXISTS.

        This commits, since some servers use a table only after that.
        """
        try:
            if not self._exists(connection, item):
                item.create(connection)
            connection.commit()
        except DBAPIError:
            connection.rollback()
            if not self._exists(connection, item):  # else another process was faster
                raise

    def _exists(self, connection: sa.Connection, item: sa.Table | sa.Index) -> bool:
        if isinstance(item, sa.Index):
            return self.has_index(connection, item)
        return sa.inspect(connection).has_table(item.name, connection.schema_for_object(item))

    def try_out(self, connection: sa.Connection, table: sa.Table, row: Mapping[str, Any]) -> None:
        for tried in (table, flags):
            trial_row = {name: value for name, value in row.items() if name in tried.c}
            trial.run(connection, self._server, tried, trial_row)

    def durable_result(self, result: sa.CursorResult[Any]) -> sa.CursorResult[Any]:
        if result.context.execution_options.get(READ_AT_ONCE):
            return result
        # Firebird ends a result at a commit, and SQL Server allows no statement beside one.
        is_open = getattr(result, "cursor", None) is not None and result.returns_rows
        if is_open and not isinstance(result.cursor_strategy, FullyBufferedCursorFetchStrategy):
            read_ahead = getattr(result.cursor_strategy, "_rowbuffer", ())  # if it is streamed
            rows = [*read_ahead, *result.cursor.fetchall()]
            result.cursor_strategy = FullyBufferedCursorFetchStrategy(result.cursor, None, rows)
        return result

    def rows_changed(self, result: sa.CursorResult[Any]) -> int:
        if result.rowcount < 0:  # it did count in the trial
            raise UsageError(
                "The target has stopped reporting how many rows a statement changed, so nothing "
                "was committed. If the script turns that off, as by SET NOCOUNT ON, have it turn "
                "it on again."
            )
        return result.rowcount

    def tables_without_transactions(self, connection: sa.Connection) -> frozenset[str]:
        """On MySQL's kin, the tables with another engine than ours, which the trial has tested."""
        if all(kind.__name__ != "MySQLDialect" for kind in type(connection.dialect).__mro__):
            return frozenset()
        option = f"{connection.dialect.name}_engine"
        tables = sa.inspect(connection).get_multi_table_options()
        engines = {name.lower(): options.get(option) for (_, name), options in tables.items()}
        tested_engine = engines.get(flags.name)
        return frozenset(name for name, engine in engines.items() if engine != tested_engine)

    def stamp(
        self,
        connection: sa.Connection,
        table: sa.TableClause,
        column: sa.ColumnClause[Any],
        id: int,
        rows: int,
    ) -> None:
        primary_key = sa.inspect(connection).get_pk_constraint(table.name, table.schema)
        names = primary_key["constrained_columns"]
        if not names:
            raise UsageError(
                f"On this server unmarked_rows() tells the rows of {table.name} apart by their "
                "primary key. Give the table one."
            )
        key: list[sa.ColumnClause[Any]] = [sa.column(name) for name in names]
        is_unmarked = column.is_(None)
        chosen = sa.select(*key).select_from(table).where(is_unmarked).order_by(*key).limit(rows)
        parameters = [
            {f"k{place}": value for place, value in enumerate(row)}
            for row in connection.execute(chosen)
        ]
        if parameters:
            has_key = [part == sa.bindparam(f"k{place}") for place, part in enumerate(key)]
            mark = sa.update(table).where(is_unmarked, *has_key).values({column: id})
            connection.execute(mark, parameters)

    def foreign_keys(
        self, connection: sa.Connection, schema: str | None
    ) -> dict[str, list[ReflectedForeignKeyConstraint]]:
        by_table = sa.inspect(connection).get_multi_foreign_keys(schema)
        return {name: keys for (_, name), keys in by_table.items()}

    def schemas_with_table(self, connection: sa.Connection, table: str) -> list[str]:
        return []


class Portable(Server):
    """A server of which only SQLAlchemy's dialect is known. Subclasses know more."""

    loading: ClassVar[type[PortableTargetPart]] = PortableTargetPart

    def __init__(self) -> None:
        self.target = self.loading(self)

    def columns(self, connection: sa.Connection, table: sa.TableClause) -> TableColumns:
        from etlmanage.servers.portable.columns import TableColumns

        return TableColumns(connection, table)

    def reader(
        self, connection: sa.Connection, query: sa.Select[Any], table: sa.TableClause | None
    ) -> PortableReader:
        columns = self.columns(connection, table) if isinstance(table, sa.TableClause) else None
        return self.reader_class()(connection, query, columns)

    def reader_class(self) -> type[PortableReader]:
        from etlmanage.servers.portable.reads import PortableReader

        return PortableReader

    def session_zone(self, connection: sa.Connection, owner: str) -> Zone | None:
        from etlmanage.values.rules import Zone

        return Zone(owner=owner, name="an unknown zone", rules=None)

    def engine_options(self, url: sa.URL, *, writes: bool) -> dict[str, Any]:
        options = super().engine_options(url, writes=writes)
        dialect: Any = url.get_dialect()
        if writes and issubclass(dialect.get_pool_class(url), sa.QueuePool):
            options["max_overflow"] = -1  # each worker holds a connection
        return options

    def fault(self, error: BaseException) -> Fault:
        state = str(getattr(error, "sqlstate", None) or next(iter(error.args), ""))
        if len(state) != 5:  # it is no SQLSTATE
            return Fault.OTHER
        return _FAULTS.get(state) or _FAULTS.get(state[:2], Fault.OTHER)

    def add_if_absent(
        self, connection: sa.Connection, table: sa.Table, row: Mapping[str, Any]
    ) -> None:
        has_same_key = [column == row[column.name] for column in table.primary_key]
        existing = sa.select(*table.primary_key).where(*has_same_key)
        if connection.execute(existing).all():
            return
        try:
            with connection.begin_nested():
                connection.execute(sa.insert(table).values(row))
        except DBAPIError as error:
            if not self.breaks_constraint(error):
                raise
            if not connection.execute(existing).all():
                raise Locked(
                    f"Another process is writing the same row of {table.name}. Wait for it to "
                    "finish, or end it if it is frozen, then run again."
                ) from None

    def autocommits(self, driver: Any) -> bool:
        return getattr(driver, "autocommit", None) is True  # the trial finds the others

    @contextmanager
    def schema_lock(self, connection: sa.Connection, *, control: bool) -> Iterator[None]:
        yield
        connection.commit()


server = Portable()
