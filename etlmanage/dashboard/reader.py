"""The control database as the dashboard holds it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from etlmanage.control import ControlDb
from etlmanage.control.check import Problem
from etlmanage.dashboard.states import States
from etlmanage.db import Database
from etlmanage.errors import EtlManageError
from etlmanage.ledger import schema

T = TypeVar("T")
JobKey = tuple[str, str | None]


class Reader(ControlDb):
    """It neither creates nor migrates. Like the command, `check` records deaths if the role may."""

    def read(self, work: Callable[[Connection, States], T]) -> T:
        return self._read(lambda connection: work(connection, States.read(connection)))

    def is_there(self) -> bool:
        try:
            self._database()
        except EtlManageError:
            return False
        return True

    def problems(
        self, job: str | None = None, work_item: str | None = None
    ) -> dict[JobKey, list[Problem]]:
        """All that `check` finds, by job."""
        by_job: dict[JobKey, list[Problem]] = defaultdict(list)
        for problem in self.check(job, work_item=None if job is None else work_item or ""):
            by_job[problem.job, problem.work_item].append(problem)
        return by_job

    def _database(self, *, create: bool = False) -> Database:
        return schema.ready(self._locate(), create=False, migrate=False)
