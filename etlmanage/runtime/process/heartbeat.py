"""One background thread for each control database, which renews the leases of this process."""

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
"""Seconds between queries for a stop request, unless the lease is short."""
_BEATS_PER_LEASE = 4

log = logging.getLogger("etlmanage")

_lock = threading.Lock()
_databases_with_thread: WeakSet[Database] = WeakSet()
_beat_now = threading.Event()


def keep_alive(ledger: RunLedger) -> None:
    """See to it that a thread sends this run's heartbeat until its end is on record."""
    with _lock:
        if ledger.database not in _databases_with_thread:
            _databases_with_thread.add(ledger.database)
            # The thread outlasts the last run by a pause, and must not keep the connections open.
            database = ref(ledger.database)
            threading.Thread(
                target=_keep_beating, args=[database], name="etlmanage-heartbeat", daemon=True
            ).start()
    if ledger.lease < _BEATS_PER_LEASE * POLL:
        _beat_now.set()


def after_fork_in_child() -> None:
    """Forget the parent's threads, of which a forked child has none."""
    global _lock, _beat_now
    _lock = threading.Lock()
    _beat_now = threading.Event()
    _databases_with_thread.clear()


def _keep_beating(database: ref[Database]) -> None:
    pause: float | None = POLL
    while pause:
        if _beat_now.wait(pause):
            _beat_now.clear()
        pause = _beat(database())


def _beat(database: Database | None) -> float | None:
    """Beat for each live run of this database. Returns the next pause, or None if none is left."""
    if database is None:
        return None
    with _lock:
        runs = [run for run in list(run_ledger.live.values()) if run.database is database]
        if not runs:
            _databases_with_thread.discard(database)
            return None
    with _ignoring_errors():
        ledger = Ledger(database, patience=0.5)
        stop_requests = ledger.read(instances.read_stop_requests, [run.id for run in runs])
        for run in runs:
            with _ignoring_errors():
                run.beat(stop_requests.get(run.guid))
    shortest_lease = min(run.lease for run in runs)
    return min(POLL, shortest_lease / _BEATS_PER_LEASE)


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    """Log an error and go on: without the thread, every lease of this process would run out."""
    try:
        yield
    except Exception as error:
        log.debug("The heartbeat will try again: %s", error)
