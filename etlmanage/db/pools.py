"""Connections from the user's own engine, without waiting for those that etlmanage itself holds."""

from __future__ import annotations

import threading
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, Pool, QueuePool

_held: WeakKeyDictionary[Pool, WeakSet[Connection]] = WeakKeyDictionary()
_connecting: WeakKeyDictionary[Pool, threading.Lock] = WeakKeyDictionary()


def borrow(engine: Engine, kind: type[Connection]) -> Connection:
    """From the pool or, once etlmanage holds as many as that keeps, from outside it.

    A worker needs a connection to the source and one to the target. If many workers each held one
    of a full pool and waited for the other, none would go on.
    """
    pool = engine.pool
    if not isinstance(pool, QueuePool) or not pool.size():
        return kind(engine)
    with _connecting.setdefault(pool, threading.Lock()):
        held = _held.setdefault(pool, WeakSet())
        if sum(not one.closed for one in held) < pool.size():
            connection = kind(engine)
            held.add(connection)
            return connection
    connection = kind(engine, pool.recreate().connect())
    connection.info["etlmanage.unpooled"] = True
    return connection


def forget() -> None:
    """In a forked child, where the threads that held the locks are gone."""
    _held.clear()
    _connecting.clear()
