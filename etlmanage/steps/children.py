"""The steps of one instance: which are finished already, and what the others returned."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import Any

from etlmanage import callbacks, masking, values
from etlmanage.errors import UsageError
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.instance.ending import work_failed
from etlmanage.records import IncrementRecord, IncrementStatus
from etlmanage.sources.base import Source
from etlmanage.sources.plan import Plan
from etlmanage.steps import partitions
from etlmanage.steps.executors import check_executor, run_all
from etlmanage.steps.task import Heritage, Outcome, Starter, Task
from etlmanage.store import ledger

DEFAULT_THREADS = 4
MOST_THREADS = 32
"""For `parallel`, and also how many increments `map` claims ahead for an executor."""

Body = Callable[[Any], Any]


def is_finished(record: IncrementRecord | None) -> bool:
    """Whether a resumed run skips the step that is this increment."""
    if record and record.status is IncrementStatus.SKIPPED:
        return not record.retracted
    return bool(record and record.status is IncrementStatus.DONE and record.progress.result)


def _with_key(function: Callable[..., Any], key: Any, step: Any) -> Any:
    return function(step, key)


def _limit(workers: int | None, default: int) -> int:
    return default if workers is None else values.positive(workers, "workers")


class Children:
    def __init__(self, run: Run, heritage: Heritage, start: Starter, *, resumed: bool) -> None:
        self._run = run
        self._heritage = heritage
        self._start = start
        self._any_finished = resumed
        self._lock = threading.Lock()
        self._used: set[str] = set()
        self._above: set[str] = set()
        self._calls = 0
        self._keys: dict[str, Any] = {}
        """Those of partitions that are tuples, whose fields may say which is a password."""

    def step(self, name: str, function: Body) -> Any:
        full = self._full(name)
        with self._working_on([full], [function]):
            if finished := self._finished(full):
                return values.decode(finished.progress.result)
            task = self._task(full, function)
            try:
                outcome = task.run()
            except BaseException as error:
                self._note(task, Outcome(error=error))
                raise
            self._note(task, outcome)
        if task.exit:
            raise task.exit
        return outcome.result

    def parallel(
        self, steps: Mapping[str, Body], executor: Executor | None, workers: int | None
    ) -> dict[str, Any]:
        if not isinstance(steps, Mapping):
            raise UsageError('parallel() takes the steps by name: {"customers": load_customers}.')
        named = {self._full(name): function for name, function in steps.items()}
        limit = _limit(workers, MOST_THREADS)
        with self._working_on(named, steps.values(), executor):
            return dict(zip(steps, self._run_steps(named, executor, limit), strict=True))

    def partitions(
        self,
        name: str,
        function: Callable[[Any, Any], Any],
        keys: Iterable[Any],
        executor: Executor | None,
        workers: int | None,
    ) -> dict[Any, Any]:
        full = self._full(name)
        limit = _limit(workers, values.MAX_INTEGER if executor else DEFAULT_THREADS)
        with self._working_on([full], [function], executor):
            named = partitions.agreed(self._run, self._heritage.scope_id, full, keys)
            self._keys.update({step: key for step, key in named.items() if isinstance(key, tuple)})
            steps = {step: partial(_with_key, function, key) for step, key in named.items()}
            results = self._run_steps(steps, executor, limit)
        return dict(zip(map(partitions.hashable, named.values()), results, strict=True))

    def map(
        self, function: Body, plan: Plan[Any], executor: Executor | None, workers: int | None
    ) -> list[Any]:
        if not isinstance(plan, Plan) or plan._run is not self._run:
            raise UsageError(
                "map() takes a plan of this job, such as job.files(...). For plain keys, use "
                "partitions()."
            )
        source = plan._source.for_worker()
        name = self._full(source.name)
        default = MOST_THREADS if executor else DEFAULT_THREADS
        # Upserts go in order, or an older increment's values could land on top of newer ones.
        limit = _limit(workers, 1 if self._run.output.upserts else default)
        with self._working_on([], [function], executor, source):
            plan._give_back_unentered()
            tasks = (self._task(name, function, (source, claim)) for claim in plan._claims())
            return self._gather(tasks, executor, limit)

    def require_idle(self, what: str) -> None:
        """Refuse a step the use of its parent's transaction, which does not commit with it."""
        if self._calls and not self._run.atomic:
            raise UsageError(
                f"job.{what} of {self._run.instance.job.name} was used while one of its steps was "
                f"running, so the step could be done and that work lost. Use the {what} of the "
                "step or increment that the function is given."
            )

    @contextmanager
    def _working_on(
        self,
        names: Collection[str],
        functions: Collection[Any],
        executor: Executor | None = None,
        source: Source[Any] | None = None,
    ) -> Iterator[None]:
        """Check a call and take its names, which are free for another try if it fails."""
        self._run.check()
        for function in functions:
            callbacks.require_plain(function, "A step")
        check_executor(self._run, self._heritage, executor, [*functions, source])
        self._refuse_inside_increment()
        self._run.free_target("a step")
        with self._lock:
            self._take(names)
            self._calls += 1
        try:
            yield
        except BaseException:
            self._used.difference_update(names)
            self._any_finished = True
            raise
        finally:
            with self._lock:
                self._calls -= 1

    def _take(self, names: Collection[str]) -> None:
        # "a/b" is also the name of a step "b" inside "a", or of the partition "b" of "a".
        above = {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
        twice = {name for name in names if name in self._used or name in self._above}
        if twice := twice or above.intersection(names) or above & self._used:
            raise UsageError(
                f"The step name {min(twice)} comes twice in this run, and a resumed run could not "
                "tell the two apart. Give each step a name of its own."
            )
        self._used.update(names)
        self._above |= above

    def _refuse_inside_increment(self) -> None:
        run, increment = self._run, self._run.innermost()
        if increment is None:
            return
        mapped = increment._record.job_id != run.instance.job.id  # these share their step's name
        if mapped or (run.output.target and not run.atomic):
            raise UsageError(
                f"A step cannot start inside {increment}: it would finish apart from it, and be "
                "skipped when the increment is tried again. Call the function directly, or put "
                "the loop inside the step."
            )

    def _run_steps(
        self, steps: Mapping[str, Body], executor: Executor | None, workers: int
    ) -> list[Any]:
        finished = {name: record for name in steps if (record := self._finished(name))}
        results = {name: values.decode(record.progress.result) for name, record in finished.items()}
        left = [name for name in steps if name not in finished]
        tasks = (self._task(name, steps[name]) for name in left)
        results.update(zip(left, self._gather(tasks, executor, workers), strict=True))
        return [results[name] for name in steps]

    def _gather(self, tasks: Iterable[Task], executor: Executor | None, workers: int) -> list[Any]:
        """The results, in the order of the tasks."""
        results: list[Any] = []
        places: dict[Task, int] = {}
        failures: dict[str, BaseException] = {}

        def placed(task: Task) -> Task:
            places[task] = len(results)
            results.append(None)
            return task

        def report(task: Task, outcome: Outcome) -> None:
            self._note(task, outcome)
            results[places.pop(task)] = outcome.result
            if outcome.error is not None:
                failures[task.label] = outcome.error

        run_all(self._run, map(placed, tasks), executor, workers, report)
        self._run.instance.check()
        if failures:
            raise work_failed(failures)
        return results

    def _task(
        self, name: str, function: Body, increment: tuple[Source[Any], Claim] | None = None
    ) -> Task:
        self._run.instance.has_steps = True
        job = self._run.instance.job
        shown = masking.shown(job.shown + name.removeprefix(job.name), self._keys.get(name))
        hidden = None if shown == name else shown
        return Task(self._start, self._heritage, name, function, self._run, increment, hidden)

    def _note(self, task: Task, outcome: Outcome) -> None:
        self._run.failures.pop(task.label, None)
        self._run.steps_have_source |= outcome.has_source
        if outcome.error is not None:
            self._run.failed(task.label, outcome.error)

    def _finished(self, name: str) -> IncrementRecord | None:
        if not self._any_finished:
            return None
        record = self._run.instance.read(lambda db: ledger.own(db, name, self._heritage.scope_id))
        if not is_finished(record):
            return None
        self._run.failures.pop(name, None)  # its worker may have died just after it finished
        return record

    def _full(self, name: str) -> str:
        values.checked_name(name, "A step's name")
        return values.checked_name(f"{self._run.instance.job.name}/{name}", "A step's full name")
