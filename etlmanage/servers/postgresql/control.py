"""PostgreSQL as the control database: several statements go in one message."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any

from sqlalchemy import Connection, Table

from etlmanage.servers.base import IDLE_LIMIT, LOCK_WAIT, Answer, Control, Sql, Unchanged

BOUNDS = (
    f"SET LOCAL lock_timeout = '{LOCK_WAIT}s'",
    f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_LIMIT}s'",
)
BEGIN = ("BEGIN ISOLATION LEVEL READ COMMITTED", *BOUNDS)
BEGAN, PLANS = "etlmanage.began", "etlmanage.plans"

# The error keeps the rest of the message, and so its COMMIT, from being carried out.
_MUST_CHANGE = "WITH changed AS ({} RETURNING 1) SELECT 1 / count(*) FROM changed"
_DIVISION_BY_ZERO = "22012"


def begin_by_hand(connection: Connection) -> bool:
    """Keep psycopg from spending a round trip on a BEGIN of its own. False for another driver."""
    driver: Any = connection.connection.driver_connection
    if not hasattr(driver, "pgconn") or driver.pgconn.transaction_status:
        return False  # or a listener of the user's engine has begun it
    driver.autocommit = connection.info[BEGAN] = True
    return True


class Plans:
    """The statements that a session has prepared, since planning takes longer than running them.

    psycopg prepares none that share a message, and may drop all after a rollback.
    """

    _numbers = count()

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._uses = Counter[str]()
        self.may_be_gone = False

    def call(self, cursor: Any, text: str, parameters: Sequence[str]) -> str:
        """What to send for that statement."""
        if self.may_be_gone and self._names:
            left = {name for (name,) in cursor.execute("SELECT name FROM pg_prepared_statements")}
            self._names = {text: name for text, name in self._names.items() if name in left}
        self.may_be_gone = False
        if text not in self._names:
            self._uses[text] += 1
            threshold = cursor.connection.prepare_threshold  # None behind a pooler
            if threshold is None or self._uses[text] <= threshold:
                return text
            name = f"etlmanage_{next(self._numbers)}"
            numbered = text % {one: f"${place}" for place, one in enumerate(parameters, 1)}
            cursor.execute(f"PREPARE {name} AS {numbered}")
            self._names[text] = name
        return f"EXECUTE {self._names[text]} (%({')s, %('.join(parameters)})s)"


class ServerControl(Control):
    def begin_batch(self, connection: Connection, *, write: bool) -> list[str] | None:
        # A reader needs no transaction: in one, too, each statement would see the latest commits.
        return list(BEGIN * write) if begin_by_hand(connection) else None

    def send(self, connection: Connection, statements: Sequence[Sql]) -> list[Answer]:
        """Not in a pipeline, where no timeout would end a process that froze halfway."""
        pooled = connection.connection
        if BEGAN not in pooled.info:
            return super().send(connection, statements)
        from psycopg import ClientCursor, Error

        cursor: Any = ClientCursor(pooled.driver_connection)  # type: ignore[arg-type]
        plans = (
            pooled.info[PLANS] if PLANS in pooled.info else pooled.info.setdefault(PLANS, Plans())
        )

        def spelled(sql: Sql) -> str:
            text = _MUST_CHANGE.format(sql.text) if sql.must_change else sql.text
            if not sql.parameters:
                return text
            text = plans.call(cursor, text, sorted(sql.parameters)) if plans else text
            return str(cursor.mogrify(text, sql.parameters))

        try:
            cursor.execute(";".join(map(spelled, statements)))
        except Error as error:
            if error.sqlstate == _DIVISION_BY_ZERO:
                raise Unchanged from None
            raise
        answers = []
        for _ in statements:
            rows = cursor.fetchall() if cursor.pgresult.ntuples else ()
            answers.append(Answer(cursor.rowcount, rows, None))
            cursor.nextset()
        return answers

    def next_id(self, counter: Table) -> str:
        return f"SELECT nextval('{counter.name}_id_seq')"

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

    def storable(self, connection: Connection, text: str) -> str:
        driver: Any = connection.connection.driver_connection
        sides = {driver.info.parameter_status(f"{side}_encoding") for side in ("server", "client")}
        return text if sides == {"UTF8"} else text.encode("ascii", "backslashreplace").decode()
