"""Running tasks side by side on any concurrent.futures executor."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import EtlManageError, Stopped, UsageError
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model.records import IncrementRecord
from etlmanage.runtime.run import Run
from etlmanage.runtime.steps.task import (
    POLL,
    IncrementTask,
    Outcome,
    Task,
    require_portable,
    run_task,
)

STOP_GRACE = 10.0
"""Seconds that a job waits for its workers to roll back."""

Report = Callable[[Task, Outcome], None]


def check_executor(run: Run, executor: Executor | None, sent: Iterable[Any]) -> None:
    """Refuse, before any work begins, what could not run there."""
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return
    if not isinstance(executor, Executor):
        raise UsageError(
            f"executor= takes a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if run.unit.target:
        raise UsageError(
            "An atomic job has one transaction, which another process cannot share. "
            "Leave executor= out, or switch atomic off."
        )
    sends_closures = type(executor).__module__.startswith("distributed")  # Dask does
    dumps = import_module("cloudpickle" if sends_closures else "pickle").dumps
    move = "Define it at the top level of a module, without open connections, or use threads."
    for one in (*sent, run.output.cleanup):
        require_portable(one, getattr(one, "__qualname__", type(one).__name__), move, dumps)
    require_portable(run.spec.params, "params=", "Use plain data, or threads.", dumps)


def run_all(
    run: Run, tasks: Iterable[Task], executor: Executor | None, workers: int, report: Report
) -> None:
    """Report each outcome as it comes, with at most `workers` tasks under way."""
    if run.unit.target:
        for task in tasks:
            report(task, outcome := run_task(task))
            if outcome.error is not None:
                return
        return
    pool = executor or ThreadPoolExecutor(workers, "etlmanage-step")
    at_work = Workers(run, pool, report)
    try:
        at_work.work_through(tasks, workers)
    finally:
        if executor is None:
            pool.shutdown(wait=False)
        with suppress(EtlManageError):  # the next start does the same for what is left
            at_work.clear_up()


class Workers:
    """The tasks of one call that are with an executor."""

    def __init__(self, run: Run, executor: Executor, report: Report) -> None:
        self._run, self._me = run, run.ledger
        self._executor = executor
        self._report = report
        self._under_way: dict[Future[Outcome], Task] = {}
        self._lost: set[str] = set()
        """The names of tasks that came back with no outcome."""
        self._claimed: dict[int, IncrementRecord] = {}
        """What `map` has claimed for tasks that have not succeeded."""

    def work_through(self, tasks: Iterable[Task], workers: int) -> None:
        try:
            for task in tasks:
                if not self._submit(task):
                    break
                self._wait(until=workers - 1)
        except Exception:  # the plan failed: let the others finish all the same
            self._wait(until=0)
            raise
        self._wait(until=0)

    def clear_up(self) -> None:
        """Leave nothing running: neither a worker, nor an increment that no worker took."""
        me = self._me
        for future in self._under_way:
            future.cancel()
        if self._under_way and self._run.stop.code:  # for tasks that wait in a queue out of reach
            me.write(instances.request_stop, [me.id])
        self._lost.update(task.name for task in self._under_way.values())
        deadline = time.monotonic() + STOP_GRACE
        while self._lost and time.monotonic() < deadline:
            back = all(future.done() for future in self._under_way)
            if not me.write(self._recall) and back:
                break
            time.sleep(POLL)
        for record in self._claimed.values():
            me.give_back(record)

    def _submit(self, task: Task) -> bool:
        if isinstance(task, IncrementTask):
            self._claimed[task.claim.record.id] = task.claim.record
        try:
            self._under_way[self._executor.submit(run_task, task)] = task
        except Exception as error:  # the pool is broken, or was shut down
            self._report(task, Outcome(error=error))
            return False
        return True

    def _wait(self, until: int) -> None:
        while len(self._under_way) > until:
            wait(self._under_way, timeout=0.5, return_when=FIRST_COMPLETED)
            self._run.check_alive()
            for future in [future for future in self._under_way if future.done()]:
                self._collect(future, self._under_way.pop(future))

    def _collect(self, future: Future[Outcome], task: Task) -> None:
        try:
            outcome = future.result()
        except Exception as error:  # its worker died, or the task could not travel
            self._lost.add(task.name)
            outcome = Outcome(error=error)
        if isinstance(outcome.error, Stopped):  # a worker may hear of a stop before its job does
            me = self._me
            if me.read(instances.orders, [me.id]).get(me.guid):
                self._run.stop.begin(143)
        if isinstance(task, IncrementTask) and outcome.error is None:
            self._claimed.pop(task.claim.record.id, None)
        self._report(task, outcome)

    def _recall(self, connection: Connection) -> bool:
        """Declare the deaths among lost tasks, and ask the live to stop. True if there are any."""
        me = self._me
        steps = [
            one
            for one in instances.running(connection, me.job.family_id)
            if one.parent_id == me.id and one.job in self._lost
        ]
        below = [one for step in steps for one in instances.descendants(connection, step.id)]
        live = liveness.declare_deaths(connection, [*reversed(below), *steps])
        instances.request_stop(connection, [one.id for one in live])
        return bool(live)
