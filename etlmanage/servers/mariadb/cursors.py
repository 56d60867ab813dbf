"""A query's rows one by one, alike on all drivers. Dates and times come as the server's text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from importlib import import_module
from typing import Any

import sqlalchemy as sa

# The protocol's codes for types.
INTEGERS = (1, 2, 3, 8, 9, 13)
FLOAT, DOUBLE, TIMESTAMP, DATE, TIME, DATETIME = 4, 5, 7, 10, 11, 12
BIT, JSON, DECIMAL, CHAR = 16, 245, 246, 254

_TIMES = (TIMESTAMP, DATE, TIME, DATETIME)
_NUMBERS: dict[int, Callable[[Any], Any]] = {
    **dict.fromkeys(INTEGERS, int),
    **dict.fromkeys((FLOAT, DOUBLE), float),
    DECIMAL: lambda digits: Decimal(digits.decode()),
}
_BINARY_CHARSET = 63

Rows = Iterator[Sequence[Any]]


@contextmanager
def streamed(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[Rows]:
    """The connection can do nothing else meanwhile."""
    sql, parameters = _as_sent(connection, query)
    driver: Any = connection.connection.driver_connection
    is_connector = connection.dialect.driver == "mysqlconnector"
    if is_connector:
        cursor = driver.cursor(buffered=False, raw=True)
    else:
        package = connection.dialect.loaded_dbapi.__name__
        cursor = driver.cursor(import_module(f"{package}.cursors").SSCursor)
    try:
        if is_connector:
            cursor.execute(sql, parameters)
            yield _decoded(cursor)
        else:
            with _times_as_text(driver):
                cursor.execute(sql, parameters)
            yield iter(cursor.fetchone, None)
    finally:
        try:
            if is_connector:
                driver.consume_results()
            cursor.close()
        except Exception:  # each driver fails in its own way once the connection is lost
            connection.invalidate()


def _as_sent(connection: sa.Connection, query: sa.Select[Any]) -> tuple[str, Any]:
    """Its SQL and parameters for the driver. It is not run."""
    sent: list[Any] = []

    def hold_back(_: object, __: object, sql: str, parameters: Any, *___: object) -> Any:
        sent[:] = sql, parameters
        return "DO 0", ()

    sa.event.listen(connection, "before_cursor_execute", hold_back, retval=True)
    try:
        connection.execute(query, execution_options={"stream_results": False}).close()
    finally:
        sa.event.remove(connection, "before_cursor_execute", hold_back)
    return sent[0], sent[1]


@contextmanager
def _times_as_text(driver: Any) -> Iterator[None]:
    """PyMySQL and mysqlclient choose their converters when a result begins."""
    name = "decoders" if hasattr(driver, "decoders") else "converter"
    usual = getattr(driver, name)
    setattr(driver, name, {**usual, **dict.fromkeys(_TIMES, str)})
    try:
        yield
    finally:
        setattr(driver, name, usual)


def _decoded(cursor: Any) -> Rows:
    """mysql-connector converts all values or none."""
    decoders = [_decoder(code=column[1], charset=column[8]) for column in cursor.description]
    for row in iter(cursor.fetchone, None):
        pairs = zip(decoders, row, strict=True)
        yield [None if value is None else decode(value) for decode, value in pairs]


def _decoder(code: int, charset: int) -> Callable[[Any], Any]:
    if code in _NUMBERS:
        return _NUMBERS[code]
    if charset == _BINARY_CHARSET and code not in (*_TIMES, JSON):
        return bytes
    return lambda text: text.decode()
