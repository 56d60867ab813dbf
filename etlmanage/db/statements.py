"""The statements that every run sends to the control database, and how they share round trips."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Dialect, Engine, PoolProxiedConnection
from sqlalchemy.exc import DBAPIError

from etlmanage.servers import server_of
from etlmanage.servers.base import Answer, Sql, Unchanged


class Statement:
    """Compiled once and handed straight to the driver, in a fraction of SQLAlchemy's own time.

    `build` is called on first use, so that an import pays for none.
    """

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._forms: dict[object, _Form] = {}

    def send(
        self,
        connection: Connection,
        values: Mapping[str, Any],
        or_raise: Callable[[], Exception] | None = None,
    ) -> Reply:
        """It may wait for the next statement or the commit, and then so do its errors.

        `or_raise` gives the error for when it changes no row. Nothing is committed then.
        """
        dialect = connection.dialect
        key = (type(dialect), dialect.paramstyle, *values)
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = _Form(self._build(), dialect, list(values))
        return send(connection, form.text, form.bind(values), or_raise, form.read)


class _Form:
    """A statement as one kind of driver takes it, for one set of columns."""

    def __init__(self, statement: Any, dialect: Dialect, names: list[str]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=names)
        self.text = str(compiled)
        self._order, self._defaults = compiled.positiontup, compiled.params
        types = {
            name: bind.type.dialect_impl(dialect) for bind, name in compiled.bind_names.items()
        }
        writers = ((name, kind.bind_processor(dialect)) for name, kind in types.items())
        self._writers = [(name, write) for name, write in writers if write]
        self._readers = [
            (one.key, one.type.dialect_impl(dialect).result_processor(dialect, None))
            for one in getattr(statement, "selected_columns", ())
        ]

    def bind(self, values: Mapping[str, Any]) -> object:
        given = {**self._defaults, **values}
        for name, write in self._writers:
            given[name] = write(given[name])
        return given if self._order is None else [given[name] for name in self._order]

    def read(self, row: Any) -> dict[str, Any]:
        columns = zip(self._readers, row, strict=True)
        return {name: read(value) if read else value for (name, read), value in columns}


class Reply:
    """What the server says to a statement. Asking sends it, if it is still waiting."""

    answer: Answer

    def __init__(self, connection: Connection, read: Callable[[Any], Any]) -> None:
        self._connection, self._read = connection, read

    @property
    def changed(self) -> bool:
        flush(self._connection)
        return self.answer.changed_rows > 0

    @property
    def rows(self) -> list[Any]:
        flush(self._connection)
        return [self._read(row) for row in self.answer.rows]

    @property
    def new_id(self) -> int:
        flush(self._connection)
        return int(self.answer.rows[0][0] if self.answer.rows else self.answer.last_id)


class _Waiting(NamedTuple):
    sql: Sql
    reply: Reply | None = None
    or_raise: Callable[[], Exception] | None = None


class Batching(Connection):
    """One transaction. Where the server allows, statements wait to be sent in one message."""

    def __init__(self, engine: Engine, connection: PoolProxiedConnection | None = None) -> None:
        super().__init__(engine, connection)
        self.waiting: list[_Waiting] | None = None
        self._is_writing = False

    def start(self, *, write: bool) -> None:
        server = server_of(self)
        self._is_writing = write
        if (opening := server.control.begin_batch(self, write=write)) is None:
            server.begin(self, write=write)
        else:
            self.waiting = [_Waiting(Sql(text)) for text in opening]

    def finish(self) -> None:
        if self.waiting is not None and self._is_writing:
            self.waiting.append(_Waiting(Sql("COMMIT")))
            flush(self)
        self.commit()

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
    or_raise: Callable[[], Exception] | None = None,
    read: Callable[[Any], Any] = tuple,
) -> Reply:
    reply = Reply(connection, read)
    new = _Waiting(Sql(text, parameters, or_raise is not None), reply, or_raise)
    if isinstance(connection, Batching) and connection.waiting is not None:
        if or_raise and any(one.or_raise for one in connection.waiting):
            flush(connection)  # the server would not say which of the two has failed
        connection.waiting.append(new)
    else:
        _exchange(connection, [new])
    return reply


def flush(connection: Connection) -> None:
    """Send what waits, and raise its errors."""
    if isinstance(connection, Batching) and connection.waiting:
        waiting, connection.waiting = connection.waiting, []
        _exchange(connection, waiting)


def _exchange(connection: Connection, waiting: list[_Waiting]) -> None:
    """With errors as SQLAlchemy would raise them."""
    driver, dialect = connection.connection.dbapi_connection, connection.dialect
    if not connection.in_transaction():
        connection.begin()
    try:
        answers = server_of(connection).control.send(connection, [one.sql for one in waiting])
    except Unchanged:
        raise next(one.or_raise() for one in waiting if one.or_raise) from None
    except dialect.loaded_dbapi.Error as error:
        if is_lost := dialect.is_disconnect(error, driver, None):
            connection.invalidate()
        base = dialect.loaded_dbapi.Error
        raise DBAPIError.instance(
            None, None, error, base, connection_invalidated=is_lost, dialect=dialect
        ) from error
    except BaseException:  # a stop may have cut an answer in half
        connection.invalidate()
        raise
    for one, answer in zip(waiting, answers, strict=True):
        if one.reply:
            one.reply.answer = answer
