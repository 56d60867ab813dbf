"""The control database as the dashboard holds it: it can only be read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, TypeVar

from sqlalchemy import Connection

from etlmanage.control.check import Checks, Problem
from etlmanage.dashboard.states import States
from etlmanage.db import Database
from etlmanage.errors import EtlManageError, UsageError
from etlmanage.ledger import charts, instances, schema
from etlmanage.masking import shown

T = TypeVar("T")
JobKey = tuple[str, str | None]


class Reader(Checks):
    """Reports and checks that neither create, migrate, nor put a death on record."""

    def read(self, work: Callable[[Connection, States], T]) -> T:
        return self._read(lambda connection: work(connection, States.read(connection)))

    def is_there(self) -> bool:
        try:
            self._database()
        except EtlManageError:
            return False
        return True

    def knows(self, id: int) -> bool:
        """Whether an increment or an instance has this id."""
        return self._read(lambda db: bool(charts.increments(db, [id]) or instances.get(db, id)))

    def problems(
        self, job: str | None = None, work_item: str | None = None
    ) -> dict[JobKey, list[Problem]]:
        """What `check` would find, once it had recorded who is dead and who is only paused."""
        found = self.check(job, work_item=None if job is None else work_item or "")
        states = self._read(States.read)
        known = {problem.instance_id for problem in found if problem.kind == "dead"}
        by_job: dict[JobKey, list[Problem]] = defaultdict(list)
        for run in states.dead.values():
            if run.scope_id is None and run.id not in known:
                death = Problem(
                    job=shown(run.job),
                    work_item=run.work_item,
                    kind="dead",
                    instance_id=run.id,
                    text=f"Instance {run.id} is dead: process {run.pid} is gone.",
                    move=f"Run it again, or: etlmanage abandon {run.id}",
                )
                by_job[death.job, run.work_item].append(death)
        for problem in found:
            if (
                problem.kind not in ("dead", "increments")
                or problem.instance_id not in states.alive
            ):
                by_job[problem.job, problem.work_item].append(problem)
        return by_job

    def _database(self, *, create: bool = False) -> Database:
        return schema.ready(self._locate(), create=False, migrate=False)

    def _see_deaths(self) -> None:
        """Left to `States`, which sees them without writing."""

    def _write(self, work: Callable[[Connection], T]) -> NoReturn:
        raise UsageError("The dashboard only reads. Make this change with the etlmanage command.")
