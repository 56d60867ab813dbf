"""A query's rows one by one, alike on all drivers. Dates and times come as the server's text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from decimal import Decimal
from importlib import import_module
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.mariadb import type_codes

Rows = Iterator[Sequence[Any]]

_NUMBER_DECODERS: dict[int, Callable[[Any], Any]] = {
    **dict.fromkeys(type_codes.INTEGERS, int),
    type_codes.YEAR: int,
    type_codes.FLOAT: float,
    type_codes.DOUBLE: float,
    type_codes.DECIMAL: lambda digits: Decimal(digits.decode()),
}
_BINARY_CHARSET = 63


def streamed(connection: sa.Connection, query: sa.Select[Any]) -> AbstractContextManager[Rows]:
    """Run the query, and give its rows as they arrive. The connection can do nothing else then."""
    sql, parameters = _sql_for_driver(connection, query)
    if connection.dialect.driver == "mysqlconnector":
        return _streamed_by_connector(connection, sql, parameters)
    return _streamed_by_sscursor(connection, sql, parameters)


def _sql_for_driver(connection: sa.Connection, query: sa.Select[Any]) -> tuple[str, Any]:
    """Return the SQL and parameters that SQLAlchemy would send, without running the query."""
    statements: list[tuple[str, Any]] = []

    def hold_back(
        _connection: object, _cursor: object, sql: str, parameters: Any, *_: object
    ) -> tuple[str, Any]:
        statements.append((sql, parameters))
        return "DO 0", ()

    sa.event.listen(connection, "before_cursor_execute", hold_back, retval=True)
    try:
        connection.execute(query, execution_options={"stream_results": False}).close()
    finally:
        sa.event.remove(connection, "before_cursor_execute", hold_back)
    return statements[-1]


@contextmanager
def _invalidating_on_error(connection: sa.Connection) -> Iterator[None]:
    try:
        yield
    except Exception:  # each driver fails in its own way once the connection is lost
        connection.invalidate()


# PyMySQL and mysqlclient


@contextmanager
def _streamed_by_sscursor(connection: sa.Connection, sql: str, parameters: Any) -> Iterator[Rows]:
    driver: Any = connection.connection.driver_connection
    package = connection.dialect.loaded_dbapi.__name__
    cursor = driver.cursor(import_module(f"{package}.cursors").SSCursor)
    try:
        with _times_as_text(driver):
            cursor.execute(sql, parameters)
        yield iter(cursor.fetchone, None)
    except (KeyboardInterrupt, SystemExit):
        connection.invalidate()  # closing the cursor would first read all the rows that are left
        raise
    finally:
        with _invalidating_on_error(connection):
            cursor.close()
        # PyMySQL would try again when its result is freed, and print a traceback.
        if connection.invalidated and (result := getattr(driver, "_result", None)):
            result.unbuffered_active = False


@contextmanager
def _times_as_text(driver: Any) -> Iterator[None]:
    """Keep times as text in a result that begins in this block. Its decoders are chosen then."""
    attribute = "decoders" if hasattr(driver, "decoders") else "converter"
    usual_decoders = getattr(driver, attribute)
    setattr(driver, attribute, {**usual_decoders, **dict.fromkeys(type_codes.TIMES, str)})
    try:
        yield
    finally:
        setattr(driver, attribute, usual_decoders)


# mysql-connector, which decodes all values or none


@contextmanager
def _streamed_by_connector(connection: sa.Connection, sql: str, parameters: Any) -> Iterator[Rows]:
    driver: Any = connection.connection.driver_connection
    cursor = driver.cursor(buffered=False, raw=True)
    try:
        cursor.execute(sql, parameters)
        yield _decoded_rows(cursor)
    finally:
        with _invalidating_on_error(connection):
            driver.consume_results()
            cursor.close()


def _decoded_rows(cursor: Any) -> Rows:
    decoders = [_decoder(code=column[1], charset=column[8]) for column in cursor.description]
    for row in iter(cursor.fetchone, None):
        pairs = zip(decoders, row, strict=True)
        yield [None if value is None else decode(value) for decode, value in pairs]


def _decoder(*, code: int, charset: int) -> Callable[[Any], Any]:
    if code in _NUMBER_DECODERS:
        return _NUMBER_DECODERS[code]
    is_always_text = code in type_codes.TIMES or code == type_codes.JSON
    if charset == _BINARY_CHARSET and not is_always_text:
        return bytes
    return lambda raw: raw.decode()
