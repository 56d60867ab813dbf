"""Getting a connection without waiting for one that this process itself holds."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, Pool, QueuePool

from etlmanage.errors import Locked, UsageError
from etlmanage.servers.base import TURN_WAIT, C

UNPOOLED = "etlmanage.unpooled"
"""Set in the `info` of a connection that must be closed after use, since no pool keeps it."""

# By the pool of a user's engine.
_borrowed: WeakKeyDictionary[Pool, WeakSet[Connection]] = WeakKeyDictionary()
_borrowing_locks: WeakKeyDictionary[Pool, threading.Lock] = WeakKeyDictionary()
# By the path of an embedded target.
_turn_locks: dict[str, threading.Lock] = {}
_writing_threads: dict[str, int] = {}


def borrow(engine: Engine, kind: type[C]) -> C:
    """Connect through a user's engine.

    Once etlmanage holds as many connections as the pool keeps, it opens further ones outside the
    pool. A worker needs a connection to the source and one to the target. If many workers each held
    one of a full pool and waited for the other, none would go on.
    """
    pool = engine.pool
    if not isinstance(pool, QueuePool) or not pool.size():
        return kind(engine)
    with _borrowing_locks.setdefault(pool, threading.Lock()):
        borrowed = _borrowed.setdefault(pool, WeakSet())
        still_open = [connection for connection in borrowed if not connection.closed]
        if len(still_open) < pool.size():
            connection = kind(engine)
            borrowed.add(connection)
            return connection
    connection = kind(engine, pool.recreate().connect())
    connection.info[UNPOOLED] = True
    return connection


@contextmanager
def turn_at(path: str, name: str) -> Iterator[None]:
    """Be this process's one writer to an embedded target. Other threads queue, and do not poll."""
    if _writing_threads.get(path) == threading.get_ident():
        raise UsageError(
            f"This thread has work open in {name}, which allows one writer at a time, so it would "
            "wait for itself. Finish that increment first, or pass atomic=True."
        )
    lock = _turn_locks.setdefault(path, threading.Lock())
    if not lock.acquire(timeout=TURN_WAIT):
        raise Locked(
            f"Another thread has been writing to {name} for {TURN_WAIT} s, and it allows one "
            "writer at a time. Use smaller increments, or fewer workers."
        )
    _writing_threads[path] = threading.get_ident()
    try:
        yield
    finally:
        _writing_threads.pop(path, None)
        lock.release()


def forget() -> None:
    """Drop all locks and counts. For a forked child, where the threads that held them are gone."""
    _borrowed.clear()
    _borrowing_locks.clear()
    _turn_locks.clear()
    _writing_threads.clear()
