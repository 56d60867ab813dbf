"""Giving up on a database that does not answer. No driver's timeout covers a frozen server."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from etlmanage.errors import EtlManageError

T = TypeVar("T")

MOST_OVERDUE = 4
"""Each call that was given up still holds a connection, and the jobs need connections too."""


class NoAnswer(EtlManageError):
    """Not a DatabaseError, which `check` takes for a role that may not write, and goes on."""

    def __init__(self, what: object) -> None:
        super().__init__(
            f"There is no answer from {what}. It is frozen, overloaded, or a table is locked. "
            "Look at the server, then reload this page."
        )


class Deadline:
    """Runs each call in a thread of its own, and leaves it there when its time is up."""

    def __init__(self) -> None:
        self._overdue: set[Future[Any]] = set()

    def call(self, work: Callable[[], T], seconds: float, what: object) -> T:
        if len(self._overdue) >= MOST_OVERDUE:
            raise NoAnswer(what)
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(work())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # an executor's would hold up Ctrl-C
        if not wait([answer], seconds).done:
            self._overdue.add(answer)
            answer.add_done_callback(self._overdue.discard)
            raise NoAnswer(what)
        return answer.result()
