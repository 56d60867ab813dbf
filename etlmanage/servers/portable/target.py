"""Any server as a target."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.engine.cursor import FullyBufferedCursorFetchStrategy
from sqlalchemy.engine.interfaces import ReflectedForeignKeyConstraint
from sqlalchemy.exc import DBAPIError

from etlmanage.errors import UsageError
from etlmanage.servers.base import Server
from etlmanage.servers.portable import trial
from etlmanage.servers.portable.statements import DDL, ENDINGS
from etlmanage.servers.portable.transaction import FlaggedTransaction, flags
from etlmanage.servers.target import TargetPart

if TYPE_CHECKING:
    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.portable.columns import TableColumns

READ_AT_ONCE = "etlmanage_read_at_once"
"""An execution option: the result is read to its end before the next statement."""


class PortableTargetPart(TargetPart):
    errors_abort: ClassVar[bool] = True  # as on PostgreSQL; assumed of a server that is not known
    has_scratch_tables = False
    makes_tables = False
    takes_any_text = False
    stops_commits = False
    longest_list = 1000  # Oracle's
    needs_trial = True
    own_tables = (flags,)
    ends_transaction = re.compile(f"{ENDINGS}|{DDL}", re.IGNORECASE)

    def __init__(
        self, server: Server, read_columns: Callable[[sa.Connection, sa.TableClause], TableColumns]
    ) -> None:
        self._server = server
        self._read_columns = read_columns

    def transaction(self, connection: sa.Connection) -> FlaggedTransaction:
        return FlaggedTransaction(connection, self._server)

    def inserter(self, connection: sa.Connection, table: sa.TableClause) -> Inserter:
        from etlmanage.servers.portable.inserts import PortableInserter

        return PortableInserter(self._read_columns(connection, table), self._server)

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
