"""The statements that every run sends to the control database, and how they share round trips."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import Connection, Dialect, Engine, PoolProxiedConnection, Select
from sqlalchemy.exc import DBAPIError

from etlmanage.model.frozen import frozen
from etlmanage.servers import server_of
from etlmanage.servers.control import Answer, Sql, Unchanged


class Statement:
    """A statement that is compiled once, and handed straight to the driver.

    That takes a fraction of SQLAlchemy's own time. `build` is called on first use, so that an
    import pays for none.
    """

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._compiled: dict[object, _Compiled] = {}

    def send(
        self,
        connection: Connection,
        values: Mapping[str, Any],
        or_raise: Callable[[], Exception] | None = None,
    ) -> Reply:
        """Send it with these values. It may wait for the next one or the commit, as may its errors.

        `or_raise` gives the error for when it changes no row. Nothing is committed then.
        """
        dialect = connection.dialect
        key = (type(dialect), dialect.paramstyle, *values)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = _Compiled(self._build(), dialect, list(values))
            self._compiled[key] = compiled
        parameters = compiled.parameters(values)
        return send(
            connection, compiled.text, parameters, or_raise=or_raise, read_row=compiled.read_row
        )


class _Compiled:
    """A statement as one kind of driver takes it, for one set of columns."""

    def __init__(self, statement: Any, dialect: Dialect, names: list[str]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=names)
        self.text = str(compiled)
        self._defaults = compiled.params
        self._positions = compiled.positiontup  # None if the driver takes parameters by name

        self._to_driver: dict[str, Callable[[Any], Any]] = {}
        types = {name: parameter.type for parameter, name in compiled.bind_names.items()}
        for name, kind in types.items():
            if convert := kind.dialect_impl(dialect).bind_processor(dialect):
                self._to_driver[name] = convert

        self.read_row = _row_reader(statement, dialect)

    def parameters(self, values: Mapping[str, Any]) -> object:
        by_name = {**self._defaults, **values}
        for name, convert in self._to_driver.items():
            by_name[name] = convert(by_name[name])
        if self._positions is None:
            return by_name
        return [by_name[name] for name in self._positions]


def _row_reader(statement: Any, dialect: Dialect) -> Callable[[Any], dict[str, Any]]:
    """The function that turns a driver's row of this statement into values by name."""
    from_driver = [
        (column.key, column.type.dialect_impl(dialect).result_processor(dialect, None))
        for column in getattr(statement, "selected_columns", ())
    ]

    def read_row(row: Any) -> dict[str, Any]:
        columns = zip(from_driver, row, strict=True)
        return {name: convert(value) if convert else value for (name, convert), value in columns}

    return read_row


class Reply:
    """The server's answer to a statement. Reading it sends the statement, if that still waits."""

    answer: Answer
    """Set once the statement has been sent."""

    def __init__(self, connection: Connection, read_row: Callable[[Any], Any]) -> None:
        self._connection = connection
        self._read_row = read_row

    @property
    def changed(self) -> bool:
        flush(self._connection)
        return self.answer.changed_rows > 0

    @property
    def rows(self) -> list[Any]:
        flush(self._connection)
        return [self._read_row(row) for row in self.answer.rows]

    @property
    def new_id(self) -> int:
        """The id that the statement has selected, or else that of the row that it has inserted."""
        flush(self._connection)
        if self.answer.rows:
            return int(self.answer.rows[0][0])
        return int(self.answer.last_id)


@frozen
class _Unsent:
    sql: Sql
    reply: Reply | None = None
    or_raise: Callable[[], Exception] | None = None


class Batching(Connection):
    """One transaction. Where the server allows, statements wait to be sent in one message."""

    def __init__(self, engine: Engine, connection: PoolProxiedConnection | None = None) -> None:
        super().__init__(engine, connection)
        self.waiting: list[_Unsent] | None = None
        """None where each statement is sent at once."""
        self._is_writing = False

    def start(self, *, write: bool) -> None:
        server = server_of(self)
        self._is_writing = write
        opening_statements = server.control.begin_batch(self, write=write)
        if opening_statements is None:
            server.begin(self, write=write)
        else:
            self.waiting = [_Unsent(sql=Sql(text)) for text in opening_statements]

    def finish(self) -> None:
        """Commit, in one message with the statements that wait."""
        if self.waiting is not None and self._is_writing:
            self.waiting.append(_Unsent(sql=Sql("COMMIT")))
            flush(self)
        self.commit()

    # What goes through SQLAlchemy must not overtake the statements that wait.

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        flush(self)
        return super().execute(*args, **kwargs)

    def exec_driver_sql(self, *args: Any, **kwargs: Any) -> Any:
        flush(self)
        return super().exec_driver_sql(*args, **kwargs)

    def scalar(self, *args: Any, **kwargs: Any) -> Any:
        flush(self)
        return super().scalar(*args, **kwargs)


def send(
    connection: Connection,
    text: str,
    parameters: object = None,
    *,
    or_raise: Callable[[], Exception] | None = None,
    read_row: Callable[[Any], Any] = tuple,
) -> Reply:
    """Send SQL that is already as the driver takes it, or let it wait for the next message."""
    reply = Reply(connection, read_row)
    sql = Sql(text, parameters, must_change=or_raise is not None)
    unsent = _Unsent(sql=sql, reply=reply, or_raise=or_raise)
    if isinstance(connection, Batching) and connection.waiting is not None:
        if or_raise and any(earlier.or_raise for earlier in connection.waiting):
            flush(connection)  # the server would not say which of the two has failed
        connection.waiting.append(unsent)
    else:
        _exchange(connection, [unsent])
    return reply


def fetch_large_query(connection: Connection, query: Select[Any]) -> list[dict[str, Any]]:
    """Fetch the rows of a query with a large plan, under the server's settings for those."""
    setting = server_of(connection).control.large_query_setting
    if setting is None:
        return [dict(row) for row in connection.execute(query).mappings()]
    dialect = connection.dialect
    compiled = query.compile(dialect=dialect, compile_kwargs={"render_postcompile": True})
    send(connection, setting)  # in one message, so in one transaction
    read_row = _row_reader(query, dialect)
    return send(connection, str(compiled), compiled.params, read_row=read_row).rows


def flush(connection: Connection) -> None:
    """Send the statements that wait, and raise their errors."""
    if isinstance(connection, Batching) and connection.waiting:
        batch = connection.waiting
        connection.waiting = []
        _exchange(connection, batch)


def _exchange(connection: Connection, batch: list[_Unsent]) -> None:
    """Send the statements and fill in their replies. Errors are raised as SQLAlchemy would."""
    driver = connection.connection.dbapi_connection
    dialect = connection.dialect
    if not connection.in_transaction():
        connection.begin()
    try:
        answers = server_of(connection).control.send(connection, [unsent.sql for unsent in batch])
    except Unchanged:
        make_error = next(unsent.or_raise for unsent in batch if unsent.or_raise)
        raise make_error() from None
    except dialect.loaded_dbapi.Error as error:
        is_disconnected = dialect.is_disconnect(error, driver, None)
        if is_disconnected:
            connection.invalidate()
        raise DBAPIError.instance(
            statement=None,
            params=None,
            orig=error,
            dbapi_base_err=dialect.loaded_dbapi.Error,
            connection_invalidated=is_disconnected,
            dialect=dialect,
        ) from error
    except BaseException:  # a stop may have cut an answer in half
        connection.invalidate()
        raise
    for unsent, answer in zip(batch, answers, strict=True):
        if unsent.reply:
            unsent.reply.answer = answer
