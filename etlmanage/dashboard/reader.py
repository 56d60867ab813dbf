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
from etlmanage.db import Database, DatabaseSpec, Fault
from etlmanage.errors import DatabaseError, EtlManageError
from etlmanage.ledger.ledger import Ledger, P, T
from etlmanage.ledger.schema import revisions
from etlmanage.monitor.graph import Graph, job_graph
from etlmanage.monitor.problems import Problem
from etlmanage.monitor.reports import Row

TRANSACTION_SECONDS = 5.0
"""How long one transaction may take."""

HISTORY_SECONDS = 60.0
"""How long one may take that reads all of a job's runs."""


class Reader(ControlDb):
    """Reads the control database with a deadline. It neither creates nor migrates it.

    Like the command, its `check` records deaths if the role may.
    """

    def __init__(self, url: DatabaseSpec | None) -> None:
        super().__init__(url)
        self._deadline = Deadline()

    def read(self, query: Callable[[Connection, States], T]) -> T:
        return self._read(lambda connection: query(connection, States.read(connection)))

    def read_history(self, query: Callable[[Connection], T]) -> T:
        """Run a query that takes longer the more is on record."""
        return self._within(HISTORY_SECONDS, partial(self._ledger().read, query))

    def is_reachable(self) -> bool:
        try:
            self._database()
        except EtlManageError:
            return False
        return True

    def statuses_with_problems(
        self, job: str | None = None, work_item: str | None = None
    ) -> list[tuple[Row, list[Problem]]]:
        """Each job's status with all that `check` finds. No problem links to a purged run."""
        if job is None:
            work_item = None
        elif work_item is None:
            work_item = ""  # None would mean every work item
        checked = self._check(job, work_item)
        run_ids = {problem.instance_id or 0 for problem in checked.problems}
        existing = self._read(queries.existing_runs, run_ids)

        def problems_of(status: Row) -> list[Problem]:
            return [
                problem if problem.instance_id in existing else replace(problem, instance_id=None)
                for _, problem in checked.topics.get(status["job_id"], [])
            ]

        return [(status, problems_of(status)) for status in checked.statuses]

    def graph(self) -> Graph:
        return self._read(job_graph, self._check(None, None))

    def _read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        ledger = self._ledger()
        return self._within(TRANSACTION_SECONDS, lambda: ledger.read(query, *args, **kwargs))

    def _write(self, change: Callable[[Connection], T]) -> T:
        return self._within(TRANSACTION_SECONDS, partial(self._ledger().commit, "command", change))

    def _ledger(self) -> Ledger:
        return Ledger(self._database(), patience=0.3)  # to connect anew, not to sit out an outage

    def _within(self, seconds: float, function: Callable[[], T]) -> T:
        database = self._locate()
        try:
            return self._deadline.call(function, seconds, database)
        except DatabaseError as error:
            if database.path or database.fault(error) is not Fault.NO_RIGHT:
                raise
            raise DatabaseError(
                f"Cannot read {database}: {database.reason(error.__context__ or error)}. The "
                "dashboard reads the tables as well as the views. Grant its role SELECT on all "
                "whose names begin with etl_."
            ) from None

    def _database(self, *, create: bool = False) -> Database:
        ready = partial(revisions.ready, self._locate(), create=False, migrate=False)
        return self._within(TRANSACTION_SECONDS, ready)
