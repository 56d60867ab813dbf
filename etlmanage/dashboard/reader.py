"""The control database as the dashboard holds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Concatenate

from sqlalchemy import Connection

from etlmanage.control import ControlDb
from etlmanage.dashboard import queries
from etlmanage.dashboard.deadline import Deadline
from etlmanage.dashboard.states import States
from etlmanage.db import Database, DatabaseSpec
from etlmanage.errors import EtlManageError
from etlmanage.ledger.ledger import Ledger, P, T
from etlmanage.ledger.schema import revisions
from etlmanage.monitor.problems import Problem
from etlmanage.monitor.reports import Row

PATIENCE = 5.0
"""Seconds that one transaction may take."""

HISTORY_PATIENCE = 60.0


class Reader(ControlDb):
    """It neither creates nor migrates. Like the command, `check` records deaths if the role may."""

    def __init__(self, url: DatabaseSpec | None) -> None:
        super().__init__(url)
        self._deadline = Deadline()

    def read(self, work: Callable[[Connection, States], T]) -> T:
        return self._read(lambda connection: work(connection, States.read(connection)))

    def read_history(self, work: Callable[[Connection], T]) -> T:
        """For a query that takes longer the more is on record."""
        return self._within(HISTORY_PATIENCE, partial(self._ledger().read, work))

    def is_there(self) -> bool:
        try:
            self._database()
        except EtlManageError:
            return False
        return True

    def checked(
        self, job: str | None = None, work_item: str | None = None
    ) -> list[tuple[Row, list[Problem]]]:
        """Each job's status with all that `check` finds. No problem links to a purged run."""
        found = self._check(job, None if job is None else work_item or "")
        kept = self._read(queries.existing_runs, {one.instance_id or 0 for one in found.problems})

        def linked(one: Problem) -> Problem:
            return one if one.instance_id in kept else replace(one, instance_id=None)

        return [
            (row, [linked(one) for _, one in found.topics.get(row["job_id"], [])])
            for row in found.statuses
        ]

    def _read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        ledger = self._ledger()
        return self._within(PATIENCE, lambda: ledger.read(query, *args, **kwargs))

    def _write(self, work: Callable[[Connection], T]) -> T:
        return self._within(PATIENCE, partial(self._ledger().commit, "command", work))

    def _ledger(self) -> Ledger:
        return Ledger(self._database(), patience=0.3)  # to connect anew, not to sit out an outage

    def _within(self, seconds: float, work: Callable[[], T]) -> T:
        return self._deadline.call(work, seconds, self._locate())

    def _database(self, *, create: bool = False) -> Database:
        ready = partial(revisions.ready, self._locate(), create=False, migrate=False)
        return self._within(PATIENCE, ready)
