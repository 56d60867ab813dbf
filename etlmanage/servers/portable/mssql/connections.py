"""The lock timeout of a SQL Server connection, which outlasts a transaction."""

from __future__ import annotations

import sqlalchemy as sa

_LOCK_TIMEOUT = "etlmanage.wait"
"""The key in `connection.info` of the timeout that is in effect."""


def set_lock_timeout(connection: sa.Connection, seconds: float | None) -> None:
    """Bound each wait for a lock by so many seconds, or with None remove the bound."""
    if connection.info.get(_LOCK_TIMEOUT) != seconds:
        milliseconds = int(seconds * 1000) if seconds else -1  # -1 is no limit
        connection.exec_driver_sql(f"SET LOCK_TIMEOUT {milliseconds}")
        connection.info[_LOCK_TIMEOUT] = seconds
