"""Getting a connection without waiting for one that this process itself holds."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine, Pool, QueuePool

from etlmanage.errors import Locked, UsageError
from etlmanage.servers.base import TURN_WAIT, C

_turns: dict[str, threading.Lock] = {}
_holders: dict[str, int] = {}
_held: WeakKeyDictionary[Pool, WeakSet[Connection]] = WeakKeyDictionary()
_connecting: WeakKeyDictionary[Pool, threading.Lock] = WeakKeyDictionary()


def borrow(engine: Engine, kind: type[C]) -> C:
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


@contextmanager
def turn_at(path: str, name: str) -> Iterator[None]:
    """Threads of one process queue here for an embedded target, instead of polling its file."""
    if _holders.get(path) == threading.get_ident():
        raise UsageError(
            f"This thread has work open in {name}, which allows one writer at a time, so it would "
            "wait for itself. Finish that increment first, or pass atomic=True."
        )
    if not (lock := _turns.setdefault(path, threading.Lock())).acquire(timeout=TURN_WAIT):
        raise Locked(
            f"Another thread has been writing to {name} for {TURN_WAIT} s, and it allows one "
            "writer at a time. Use smaller increments, or fewer workers."
        )
    _holders[path] = threading.get_ident()
    try:
        yield
    finally:
        _holders.pop(path, None)
        lock.release()


def forget() -> None:
    """In a forked child, where the threads that held the locks are gone."""
    for known in (_held, _connecting, _turns, _holders):
        known.clear()
