"""PostgreSQL as a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sqlalchemy import ColumnElement, Connection, TableClause, text

from etlmanage.servers.postgresql.names import name_as_written
from etlmanage.servers.postgresql.transaction import PostgresTransaction
from etlmanage.servers.sql_text import POSTGRESQL_SYNTAX, NamePart
from etlmanage.servers.target import TargetPart
from etlmanage.servers.transaction import LoadTransaction

if TYPE_CHECKING:
    from etlmanage.servers.definitions import Definition
    from etlmanage.servers.inserts import Inserter

_WAITING_SESSIONS = """
    SELECT pid, usename FROM pg_stat_activity WHERE :holder = ANY (pg_blocking_pids(pid))
"""
_SCHEMAS_WITH_KEYS_TO_OTHERS = """
    SELECT DISTINCT n.nspname FROM pg_constraint k
    JOIN pg_class parent ON parent.oid = k.confrelid JOIN pg_namespace n ON n.oid = k.connamespace
    WHERE parent.relnamespace <> k.connamespace AND has_schema_privilege(n.oid, 'USAGE')
"""


class PostgresTargetPart(TargetPart):
    enforces_foreign_keys = "SELECT current_setting('session_replication_role') <> 'replica'"
    errors_abort = True
    has_search_path = True
    row_address = ("tableoid", "ctid")
    syntax = POSTGRESQL_SYNTAX

    def transaction(self, connection: Connection) -> LoadTransaction:
        return PostgresTransaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.postgresql.inserts import PostgresInserter

        return PostgresInserter(connection, table)

    def definition(
        self, connection: Connection, table: TableClause, *, is_same_server: bool
    ) -> Definition:
        from etlmanage.servers.postgresql.definitions import PostgresDefinition

        return PostgresDefinition(connection, table, is_same_server=is_same_server)

    def join_by_index(
        self,
        connection: Connection,
        table: TableClause,
        staged: TableClause,
        key: Sequence[str],
        keys: int,
    ) -> list[ColumnElement[bool]] | None:
        from etlmanage.servers.postgresql import lookups

        if not lookups.index_is_faster(connection, table, key, staged_rows=keys):
            return None
        return lookups.join_by_index(table, staged, key)

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        written = name_as_written(name)
        return connection.exec_driver_sql("SELECT to_regclass(%s)::oid", (written,)).scalar()

    def keeps_snapshot(self, connection: Connection) -> bool:
        (isolation_level,) = connection.exec_driver_sql("SHOW transaction_isolation").one()
        return "committed" not in isolation_level

    def sessions_waiting_for(self, connection: Connection, session_id: int) -> list[str]:
        sessions = connection.execute(text(_WAITING_SESSIONS), {"holder": session_id})
        return [f"pid {pid} of role {role}" for pid, role in sessions]

    def schemas_with_foreign_keys(self, connection: Connection) -> list[str]:
        return list(connection.scalars(text(_SCHEMAS_WITH_KEYS_TO_OTHERS)))
