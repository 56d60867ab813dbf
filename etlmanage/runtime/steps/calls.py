"""The steps of a run: which are finished already, and what the others returned."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from etlmanage.errors import UsageError
from etlmanage.ledger.runs.starts import Start
from etlmanage.model import encoding
from etlmanage.model.limits import MAX_INTEGER, checked_name, positive
from etlmanage.runtime.handout import Handout
from etlmanage.runtime.run import Run, Spec
from etlmanage.runtime.steps import partitions
from etlmanage.runtime.steps.executors import check_executor, run_all
from etlmanage.runtime.steps.stored import own_increments
from etlmanage.runtime.steps.task import IncrementTask, Outcome, Task
from etlmanage.secrets import masking
from etlmanage.secrets.error_text import work_failed

DEFAULT_THREADS = 4
MOST_THREADS = 32
"""For `parallel`, and also how many increments `map` claims ahead for an executor."""

Body = Callable[..., Any]


class Steps:
    """One call that starts steps of `run`, on `executor` if they run side by side."""

    def __init__(self, run: Run, executor: Executor | None = None, workers: int | None = None):
        run.require_running("A step")
        self._run, self._executor = run, executor
        self._workers = None if workers is None else positive(workers, "workers")

    def one(self, name: str, function: Body) -> Any:
        full = self._full(name)
        with self._working_on([full], []):
            if finished := self._finished([full]):
                return finished[full]
            task = Task(self._spec(full), function, self._run)
            try:
                outcome = task.run()
            except BaseException as error:
                self._note(task, Outcome(error=error))
                raise
            self._note(task, outcome)
        if outcome.exit:
            raise outcome.exit
        return outcome.result

    def parallel(self, steps: Mapping[str, Body]) -> dict[str, Any]:
        named = {self._full(name): function for name, function in steps.items()}
        with self._working_on(named, steps.values()):
            return dict(zip(steps, self._run_steps(named, {}, MOST_THREADS), strict=True))

    def partitions(self, name: str, function: Body, keys: Iterable[Any]) -> dict[Any, Any]:
        full = self._full(name)
        with self._working_on([full], [function]):
            named = partitions.agreed(self._run, full, keys)
            steps = {step: partial(_with_key, function, key) for step, key in named.items()}
            most = MAX_INTEGER if self._executor else DEFAULT_THREADS
            results = self._run_steps(steps, named, most)
        return dict(zip(map(partitions.hashable, named.values()), results, strict=True))

    def map(self, function: Body, handout: Handout) -> list[Any]:
        source = handout.source.for_worker()
        spec = self._spec(self._full(source.name), concurrent=True)
        most = MOST_THREADS if self._executor else DEFAULT_THREADS
        with self._working_on([], [function, source]):
            claims = handout.claims()
            tasks = (IncrementTask(spec, function, self._run, source, one) for one in claims)
            # Upserts go in order, or an older increment's values could land on top of newer ones.
            # Those that have keys in common would wait for each other's locks.
            output = self._run.output
            return self._gather(tasks, 1 if output.upserts or output.keys else most)

    @contextmanager
    def _working_on(self, names: Collection[str], sent: Iterable[Any]) -> Iterator[None]:
        run, inside = self._run, self._run.innermost()
        run.check()
        check_executor(run, self._executor, sent)
        is_mapped = inside and inside.record.job_id != run.ledger.job.id  # it has its step's name
        if is_mapped or (inside and run.output.target.promises.receipts and not run.unit.target):
            raise UsageError(
                f"A step cannot start inside {inside}: it would finish apart from it, and be "
                "skipped when the increment is tried again. Call the function directly, or put "
                "the loop inside the step."
            )
        run.free_target("a step")
        with run.steps.taking(names):
            yield

    def _run_steps(
        self, steps: Mapping[str, Body], keys: Mapping[str, Any], most: int
    ) -> list[Any]:
        results = self._finished(steps)
        left = [name for name in steps if name not in results]
        tasks = (Task(self._spec(one, keys.get(one)), steps[one], self._run) for one in left)
        results.update(zip(left, self._gather(tasks, most), strict=True))
        return [results[name] for name in steps]

    def _gather(self, tasks: Iterable[Task], most: int) -> list[Any]:
        """The results, in the order of the tasks. `most` is the default of `workers`."""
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

        run_all(self._run, map(placed, tasks), self._executor, self._workers or most, report)
        self._run.check_alive()
        if failures:
            raise work_failed(failures)
        return results

    def _spec(self, name: str, key: Any = None, *, concurrent: bool = False) -> Spec:
        run, job = self._run, self._run.ledger.job
        shown = masking.shown(job.shown + name.removeprefix(job.name), key)
        start = Start(
            name=name,
            shown_name=None if shown == name else shown,
            work_item=job.work_item,
            declared=run.output.declared,
            values=run.spec.start.values,
            parent=run.ledger.link,
            owner_id=job.family_id,
            scope_id=run.scope_id,
            concurrent=concurrent,
        )
        return replace(run.spec, start=start)

    def _note(self, task: Task, outcome: Outcome) -> None:
        self._run.failures.pop(task.label, None)
        self._run.steps.any_with_source |= outcome.has_source
        if outcome.error is not None:
            self._run.failed(task.label, outcome.error)

    def _finished(self, names: Collection[str]) -> dict[str, Any]:
        """The results of those that an earlier try has finished."""
        run, me = self._run, self._run.ledger
        if not run.is_resumed and not run.steps.any_failed:
            return {}
        found = me.read(own_increments, run.scope_id, names, me.job.work_item)
        finished = {name: one for name, one in found.items() if one.is_settled_step}
        for name in finished:
            run.failures.pop(name, None)  # its worker may have died just after it finished
        return {name: encoding.decode(one.progress.result) for name, one in finished.items()}

    def _full(self, name: str) -> str:
        checked_name(name, "A step's name")
        return checked_name(f"{self._run.ledger.job.name}/{name}", "A step's full name")


def _with_key(function: Body, key: Any, run: Run) -> Any:
    return function(run, key)
