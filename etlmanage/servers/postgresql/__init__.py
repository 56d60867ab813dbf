"""PostgreSQL. Nothing here outlives a transaction, so it works behind a transaction pooler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, ColumnElement, Connection, Insert, Table, TableClause, text

from etlmanage.servers.base import (
    Constraint,
    Fault,
    Indexes,
    Loading,
    Server,
    within,
)
from etlmanage.servers.postgresql.control import (
    BEGAN,
    BEGIN,
    BOUNDS,
    PLANS,
    ServerControl,
    begin_by_hand,
)
from etlmanage.servers.sql_text import POSTGRESQL_SYNTAX, NamePart
from etlmanage.servers.transaction import OWNED, LoadTransaction, ended

if TYPE_CHECKING:
    from sqlalchemy import Select

    from etlmanage.servers.inserts import Inserter
    from etlmanage.servers.probe import Probe
    from etlmanage.servers.reads import Reader
    from etlmanage.values.rules import Zone

_SCHEMA_LOCK = 0x65746C6D  # "etlm"
_STATES = {
    "55P03": Fault.LOCKED,
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "26000": Fault.CONFLICT,  # a prepared statement was dropped
    "42P01": Fault.NO_TABLE,
    "42501": Fault.NO_RIGHT,
    "25006": Fault.NO_RIGHT,  # the server or the role is read-only
    "3F000": Fault.NO_RIGHT,  # the search path has no schema that the role may use
    "25P02": Fault.ABORTED,
    "25P03": Fault.OUTAGE,  # ended for idling in a transaction
}
_BROKEN = {
    "23503": Constraint.FOREIGN_KEY,
    "23001": Constraint.FOREIGN_KEY,  # with RESTRICT
    "23505": Constraint.UNIQUE,
    "23P01": Constraint.UNIQUE,  # an exclusion constraint
}
_OUTAGE_CLASSES = ("08", "53", "57P", "58")
_REFUSALS = ("authentication failed", "does not exist", "no password", "pg_hba.conf")

# A WITH HOLD cursor is evaluated at COMMIT, and this one fails then. So no commit can pass, however
# it is sent, until `commit` has closed the cursor; and closing fails in any other transaction.
_GUARD = (
    "DECLARE etlmanage_guard CURSOR WITH HOLD FOR "
    f"SELECT ('{OWNED}' || substr(random()::text, 1, 0))::int"
)
_WRITE_LOCKS = (
    "FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"
    " AND mode = 'RowExclusiveLock'"
)
_WRITES = (
    "SELECT count(*), coalesce(sum(pg_stat_get_xact_tuples_inserted(relation)"
    " + pg_stat_get_xact_tuples_updated(relation)"
    f" + pg_stat_get_xact_tuples_deleted(relation)), 0) {_WRITE_LOCKS}"
    " AND (SELECT relkind = 'r' AND relpersistence <> 't' FROM pg_class WHERE oid = relation)"
)
# A write to a foreign table draws no transaction id here.
_IS_DIRTY = (
    "SELECT txid_current_if_assigned() IS NOT NULL OR EXISTS (SELECT FROM pg_foreign_table"
    f" WHERE ftrelid IN (SELECT relation {_WRITE_LOCKS}))"
)
_WAITING = """
    SELECT pid, usename FROM pg_stat_activity WHERE :holder = ANY (pg_blocking_pids(pid))
"""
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
_CROSSING_KEYS = """
    SELECT DISTINCT n.nspname FROM pg_constraint k
    JOIN pg_class parent ON parent.oid = k.confrelid JOIN pg_namespace n ON n.oid = k.connamespace
    WHERE parent.relnamespace <> k.connamespace AND has_schema_privilege(n.oid, 'USAGE')
"""


_asleep: dict[int, Callable[[], None]] = {}
"""By the id of a driver's connection, what begins its next transaction."""


@cache
def _guarded(cursor: type) -> type:
    """That class of cursor, for use only inside a transaction that is open already.

    Nothing stops the text ROLLBACK, and the driver would then begin one without a guard.
    """

    def checked(name: str) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if begin := _asleep.get(id(self.connection)):
                begin()
            if not self.connection.info.transaction_status:
                raise ended()
            return getattr(cursor, name)(self, *args, **kwargs)

        return call

    names = ("execute", "executemany", "stream", "copy", "copy_from", "copy_expert", "callproc")
    methods = {name: checked(name) for name in names if hasattr(cursor, name)}
    return type(cursor.__name__, (cursor,), methods)


class _Transaction(LoadTransaction):
    """To the driver it is a two-phase transaction, whose `commit()` and `rollback()` it refuses."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._cursors: tuple[Any, Any] = None, None  # the script's class, and the guarded one
        self._is_two_phase = False
        self.writes_at_begin = (0, 0)

    def begin(self, lock_wait: float | None) -> None:
        if not self.is_open():  # else a listener of the user's engine has begun it
            self.driver.tpc_begin("etlmanage")
            self._is_two_phase = True
        bound = f"SET LOCAL lock_timeout = {int(lock_wait * 1000)};" if lock_wait else ""
        self.connection.exec_driver_sql(bound + _GUARD)
        given: Any = self.driver.cursor_factory
        plain: Any = given or type(self.driver.cursor())
        self._cursors = given, _guarded(plain)
        self.driver.cursor_factory = self._cursors[1]

    def begin_on_use(self, begin: Callable[[], None] | None) -> bool:
        driver = self.driver
        own = getattr(driver, "__dict__", {})  # psycopg2 has none, and no transaction()

        def savepoint(*args: Any, **kwargs: Any) -> Any:
            _asleep[id(driver)]()  # or the block would be a transaction of its own
            return driver.transaction(*args, **kwargs)

        if begin:
            _asleep[id(driver)], driver.cursor_factory = begin, self._cursors[1]
            own["transaction"] = savepoint
        elif _asleep.pop(id(driver), None):
            own.pop("transaction", None)
            driver.cursor_factory = self._cursors[0]
        return True

    def commit(self) -> None:
        self.connection.exec_driver_sql("CLOSE etlmanage_guard")
        if self._is_two_phase:
            self._is_two_phase = False
            self.driver.tpc_commit()  # in one phase, since nothing was prepared
        self.unguard()
        self.connection.commit()

    def unguard(self) -> None:
        if self.driver.cursor_factory is self._cursors[1]:
            self.driver.cursor_factory = self._cursors[0]
        self.allow_rollback()

    def allow_rollback(self) -> None:
        if self._is_two_phase:
            self._is_two_phase = False
            self.driver.tpc_rollback()

    def is_open(self) -> bool:
        return bool(self.driver.info.transaction_status)

    def is_refusal(self, error: BaseException) -> bool:
        return OWNED in str(error) or "during a two-phase transaction" in str(error)

    def writes(self) -> object:
        return tuple(self.connection.exec_driver_sql(_WRITES).one())

    def is_dirty(self) -> bool:
        return bool(self.connection.exec_driver_sql(_IS_DIRTY).scalar())

    def session_id(self) -> int:
        return int(self.connection.exec_driver_sql("SELECT pg_backend_pid()").one()[0])


class _Loading(Loading):
    enforces_foreign_keys = "SELECT current_setting('session_replication_role') <> 'replica'"
    errors_abort = has_search_path = True
    row_address = ("tableoid", "ctid")
    syntax = POSTGRESQL_SYNTAX

    def by_index(
        self,
        connection: Connection,
        table: TableClause,
        staged: TableClause,
        key: Sequence[str],
        keys: int,
    ) -> list[ColumnElement[bool]] | None:
        from etlmanage.servers.postgresql.lookups import by_index

        return by_index(connection, table, staged, key, keys)

    def identify(self, connection: Connection, name: Sequence[NamePart]) -> object:
        written = ".".join(
            '"{}"'.format(part.text.replace('"', '""')) if part.is_quoted else part.text
            for part in name
        )
        return connection.exec_driver_sql("SELECT to_regclass(%s)::oid", (written,)).scalar()

    def transaction(self, connection: Connection) -> LoadTransaction:
        return _Transaction(connection)

    def inserter(self, connection: Connection, table: TableClause) -> Inserter:
        from etlmanage.servers.postgresql.inserts import PostgresInserter

        return PostgresInserter(connection, table)

    def keeps_snapshot(self, connection: Connection) -> bool:
        return "committed" not in connection.exec_driver_sql("SHOW transaction_isolation").one()[0]

    def waiting_for(self, connection: Connection, session_id: int) -> list[str]:
        found = connection.execute(text(_WAITING), {"holder": session_id})
        return [f"pid {pid} of role {role}" for pid, role in found]

    def schemas_with_foreign_keys(self, connection: Connection) -> list[str]:
        return list(connection.scalars(text(_CROSSING_KEYS)))


class PostgreSQL(Server):
    name = "postgresql"
    driver = "postgresql+psycopg"
    drivers = ("psycopg", "psycopg2")
    has_cursors = True
    now = "statement_timestamp()", "(statement_timestamp() + {} * interval '1 second')"
    control, target = ServerControl(), _Loading()

    def engine_options(self, url: URL, *, writes: bool) -> dict[str, Any]:
        # Without these a host that has vanished blocks a call for a quarter of an hour or more.
        limits = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 60_000}
        given = {**limits, "keepalives_interval": 10, "client_encoding": "utf8"}
        return {
            "max_overflow": -1,
            "pool_pre_ping": not writes,
            "connect_args": {name: given[name] for name in given if name not in url.query},
        }

    def fault(self, error: BaseException) -> Fault:
        if state := _state(error):
            outage = state.startswith(_OUTAGE_CLASSES)
            return _STATES.get(state, Fault.OUTAGE if outage else Fault.OTHER)
        # Errors while connecting carry no SQLSTATE.
        if type(error).__name__ not in ("OperationalError", "InterfaceError", "ConnectionTimeout"):
            return Fault.OTHER
        return Fault.NO_LOGIN if any(one in str(error) for one in _REFUSALS) else Fault.OUTAGE

    def broken_constraint(self, error: BaseException) -> Constraint | None:
        return _BROKEN.get(_state(error))

    def describe(self, connection: Connection) -> tuple[str | None, str | None]:
        return connection.exec_driver_sql(_DESCRIPTION).scalar(), None

    def indexes(self, connection: Connection, table: TableClause) -> Indexes:
        name = connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")
        found = connection.exec_driver_sql(_INDEXES, {"table": name})
        return [(columns, is_unique) for columns, is_unique in found]

    def reader(
        self, connection: Connection, query: Select[Any], table: TableClause | None
    ) -> Reader:
        from etlmanage.servers.postgresql.reads import PostgresReader

        return PostgresReader(connection, query, table)

    def session_zone(self, connection: Connection, owner: str) -> Zone:
        from etlmanage.servers.postgresql.types import session_zone

        return session_zone(connection, owner)

    def prepare(self, connection: Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if getattr(driver, "prepare_threshold", None) is not None:
            # A pooler makes up the pid of its greeting, and loses prepared statements.
            if driver.execute("SELECT pg_backend_pid()").fetchone()[0] != driver.info.backend_pid:
                driver.prepare_threshold = None
            driver.rollback()

    def begin(self, connection: Connection, *, write: bool) -> None:
        if write:
            joined = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", *BOUNDS)
            connection.exec_driver_sql(";".join(BEGIN if begin_by_hand(connection) else joined))

    def release(self, connection: Connection, *, borrowed: bool, was_open: bool) -> None:
        if borrowed:  # the script may roll back at any time
            connection.info[PLANS] = None
        elif was_open and (plans := connection.info.get(PLANS)):
            plans.may_be_gone = True
        if connection.info.pop(BEGAN, False):
            driver: Any = connection.connection.driver_connection
            driver.autocommit = False

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        self.begin(connection, write=True)
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        yield
        connection.commit()

    def insert_if_absent(self, table: Table) -> Insert:
        from sqlalchemy.dialects.postgresql import insert

        return insert(table).on_conflict_do_nothing()

    def probe(self, connection: Connection) -> Probe:
        from etlmanage.servers.postgresql.source import ServerProbe

        return ServerProbe(connection)

    def time_between(self) -> str:
        return within("{column}", "any")


def _state(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


server = PostgreSQL()
