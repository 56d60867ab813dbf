"""PostgreSQL as the control database: several statements go in one message."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any

from sqlalchemy import Connection, Table

from etlmanage.servers.control import Answer, ControlPart, Sql, Unchanged
from etlmanage.servers.postgresql.connections import BEGIN, BEGINS_BY_HAND, take_over_begin

PREPARED_STATEMENTS = "etlmanage.plans"
"""The key of a connection's `PreparedStatements` in its `info`. None there means: prepare none."""

# If no row is changed, this divides by zero. That error keeps the rest of the message, and so its
# COMMIT, from being carried out.
_MUST_CHANGE = "WITH changed AS ({} RETURNING 1) SELECT 1 / count(*) FROM changed"
_DIVISION_BY_ZERO = "22012"


class PreparedStatements:
    """The statements that a session has prepared, since planning takes longer than running them.

    psycopg prepares none that share a message, and may drop all after a rollback.
    """

    _numbers = count()

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """The name of each prepared statement, by its text."""
        self._uses = Counter[str]()
        self.may_be_gone = False
        """Set after a rollback, so that the server is asked which of them it still has."""

    def text_to_send(self, cursor: Any, text: str, parameter_names: Sequence[str]) -> str:
        """Return an EXECUTE in place of a statement that is used often, and otherwise its text."""
        if self.may_be_gone:
            self._forget_dropped(cursor)
        if text not in self._names:
            self._uses[text] += 1
            threshold = cursor.connection.prepare_threshold  # None behind a pooler
            if threshold is None or self._uses[text] <= threshold:
                return text
            self._prepare(cursor, text, parameter_names)
        placeholders = ", ".join([f"%({name})s" for name in parameter_names])
        return f"EXECUTE {self._names[text]} ({placeholders})"

    def _prepare(self, cursor: Any, text: str, parameter_names: Sequence[str]) -> None:
        name = f"etlmanage_{next(self._numbers)}"
        numbered = {parameter: f"${place}" for place, parameter in enumerate(parameter_names, 1)}
        cursor.execute(f"PREPARE {name} AS {text % numbered}")
        self._names[text] = name

    def _forget_dropped(self, cursor: Any) -> None:
        if self._names:
            rows = cursor.execute("SELECT name FROM pg_prepared_statements")
            remaining = {name for (name,) in rows}
            self._names = {text: name for text, name in self._names.items() if name in remaining}
        self.may_be_gone = False


class PostgresControlPart(ControlPart):
    """Sends batches with psycopg, and draws ids from a sequence."""

    # The planner expects far too many rows of a recursion, and would spend seconds compiling it.
    large_query_setting = "SET LOCAL jit = off"

    def begin_batch(self, connection: Connection, *, write: bool) -> list[str] | None:
        if not take_over_begin(connection):
            return None
        # A reader needs no transaction: in one, too, each statement would see the latest commits.
        return list(BEGIN) if write else []

    def send(self, connection: Connection, statements: Sequence[Sql]) -> list[Answer]:
        """Send the statements as one text.

        A pipeline would not do: in one, no timeout would end a process that froze halfway.
        """
        pooled = connection.connection
        if BEGINS_BY_HAND not in pooled.info:
            return super().send(connection, statements)
        from psycopg import ClientCursor, Error

        cursor: Any = ClientCursor(pooled.driver_connection)  # type: ignore[arg-type]
        if PREPARED_STATEMENTS not in pooled.info:
            pooled.info[PREPARED_STATEMENTS] = PreparedStatements()
        prepared = pooled.info[PREPARED_STATEMENTS]
        try:
            texts = [_with_values(cursor, statement, prepared) for statement in statements]
            cursor.execute(";".join(texts))
        except Error as error:
            if error.sqlstate == _DIVISION_BY_ZERO:
                raise Unchanged from None
            raise
        answers = []
        for _ in statements:
            rows = cursor.fetchall() if cursor.pgresult.ntuples else ()
            answers.append(Answer(changed_rows=cursor.rowcount, rows=rows, last_id=None))
            cursor.nextset()
        return answers

    def next_id(self, counter: Table) -> str:
        return f"SELECT nextval('{_sequence_of(counter)}')"

    def last_id(self, connection: Connection, counter: Table) -> int:
        query = f"SELECT last_value - (NOT is_called)::int FROM {_sequence_of(counter)}"
        return int(connection.exec_driver_sql(query).one()[0])

    def raise_counter(self, connection: Connection, counter: Table, to: int) -> None:
        if self.last_id(connection, counter) >= to:
            return
        sequence = _sequence_of(counter)
        # setval could step back over ids that other jobs draw meanwhile; ALTER blocks them.
        connection.exec_driver_sql(f"ALTER SEQUENCE {sequence} CACHE 1")
        connection.exec_driver_sql(
            f"SELECT setval('{sequence}', greatest({int(to)}, last_value)) FROM {sequence}"
        )

    def storable(self, connection: Connection, text: str) -> str:
        driver: Any = connection.connection.driver_connection
        setting = driver.info.parameter_status
        if setting("server_encoding") == "UTF8" and setting("client_encoding") == "UTF8":
            return text
        return text.encode("ascii", "backslashreplace").decode()


def _with_values(cursor: Any, statement: Sql, prepared: PreparedStatements | None) -> str:
    """Spell a statement with its values written out, so that it can share a message."""
    text = _MUST_CHANGE.format(statement.text) if statement.must_change else statement.text
    if not statement.parameters:
        return text
    if prepared is not None:
        text = prepared.text_to_send(cursor, text, sorted(statement.parameters))
    return str(cursor.mogrify(text, statement.parameters))


def _sequence_of(counter: Table) -> str:
    return f"{counter.name}_id_seq"
