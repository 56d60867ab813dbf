"""One background thread for each control database, which tends this process's live runs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet, ref

from etlmanage.db import Database
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, run_ledger
from etlmanage.ledger.runs.run_ledger import RunLedger

POLL = 1.0
"""Seconds between looks for a stop request, unless the lease is short."""

log = logging.getLogger("etlmanage")

_lock = threading.Lock()
_tended: WeakSet[Database] = WeakSet()
_hurry = threading.Event()


def tend(ledger: RunLedger) -> None:
    """Until its end is on record."""
    with _lock:
        if ledger.database not in _tended:
            _tended.add(ledger.database)
            # The thread outlasts the last run by a pause, and must not keep the connections open.
            arguments = [ref(ledger.database)]
            name = "etlmanage-heartbeat"
            threading.Thread(target=_beat_on, args=arguments, name=name, daemon=True).start()
    if ledger.lease < 4 * POLL:
        _hurry.set()


def forget() -> None:
    """In a forked child, which has none of the threads."""
    global _lock, _hurry
    _lock, _hurry = threading.Lock(), threading.Event()
    _tended.clear()


def _beat_on(database: ref[Database]) -> None:
    pause: float | None = POLL
    while pause:
        if _hurry.wait(pause):
            _hurry.clear()
        pause = _beat(database())


def _beat(database: Database | None) -> float | None:
    """Returns the next pause; None once no run is left."""
    if database is None:
        return None
    with _lock:
        runs = [one for one in list(run_ledger.live.values()) if one.database is database]
        if not runs:
            _tended.discard(database)
            return None
    with _surviving():
        orders = Ledger(database, 0.5).read(instances.orders, [one.id for one in runs])
        for one in runs:
            with _surviving():
                one.beat(orders.get(one.guid))
    return min(POLL, *(one.lease / 4 for one in runs))


@contextmanager
def _surviving() -> Iterator[None]:
    """Whatever fails, the thread must live: without it, every lease here would run out."""
    try:
        yield
    except Exception as error:
        log.debug("The heartbeat will try again: %s", error)
