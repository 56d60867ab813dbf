"""What the control database alone hands out: ids, the time, and its own identity."""

from __future__ import annotations

from datetime import datetime

from sqlalchemy import Connection, select

from etlmanage.db.statements import send
from etlmanage.db.types import now
from etlmanage.ledger.schema.tables import control, counter
from etlmanage.servers import server_of

_CLOCK = select(now())
_GUID = select(control.c.guid)


def next_id(connection: Connection) -> int:
    """An id for an instance or an increment, or an epoch: higher than all before it."""
    statement = server_of(connection).control.next_id(counter)
    return send(connection, statement).new_id


def last_id(connection: Connection) -> int:
    return server_of(connection).control.last_id(connection, counter)


def raise_counter(connection: Connection, to: int) -> None:
    """Make every later id greater than `to`."""
    server_of(connection).control.raise_counter(connection, counter, to)


def clock(connection: Connection) -> datetime:
    return connection.execute(_CLOCK).scalar_one()


def control_guid(connection: Connection) -> str:
    return str(connection.execute(_GUID).scalar_one())
