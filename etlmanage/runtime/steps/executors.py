"""Running tasks side by side on any concurrent.futures executor."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from typing import Any

from sqlalchemy import Connection

from etlmanage.errors import EtlManageError, Stopped, UsageError
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model.records import IncrementRecord
from etlmanage.runtime.process.signals import SIGTERM_CODE
from etlmanage.runtime.run import Run
from etlmanage.runtime.steps.task import (
    POLL,
    Call,
    IncrementTask,
    Outcome,
    Task,
    require_portable,
    run_call,
    run_task,
)

STOP_GRACE = 10.0
"""Seconds that a job waits for its workers to roll back."""

Report = Callable[[Task, Outcome], None]


def check_executor(run: Run, executor: Executor | None, sent: Iterable[Any]) -> None:
    """Refuse, before any work begins, what could not run on the executor or be sent to it."""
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
    advice = "Define it at the top level of a module, without open connections, or use threads."
    for value in (*sent, run.output.cleanup):
        name = getattr(value, "__qualname__", type(value).__name__)
        require_portable(value, name, advice, dumps)
    require_portable(run.spec.params, "params=", "Use plain data, or threads.", dumps)


def run_all(
    run: Run, tasks: Iterable[Task], executor: Executor | None, workers: int, report: Report
) -> None:
    """Run at most `workers` tasks at a time, and report each outcome as it comes."""
    if run.unit.target:  # in an atomic job they take turns, in the job's own thread
        for task in tasks:
            outcome = run_task(task)
            report(task, outcome)
            if outcome.error is not None:
                return
        return
    pool = executor or ThreadPoolExecutor(workers, thread_name_prefix="etlmanage-step")
    submissions = _Submissions(run, pool, report)
    try:
        submissions.work_through(tasks, workers)
    finally:
        if executor is None:
            pool.shutdown(wait=False)
        with suppress(EtlManageError):  # the next start does the same for what is left
            submissions.wind_up()


def call_all(
    run: Run, functions: Sequence[Callable[[], Any]], executor: Executor | None, workers: int
) -> Iterator[tuple[int, Outcome]]:
    """Call at most `workers` functions at a time, and yield each one's place and outcome.

    They are no steps, so nothing of them is on record, and nobody waits for them after a stop.
    """
    pool = executor or ThreadPoolExecutor(workers, thread_name_prefix="etlmanage-step")
    waiting = deque(enumerate(functions))
    under_way: dict[Future[Outcome], int] = {}
    try:
        while waiting or under_way:
            while waiting and len(under_way) < workers:
                place, function = waiting.popleft()
                try:
                    under_way[pool.submit(run_call, Call(function))] = place
                except Exception as error:  # the pool is broken, or was shut down
                    yield place, Outcome(error=error)
            done, _ = wait(under_way, timeout=0.5, return_when=FIRST_COMPLETED)
            run.check_alive()
            for future in done:
                lost_worker = future.exception()
                outcome = Outcome(error=lost_worker) if lost_worker else future.result()
                yield under_way.pop(future), outcome
    finally:
        for future in under_way:
            future.cancel()
        if executor is None:
            pool.shutdown(wait=False)


class _Submissions:
    """The tasks of one call that are with an executor."""

    def __init__(self, run: Run, executor: Executor, report: Report) -> None:
        self._run = run
        self._ledger = run.ledger
        self._executor = executor
        self._report = report
        self._under_way: dict[Future[Outcome], Task] = {}
        self._lost_names: set[str] = set()
        """The names of tasks that came back with no outcome."""
        self._claimed: dict[int, IncrementRecord] = {}
        """What `map` has claimed for tasks that have not succeeded."""

    def work_through(self, tasks: Iterable[Task], workers: int) -> None:
        try:
            for task in tasks:
                if not self._submit(task):
                    break
                self._wait_until_at_most(workers - 1)
        except Exception:  # the plan failed: let the others finish all the same
            self._wait_until_at_most(0)
            raise
        self._wait_until_at_most(0)

    def wind_up(self) -> None:
        """Leave nothing running: neither a worker, nor an increment that no worker took."""
        for future in self._under_way:
            future.cancel()
        if self._under_way and self._run.stop.code:  # for tasks that wait in a queue out of reach
            self._ledger.write(instances.request_stop, [self._ledger.id])
        self._lost_names.update(task.name for task in self._under_way.values())
        deadline = time.monotonic() + STOP_GRACE
        while self._lost_names and time.monotonic() < deadline:
            are_all_back = all(future.done() for future in self._under_way)
            are_any_alive = self._ledger.write(self._recall)
            if are_all_back and not are_any_alive:
                break
            time.sleep(POLL)
        for record in self._claimed.values():
            self._ledger.give_back(record)

    def _submit(self, task: Task) -> bool:
        """Hand a task to the executor. Returns False if that takes no more."""
        if isinstance(task, IncrementTask):
            self._claimed[task.claim.record.id] = task.claim.record
        try:
            future = self._executor.submit(run_task, task)
        except Exception as error:  # the pool is broken, or was shut down
            self._report(task, Outcome(error=error))
            return False
        self._under_way[future] = task
        return True

    def _wait_until_at_most(self, task_count: int) -> None:
        """Collect outcomes until no more than this many tasks are under way."""
        while len(self._under_way) > task_count:
            wait(self._under_way, timeout=0.5, return_when=FIRST_COMPLETED)
            self._run.check_alive()
            finished = [future for future in self._under_way if future.done()]
            for future in finished:
                self._collect(future, self._under_way.pop(future))

    def _collect(self, future: Future[Outcome], task: Task) -> None:
        try:
            outcome = future.result()
        except Exception as error:  # its worker died, or the task could not be sent
            self._lost_names.add(task.name)
            outcome = Outcome(error=error)
        if isinstance(outcome.error, Stopped):  # a worker may learn of a stop before its job does
            stop_requests = self._ledger.read(instances.read_stop_requests, [self._ledger.id])
            if stop_requests.get(self._ledger.guid):
                self._run.stop.begin(SIGTERM_CODE)
        if isinstance(task, IncrementTask) and outcome.error is None:
            self._claimed.pop(task.claim.record.id, None)
        self._report(task, outcome)

    def _recall(self, connection: Connection) -> bool:
        """Declare the deaths among lost tasks, and ask the others to stop.

        Returns whether any is still alive.
        """
        lost_steps = [
            step
            for step in instances.running(connection, self._ledger.job.family_id)
            if step.parent_id == self._ledger.id and step.job in self._lost_names
        ]
        descendants = []
        for step in lost_steps:
            descendants += instances.descendants(connection, step.id)
        alive = liveness.declare_deaths(connection, [*reversed(descendants), *lost_steps])
        instances.request_stop(connection, [instance.id for instance in alive])
        return bool(alive)
