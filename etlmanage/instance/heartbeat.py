"""One background thread for each control database, which tends this process's live instances."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, ref

from etlmanage.db import Database
from etlmanage.store import instances

if TYPE_CHECKING:
    from etlmanage.instance.live import Instance

POLL = 1.0
"""Seconds between looks for a stop request, unless the lease is short."""

log = logging.getLogger("etlmanage")

_lock = threading.Lock()
_live: WeakKeyDictionary[Database, dict[str, Instance]] = WeakKeyDictionary()
_hurry = threading.Event()


def watch(instance: Instance) -> None:
    with _lock:
        if instance.control not in _live:
            _live[instance.control] = {}
            name, control = "etlmanage-heartbeat", ref(instance.control)
            threading.Thread(target=_tend, args=[control], name=name, daemon=True).start()
        _live[instance.control][instance.guid] = instance
    if instance.lease < 4 * POLL:
        _hurry.set()


def forget(instance: Instance) -> None:
    with _lock:
        _live.get(instance.control, {}).pop(instance.guid, None)


def find(guid: str) -> Instance | None:
    with _lock:
        return next((live[guid] for live in _live.values() if guid in live), None)


def _tend(control: ref[Database]) -> None:
    """It outlasts the last run by a pause, and must not keep the connections open meanwhile."""
    pause: float | None = POLL
    while pause:
        if _hurry.wait(pause):
            _hurry.clear()
        pause = _tend_all(control())


def _tend_all(control: Database | None) -> float | None:
    """Returns the next pause; None once no instance is left."""
    if control is None:
        return None
    with _lock:
        watched = list(_live[control].values())
        if not watched:
            del _live[control]
            return None
    with _surviving():
        _beat(control, [instance for instance in watched if instance.started])
    return min(POLL, *(instance.lease / 4 for instance in watched))


def _beat(control: Database, watched: list[Instance]) -> None:
    if not watched:
        return
    ids = [instance.id for instance in watched]
    orders = control.transact(lambda db: instances.orders(db, ids), write=False, patience=0.5)
    for instance in watched:
        with _surviving():
            _tend_one(instance, orders.get(instance.guid))


def _tend_one(instance: Instance, must_stop: bool | None) -> None:
    """`must_stop` is None if the instance is no longer running on record."""
    if instance.unwritten:
        instance.unwritten()
    elif must_stop is None:
        instance.superseded = True
    else:
        if must_stop:
            instance.stop_on_request()
        if (now := time.monotonic()) - instance.renewed >= instance.lease / 4:
            instance.control.transact(instance.renew, patience=0.5)
            instance.renewed = now


@contextmanager
def _surviving() -> Iterator[None]:
    """Whatever fails, the thread must live: without it, every lease here would run out."""
    try:
        yield
    except Exception as error:
        log.debug("The heartbeat will try again: %s", error)


def _in_child() -> None:
    global _lock, _hurry
    _lock, _hurry = threading.Lock(), threading.Event()
    _live.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
