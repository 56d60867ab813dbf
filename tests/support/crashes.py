"""Killing a forked process at a named point, for tests that name this in `pytest_plugins`."""

import gc
import multiprocessing
import os
import re
import signal
import threading
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import sqlalchemy as sa

from etlmanage.db import statements
from etlmanage.system import faults

WRITES = re.compile(r"\s*(insert|update|delete|create|alter|drop)\b", re.IGNORECASE)
DDL = re.compile(r"\s*(create|alter|drop)\b(?! temporary)", re.IGNORECASE)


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
    Where DDL does not wait for the transaction's commit, it adds two points around each statement.
    """

    def __init__(self, point, side=""):
        self._points_left = point
        self._side = side
        self._has_written = set()
        self._open_commits = Counter()  # by thread
        faults.hooks.append(self._pass)
        sa.event.listen(sa.Engine, "before_cursor_execute", self._before_statement)
        sa.event.listen(sa.Engine, "after_cursor_execute", self._after_statement)
        on_control_statements(before=self._before_statement)
        sa.event.listen(sa.Engine, "commit", self._before_commit)

    def is_inside_commit(self):
        return self._open_commits[threading.get_ident()] > 0

    def _pass(self, name):
        when, _, commit = name.partition(" ")
        self._open_commits[threading.get_ident()] += 1 if when == "before" else -1
        if commit.startswith(self._side):
            self._points_left -= 1
            if self._points_left == 0:
                print(f"Killed {name}.", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

    def _before_statement(self, connection, cursor, statement, *_):
        if WRITES.match(statement):
            self._has_written.add(connection)
        if connection.dialect.name.startswith(("mysql", "firebird")) and DDL.match(statement):
            self._pass("before target DDL")

    def _after_statement(self, connection, cursor, statement, *_):
        if DDL.match(statement) and connection.dialect.name.startswith("mysql"):
            self._pass("after target DDL")
        elif DDL.match(statement) and connection.dialect.name.startswith("firebird"):
            # Its DDL takes effect with the commit that follows, before anything else is sent.
            sa.event.listen(
                connection, "begin", lambda _: self._pass("after target DDL"), once=True
            )

    def _before_commit(self, connection):
        if connection in self._has_written and not self.is_inside_commit():
            traceback.print_stack()
            os._exit(2)


def run_in_fork(script, scene, *tripwire):
    """Called in the helper. Returns the fork's exit code."""
    gc.freeze()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        wire = Tripwire(*tripwire)
        script(scene)
        assert not wire.is_inside_commit(), "a commit has a point before it, and none after"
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
