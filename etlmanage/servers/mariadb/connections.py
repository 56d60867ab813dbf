"""The timeouts of a MariaDB connection, which outlast a transaction."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.servers.base import IDLE_LIMIT

_TIMEOUTS = "etlmanage.wait"
"""The key in `connection.info` of the last arguments of `set_timeouts`."""


def set_timeouts(
    connection: Connection, *, lock_wait: float | None, limit_idling: bool = False
) -> None:
    """Bound each wait for a lock by so many seconds, or with None by the server's default.

    With `limit_idling`, MariaDB also ends a transaction that idles. MySQL cannot.
    """
    wanted = (lock_wait, limit_idling)
    if connection.info.get(_TIMEOUTS, (None, False)) == wanted:
        return
    lock_timeout = max(1, int(lock_wait)) if lock_wait else "DEFAULT"
    idle_timeout = IDLE_LIMIT if limit_idling else "DEFAULT"
    connection.exec_driver_sql(
        f"SET innodb_lock_wait_timeout = {lock_timeout}, lock_wait_timeout = {lock_timeout}"
        f" /*M! , idle_transaction_timeout = {idle_timeout} */"
    )
    connection.info[_TIMEOUTS] = wanted
