"""Beginning a transaction on a Firebird connection."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def begin_read_committed(driver: Any, lock_wait: float | None) -> None:
    """Begin a transaction that sees each commit, and waits that long for a lock.

    The driver's default is a snapshot, which cannot update a row that was just committed.
    """
    api = import_module("firebird.driver")
    # By default it commits a transaction that is garbage collected, or that a begin() follows.
    driver.main_transaction.default_action = api.DefaultAction.ROLLBACK
    wait = max(1, int(lock_wait)) if lock_wait else -1  # -1 is no limit
    driver.begin(api.tpb(api.Isolation.READ_COMMITTED_RECORD_VERSION, wait))
