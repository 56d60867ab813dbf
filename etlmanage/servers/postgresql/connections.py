"""How etlmanage's own short transactions begin on a PostgreSQL connection."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection

from etlmanage.servers.base import IDLE_LIMIT, LOCK_WAIT

_SETTINGS = (
    f"SET LOCAL lock_timeout = '{LOCK_WAIT}s'",
    f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_LIMIT}s'",
    "SET LOCAL DateStyle = ISO",  # psycopg reads an instant in no other
)
BEGIN = ("BEGIN ISOLATION LEVEL READ COMMITTED", *_SETTINGS)
"""The statements that begin a transaction, after `take_over_begin` has succeeded."""
AFTER_DRIVERS_BEGIN = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", *_SETTINGS)
"""The statements that give the same settings to a transaction which the driver begins."""

SNAPSHOT_NAME = "etlmanage snapshot"
"""The `application_name` of a session while it is in a mirror's read-only transaction."""

BEGINS_BY_HAND = "etlmanage.began"
"""A key that is in `connection.info` while the driver sends no BEGIN of its own."""


def take_over_begin(connection: Connection) -> bool:
    """Keep psycopg from spending a round trip on its own BEGIN. Returns whether that worked."""
    driver: Any = connection.connection.driver_connection
    if not hasattr(driver, "pgconn"):  # another driver
        return False
    if driver.pgconn.transaction_status:  # a listener of the user's engine has begun one
        return False
    driver.autocommit = True
    connection.info[BEGINS_BY_HAND] = True
    return True


def hand_back_begin(connection: Connection) -> None:
    """Undo `take_over_begin`, if that is in effect."""
    if connection.info.pop(BEGINS_BY_HAND, False):
        driver: Any = connection.connection.driver_connection
        driver.autocommit = False
