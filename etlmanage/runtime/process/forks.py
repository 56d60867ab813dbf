"""All that happens at a fork. The child must never touch its parent's connections or runs."""

from __future__ import annotations

import os

from etlmanage.db import database
from etlmanage.ledger.runs import liveness, run_ledger
from etlmanage.runtime import context
from etlmanage.runtime.process import heartbeat, signals


def _in_child() -> None:
    database.after_fork_in_child()
    liveness.guids_in_this_process.clear()
    run_ledger.live.clear()
    heartbeat.after_fork_in_child()
    signals.after_fork_in_child()
    context.after_fork_in_child()


def register_hooks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=database.before_fork,
            after_in_parent=database.after_fork,
            after_in_child=_in_child,
        )
