"""Killing a forked process at a named point, for tests that name this in `pytest_plugins`."""

import gc
import multiprocessing
import os
import re
import signal
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
import sqlalchemy as sa

from etlmanage.db import statements
from etlmanage.system import faults

WRITES = re.compile(r"\s*(insert|update|delete|create|alter|drop)\b", re.IGNORECASE)
DDL = re.compile(r"\s*(create|alter|drop)\b(?! temporary)", re.IGNORECASE)
COMMITS_DDL = ("mysql", "firebird")
"""There each such statement is a commit of its own."""


def on_control_statements(before=lambda *_: None, after=lambda *_: None):
    """As SQLAlchemy's events around a cursor, for the statements that go past it."""
    exchange = statements._exchange

    def watched(connection, waiting):
        texts = [one.sql.text for one in waiting]
        for text in texts:
            before(connection, None, text)
        exchange(connection, waiting)
        for text in texts:
            after(connection, None, text)

    statements._exchange = watched


class Tripwire:
    """Kills this process at its `point`th named point, of all or of those in the target.

    It also ends the process if a write is committed anywhere else than between two of them.
    """

    def __init__(self, point, side=""):
        self._left, self._side = point, side
        self._written, self._committing = set(), set()
        faults.hooks.append(self._passing)
        sa.event.listen(sa.Engine, "before_cursor_execute", self._before_statement)
        on_control_statements(before=self._before_statement)
        sa.event.listen(sa.Engine, "commit", self._before_commit)

    def _passing(self, name):
        when, _, commit = name.partition(" ")
        note = self._committing.add if when == "before" else self._committing.discard
        note(threading.get_ident())
        if commit.startswith(self._side):
            self._left -= 1
            if self._left == 0:
                print(f"Killed {name}.", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

    def _before_statement(self, connection, cursor, statement, *_):
        if WRITES.match(statement):
            self._written.add(connection)
        if connection.dialect.name.startswith(COMMITS_DDL) and DDL.match(statement):
            self._passing("after target DDL")
            self._passing("before target DDL")

    def _before_commit(self, connection):
        if connection in self._written and threading.get_ident() not in self._committing:
            traceback.print_stack()
            os._exit(2)


def run_in_fork(script, scene, *tripwire):
    """Called in the helper. Returns the fork's exit code."""
    gc.freeze()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        Tripwire(*tripwire)
        script(scene)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def warm_up(script, scene):
    """Called in the helper, whose forks then need not import modules or compile statements."""
    script(scene)


@pytest.fixture(scope="module")
def helper():
    """A process to fork from, without the threads that other tests have left in this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()
