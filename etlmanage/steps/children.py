"""The steps of one instance: which are finished already, and what the others returned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

from etlmanage import values
from etlmanage.errors import UsageError, WorkFailed
from etlmanage.increment.run import Run
from etlmanage.instance.ending import describe
from etlmanage.records import IncrementRecord, IncrementStatus
from etlmanage.sources.plan import Plan
from etlmanage.steps.executors import check_executor, run_all
from etlmanage.steps.task import Heritage, Outcome, Starter, Task
from etlmanage.store import ledger
from etlmanage.store import steps as stored

DEFAULT_THREADS = 4
MOST_THREADS = 32
"""For `parallel`, and also how many increments `map` claims ahead for an executor."""


def is_finished(record: IncrementRecord | None) -> bool:
    """Whether a resumed run skips the step that is this increment."""
    if record and record.status is IncrementStatus.SKIPPED:
        return not record.retracted
    return bool(record and record.status is IncrementStatus.DONE and record.progress.result)


def work_failed(failures: Mapping[str, BaseException]) -> WorkFailed:
    shown = [f"{name}: {describe(error)}" for name, error in list(failures.items())[:3]]
    more = f"; and {len(failures) - 3} more" if len(failures) > 3 else ""
    error = WorkFailed(
        f"{len(failures)} failed, and the rest went on. {'; '.join(shown)}{more}", failures
    )
    error.__cause__ = next(iter(failures.values()))
    return error


def _with_key(function: Callable[..., Any], key: Any, step: Any) -> Any:
    return function(step, key)


class Children:
    def __init__(self, run: Run, heritage: Heritage, start: Starter, *, resumed: bool) -> None:
        self._run = run
        self._heritage = heritage
        self._start = start
        self._resumed = resumed
        self._used: set[str] = set()

    def step(self, name: str, function: Callable[[Any], Any]) -> Any:
        full = self._reserve([name], [function])[0]
        if finished := self._finished(full):
            return values.decode(finished.progress.result)
        try:
            outcome = self._task(full, function).run()
        except BaseException as error:
            self._note(full, Outcome(error=error))
            raise
        self._note(full, outcome)
        return outcome.result

    def parallel(
        self,
        steps: Mapping[str, Callable[[Any], Any]],
        executor: Executor | None,
        workers: int | None,
    ) -> dict[str, Any]:
        if not isinstance(steps, Mapping):
            raise UsageError('parallel() takes the steps by name: {"customers": load_customers}.')
        check_executor(self._run, executor, steps.values())
        names = self._reserve(list(steps), list(steps.values()))
        results = self._run_steps(
            dict(zip(names, steps.values(), strict=True)), executor, workers or MOST_THREADS
        )
        return dict(zip(steps, results, strict=True))

    def partitions(
        self,
        name: str,
        function: Callable[[Any, Any], Any],
        keys: Iterable[Any],
        executor: Executor | None,
        workers: int | None,
    ) -> dict[Any, Any]:
        check_executor(self._run, executor, [function])
        keys = list(keys)
        self._check_unique([self._partition(name, key) for key in keys])
        encoded = [values.encode(key, f"A key of {name!r}", 4 * values.MAX_KEY) for key in keys]
        me, scope, full = self._run.instance, self._heritage.scope_id, self._full(name)
        keys = [
            values.decode(key)
            for key in me.write(lambda db: stored.partitions(db, scope, full, encoded))
        ]
        names = self._reserve([self._partition(name, key) for key in keys], [function])
        steps = {
            name: partial(_with_key, function, key) for name, key in zip(names, keys, strict=True)
        }
        default = len(keys) if executor else DEFAULT_THREADS
        results = self._run_steps(steps, executor, workers or default or 1)
        return dict(zip(map(_hashable, keys), results, strict=True))

    def map(
        self,
        function: Callable[[Any], Any],
        plan: Plan[Any],
        executor: Executor | None,
        workers: int | None,
    ) -> list[Any]:
        if not isinstance(plan, Plan) or plan._run is not self._run:
            raise UsageError(
                "map() takes a plan of this job, such as job.files(...). For plain keys, use "
                "partitions()."
            )
        source = plan._source.for_worker()
        check_executor(self._run, executor, [function, source])
        self._reserve([], [function])
        name = self._full(source.name)
        tasks = (
            (f"increment {claim.record.id}", self._task(name, function, (source, claim)))
            for claim in plan._claims()
        )
        order: list[str] = []
        default = MOST_THREADS if executor else DEFAULT_THREADS
        results = self._gather(_noting(order, tasks), executor, workers or default)
        return [results[key] for key in order]

    def _run_steps(
        self, steps: Mapping[str, Callable[[Any], Any]], executor: Executor | None, workers: int
    ) -> list[Any]:
        finished = {name: record for name in steps if (record := self._finished(name))}
        results = {name: values.decode(record.progress.result) for name, record in finished.items()}
        tasks = ((name, self._task(name, steps[name])) for name in steps if name not in finished)
        results.update(self._gather(tasks, executor, workers))
        return [results[name] for name in steps]

    def _gather(
        self, tasks: Iterable[tuple[str, Task]], executor: Executor | None, workers: int
    ) -> dict[str, Any]:
        results, failures = {}, {}
        for name, outcome in run_all(
            self._run, tasks, executor, values.positive(workers, "workers")
        ):
            self._note(name, outcome)
            results[name] = outcome.result
            if outcome.error:
                failures[name] = outcome.error
        self._run.instance.check()
        if failures:
            raise work_failed(failures)
        return results

    def _task(self, name: str, function: Callable[..., Any], increment: Any = None) -> Task:
        self._run.instance.has_steps = True
        return Task(self._start, self._heritage, name, function, self._run, increment)

    def _note(self, name: str, outcome: Outcome) -> None:
        self._run.failures.pop(name, None)
        self._run.steps_have_source |= outcome.has_source
        if outcome.error:
            self._used.discard(name)  # it may be tried again
            self._run.failed(name, outcome.error)

    def _finished(self, name: str) -> IncrementRecord | None:
        if not self._resumed:
            return None
        record = self._run.instance.read(lambda db: ledger.own(db, name, self._heritage.scope_id))
        return record if is_finished(record) else None

    def _reserve(self, names: list[str], functions: list[Any]) -> list[str]:
        self._run.check()
        for function in functions:
            if not callable(function):
                raise UsageError(
                    f"A step needs a function, not {function!r}. Pass it without calling it."
                )
        full = self._check_unique(names)
        self._run.free_target("a step")
        self._used.update(full)
        return full

    def _check_unique(self, names: list[str]) -> list[str]:
        full = [self._full(name) for name in names]
        for name, times in Counter(full).items():
            if times > 1 or name in self._used:
                raise UsageError(
                    f"The step {name} comes twice in this run, and a resumed run could not tell "
                    "the two apart. Give each step and each partition a name or key of its own."
                )
        return full

    def _full(self, name: str) -> str:
        values.checked_name(name, "A step's name")
        return values.checked_name(f"{self._run.instance.job.name}/{name}", "A step's full name")

    @staticmethod
    def _partition(name: str, key: Any) -> str:
        text = values.key_text(key, f"A key of {name!r}")
        return f"{name}/{text if text.isprintable() and text == text.strip() else ascii(text)}"


def _hashable(key: Any) -> Any:
    try:
        hash(key)
    except TypeError:
        return values.key_text(key, "A key")
    return key


def _noting(order: list[str], tasks: Iterable[tuple[str, Task]]) -> Iterator[tuple[str, Task]]:
    for name, task in tasks:
        order.append(name)
        yield name, task
