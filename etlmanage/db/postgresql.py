"""PostgreSQL. Nothing here outlives a transaction, so it works behind a transaction pooler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL, Connection, Insert, Table

from etlmanage.db.server import IDLE_LIMIT, LOCK_WAIT, OWNED, Fault, Server

_SCHEMA_LOCK = 0x65746C6D  # "etlm"
_STATES = {
    "55P03": Fault.LOCKED,
    "40001": Fault.CONFLICT,
    "40P01": Fault.CONFLICT,
    "42P01": Fault.NO_TABLE,
    "25P03": Fault.OUTAGE,  # ended for idling in a transaction
}
_OUTAGE_CLASSES = ("08", "53", "57P", "58")
_REFUSALS = ("authentication failed", "does not exist", "no password", "pg_hba.conf")

_BOUNDS = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
    f"SET LOCAL lock_timeout = '{LOCK_WAIT}s';"
    f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_LIMIT}s'"
)

# A WITH HOLD cursor is evaluated at COMMIT, and this one fails then. So no commit can pass, however
# it is sent, until `commit_load` has closed the cursor; and closing fails in any other transaction.
_GUARD = (
    "DECLARE etlmanage_guard CURSOR WITH HOLD FOR "
    f"SELECT ('{OWNED}' || substr(random()::text, 1, 0))::int"
)


class PostgreSQL(Server):
    name = "postgresql"
    driver = "postgresql+psycopg"
    can_control = can_target = True
    row_address = ("tableoid", "ctid")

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
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if state:
            outage = state.startswith(_OUTAGE_CLASSES)
            return _STATES.get(state, Fault.OUTAGE if outage else Fault.OTHER)
        # Errors while connecting carry no SQLSTATE.
        lost = type(error).__name__ in ("OperationalError", "InterfaceError", "ConnectionTimeout")
        return Fault.OUTAGE if lost and not any(r in str(error) for r in _REFUSALS) else Fault.OTHER

    def prepare(self, connection: Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if getattr(driver, "prepare_threshold", None) is not None:
            # A pooler makes up the pid of its greeting, and loses prepared statements.
            if driver.execute("SELECT pg_backend_pid()").fetchone()[0] != driver.info.backend_pid:
                driver.prepare_threshold = None
            driver.rollback()

    def begin_control(self, connection: Connection, *, write: bool) -> None:
        driver: Any = connection.connection.driver_connection
        if write and hasattr(driver, "pgconn") and not driver.pgconn.transaction_status:
            driver.autocommit = True  # or psycopg spends a round trip on a BEGIN of its own
            connection.info["etlmanage.began"] = True
            driver.execute(f"BEGIN; {_BOUNDS}", prepare=False)
        elif write:
            connection.exec_driver_sql(_BOUNDS)

    def release(self, connection: Connection, *, borrowed: bool) -> None:
        if connection.info.pop("etlmanage.began", False):
            driver: Any = connection.connection.driver_connection
            driver.autocommit = False

    @contextmanager
    def schema_lock(self, connection: Connection, *, control: bool) -> Iterator[None]:
        self.begin_control(connection, write=True)
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        yield
        connection.commit()

    def next_id(self, connection: Connection, counter: Table) -> int:
        return int(connection.exec_driver_sql(f"SELECT nextval('{counter.name}_id_seq')").one()[0])

    def last_id(self, connection: Connection, counter: Table) -> int:
        found = f"SELECT last_value - (NOT is_called)::int FROM {counter.name}_id_seq"
        return int(connection.exec_driver_sql(found).one()[0])

    def raise_counter(self, connection: Connection, counter: Table, to: int) -> None:
        # setval could step back over ids that other jobs draw meanwhile; ALTER blocks them.
        sequence = f"{counter.name}_id_seq"
        if self.last_id(connection, counter) < to:
            connection.exec_driver_sql(f"ALTER SEQUENCE {sequence} CACHE 1")
            connection.exec_driver_sql(
                f"SELECT setval('{sequence}', greatest({int(to)}, last_value)) FROM {sequence}"
            )

    def insert_if_absent(self, table: Table) -> Insert:
        from sqlalchemy.dialects.postgresql import insert

        return insert(table).on_conflict_do_nothing()

    def begin_load(self, connection: Connection, lock_wait: float | None) -> None:
        bound = f"SET LOCAL lock_timeout = {int(lock_wait * 1000)};" if lock_wait else ""
        connection.exec_driver_sql(bound + _GUARD)

    def commit_load(self, connection: Connection) -> None:
        connection.exec_driver_sql("CLOSE etlmanage_guard")
        connection.commit()

    def has_written(self, connection: Connection) -> bool:
        found = connection.exec_driver_sql("SELECT txid_current_if_assigned() IS NOT NULL")
        return bool(found.scalar())
