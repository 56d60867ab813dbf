"""Giving up on a database that does not answer. No driver's timeout covers a frozen server."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from etlmanage.errors import EtlManageError

T = TypeVar("T")

MOST_OVERDUE = 4
"""The most calls that may be given up and still run. Each holds a connection, which jobs need."""


class NoAnswer(EtlManageError):
    """The database has not answered in time.

    It is no DatabaseError, after which `check` would go on as for a role that may not write.
    """

    def __init__(self, database: object) -> None:
        super().__init__(
            f"There is no answer from {database}. It is frozen, overloaded, or a table is locked. "
            "Look at the server, then reload this page."
        )


class Deadline:
    """Runs each call in a thread of its own, and leaves it there when its time is up."""

    def __init__(self) -> None:
        self._overdue: set[Future[Any]] = set()

    def call(self, function: Callable[[], T], seconds: float, database: object) -> T:
        if len(self._overdue) >= MOST_OVERDUE:
            raise NoAnswer(database)
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(function())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # an executor's would hold up Ctrl-C
        if not wait([answer], seconds).done:
            self._overdue.add(answer)
            answer.add_done_callback(self._overdue.discard)
            raise NoAnswer(database)
        return answer.result()
