"""PostgreSQL's `Server`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Insert, Select, Table, TableClause

from etlmanage.servers.base import Indexes, Server, range_template
from etlmanage.servers.faults import Constraint, Fault
from etlmanage.servers.postgresql import connections
from etlmanage.servers.postgresql.control import PREPARED_STATEMENTS, PostgresControlPart
from etlmanage.servers.postgresql.names import qualified_name
from etlmanage.servers.postgresql.target import PostgresTargetPart

if TYPE_CHECKING:
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.servers.snapshots import Snapshot
    from etlmanage.values.rules import Zone

_SCHEMA_LOCK = 0x65746C6D  # "etlm"
_CONNECT_DEFAULTS = {
    # Without these a host that has vanished blocks a call for a quarter of an hour or more.
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "tcp_user_timeout": 60_000,
    "keepalives_interval": 10,
    # Whatever the database's own encoding is.
    "client_encoding": "utf8",
}

_FAULT_BY_SQLSTATE = {
    "55P03": Fault.LOCKED,
    "40001": Fault.CONFLICT,  # a serialization failure
    "40P01": Fault.CONFLICT,  # a deadlock
    "26000": Fault.CONFLICT,  # a prepared statement was dropped
    "42P01": Fault.NO_TABLE,
    "42501": Fault.NO_RIGHT,
    "25006": Fault.NO_RIGHT,  # the server or the role is read-only
    "3F000": Fault.NO_RIGHT,  # the search path has no schema that the role may use
    "25P02": Fault.ABORTED,
    "25P03": Fault.OUTAGE,  # ended for idling in a transaction
}
_CONSTRAINT_BY_SQLSTATE = {
    "23503": Constraint.FOREIGN_KEY,
    "23001": Constraint.FOREIGN_KEY,  # with RESTRICT
    "23505": Constraint.UNIQUE,
    "23P01": Constraint.UNIQUE,  # an exclusion constraint
}
# Connection exception, insufficient resources, shutdown, and system error.
_OUTAGE_CLASSES = ("08", "53", "57P", "58")
_CONNECT_ERRORS = ("OperationalError", "InterfaceError", "ConnectionTimeout")
_LOGIN_REFUSALS = ("authentication failed", "does not exist", "no password", "pg_hba.conf")

_INDEXES = """
    SELECT ARRAY(SELECT coalesce(attname::text, '')
                 FROM unnest(indkey::int2[]) WITH ORDINALITY k (number, place)
                 LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number
                 WHERE place <= indnkeyatts ORDER BY place), indisunique
    FROM pg_index WHERE indrelid = to_regclass(%(table)s) AND indisvalid AND indpred IS NULL
"""
# A standby and a restore in place keep the identifier. A dump that is loaded elsewhere does not.
_DESCRIPTION = """
    SELECT concat_ws(' ', system_identifier, current_database(), current_schema())
    FROM pg_control_system()
"""


class PostgreSQL(Server):
    name = "postgresql"
    driver = "postgresql+psycopg"
    drivers = ("psycopg", "psycopg2")
    has_cursors = True
    now = "statement_timestamp()", "(statement_timestamp() + {} * interval '1 second')"
    control = PostgresControlPart()
    target = PostgresTargetPart()

    # As a source

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.postgresql.source import PostgresProbe

        return PostgresProbe(connection)

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.postgresql.reads import PostgresReader

        return PostgresReader(connection, query, table)

    def snapshot(self, connection: Connection) -> Snapshot:
        from etlmanage.servers.postgresql.snapshots import PostgresSnapshot

        return PostgresSnapshot(connection, self.reader)

    # Facts about a database

    def describe(self, connection: Connection) -> tuple[str | None, str | None]:
        return connection.exec_driver_sql(_DESCRIPTION).scalar(), None

    def indexes(self, connection: Connection, table: TableClause) -> Indexes:
        rows = connection.exec_driver_sql(_INDEXES, {"table": qualified_name(connection, table)})
        return [(columns, is_unique) for columns, is_unique in rows]

    def session_zone(self, connection: Connection, owner: str) -> Zone:
        from etlmanage.servers.postgresql.types import session_zone

        return session_zone(connection, owner)

    # Errors

    def fault(self, error: BaseException) -> Fault:
        sqlstate = _sqlstate(error)
        if not sqlstate:  # errors while connecting carry none
            return _fault_while_connecting(error)
        if sqlstate.startswith(_OUTAGE_CLASSES):
            return Fault.OUTAGE
        return _FAULT_BY_SQLSTATE.get(sqlstate, Fault.OTHER)

    def broken_constraint(self, error: BaseException) -> Constraint | None:
        return _CONSTRAINT_BY_SQLSTATE.get(_sqlstate(error))

    # Connections

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        connect_args = {
            name: value for name, value in _CONNECT_DEFAULTS.items() if name not in url.query
        }
        return {"max_overflow": -1, "pool_pre_ping": not writes, "connect_args": connect_args}

    def prepare(self, connection: Connection) -> None:
        """Turn prepared statements off behind a pooler, which would lose them."""
        driver: Any = connection.connection.driver_connection
        if getattr(driver, "prepare_threshold", None) is None:
            return
        (real_pid,) = driver.execute("SELECT pg_backend_pid()").fetchone()
        if real_pid != driver.info.backend_pid:  # a pooler makes up the pid of its greeting
            driver.prepare_threshold = None
        driver.rollback()

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        prepared = connection.info.get(PREPARED_STATEMENTS)
        if borrowed:  # the script may roll back at any time
            connection.info[PREPARED_STATEMENTS] = None
        elif was_open and prepared is not None:
            prepared.may_be_gone = True
        connections.hand_back_begin(connection)

    # Transactions

    def begin(self, connection: Connection, *, write: bool) -> None:
        if not write:
            return
        if connections.take_over_begin(connection):
            connection.exec_driver_sql(";".join(connections.BEGIN))
        else:
            connection.exec_driver_sql(";".join(connections.AFTER_DRIVERS_BEGIN))

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        self.begin(connection, write=True)
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        yield
        connection.commit()

    # Spelling SQL

    def insert_if_absent(self, table: Table) -> Insert:
        from sqlalchemy.dialects.postgresql import insert

        return insert(table).on_conflict_do_nothing()

    def time_range_template(self) -> str:
        return range_template("{column}", form="any")


def _sqlstate(error: BaseException) -> str:
    """Return the error's code as psycopg or psycopg2 has it, or "" if there is none."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def _fault_while_connecting(error: BaseException) -> Fault:
    if type(error).__name__ not in _CONNECT_ERRORS:
        return Fault.OTHER
    if any(refusal in str(error) for refusal in _LOGIN_REFUSALS):
        return Fault.NO_LOGIN
    return Fault.OUTAGE


server = PostgreSQL()
