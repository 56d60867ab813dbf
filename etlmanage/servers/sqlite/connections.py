"""The settings of a SQLite connection, and beginning a transaction on it."""

from __future__ import annotations

import sqlite3

from sqlalchemy import Connection

from etlmanage.servers.base import LOCK_WAIT

# Keys in `connection.info`.
_LOCK_WAIT_IN_EFFECT = "etlmanage.wait"
_IS_SET_UP = "etlmanage.control"
OWES_AUTOCOMMIT = "etlmanage.autocommit"
"""Set if the driver must go back to autocommit when the connection is released."""


def driver_of(connection: Connection) -> sqlite3.Connection:
    return connection.connection.driver_connection  # type: ignore[return-value]


def set_lock_wait(connection: Connection, seconds: float) -> None:
    if connection.info.get(_LOCK_WAIT_IN_EFFECT) != seconds:
        driver_of(connection).execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")
        connection.info[_LOCK_WAIT_IN_EFFECT] = seconds


def execute_outside_transaction(connection: Connection, statement: str) -> None:
    """Run a BEGIN or a PRAGMA that needs the connection to be in no transaction."""
    driver = driver_of(connection)
    if driver.in_transaction:  # a user's engine may emit its own, deferred BEGIN
        driver.execute("ROLLBACK")
    driver.execute(statement)


def set_up_once(connection: Connection) -> None:
    """Make the settings for etlmanage's own short transactions, unless they have been made."""
    if connection.info.get(_IS_SET_UP):
        return
    set_lock_wait(connection, LOCK_WAIT)
    execute_outside_transaction(connection, "PRAGMA foreign_keys = ON")
    driver_of(connection).execute("PRAGMA synchronous = FULL")  # some builds default to less
    connection.info[_IS_SET_UP] = True
