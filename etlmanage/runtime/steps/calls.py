"""The steps of a run: which are finished already, and what the others returned."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from etlmanage.errors import UsageError
from etlmanage.ledger.runs.starts import Start
from etlmanage.model import encoding
from etlmanage.model.limits import MAX_INTEGER, checked_name, checked_positive
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.handout import Handout
from etlmanage.runtime.run import Run, Spec
from etlmanage.runtime.steps import partitions
from etlmanage.runtime.steps.executors import call_all, check_executor, run_all
from etlmanage.runtime.steps.stored import own_increments
from etlmanage.runtime.steps.task import IncrementTask, Outcome, Task
from etlmanage.secrets import masking
from etlmanage.secrets.error_text import work_failed
from etlmanage.sources.base import Source

DEFAULT_THREADS = 4
MOST_THREADS = 32
"""The default for `parallel`, and how many increments `map` claims ahead for an executor."""

StepFunction = Callable[..., Any]
S = TypeVar("S", bound=Source)


class Steps:
    """One call that starts steps of `run`, on `executor` if they run side by side."""

    def __init__(self, run: Run, executor: Executor | None = None, workers: int | None = None):
        run.require_running("A step")
        self._run = run
        self._executor = executor
        self._workers = None if workers is None else checked_positive(workers, "workers")

    def single(self, name: str, function: StepFunction) -> Any:
        full_name = self._full_name(name)
        with self._starting([full_name], sent_to_workers=[]):
            if earlier_results := self._earlier_results([full_name]):
                return earlier_results[full_name]
            task = Task(self._spec(full_name, self._shown_name(name)), function, self._run)
            try:
                outcome = task.run()
            except BaseException as error:
                self._note_outcome(task, Outcome(error=error))
                raise
            self._note_outcome(task, outcome)
        if outcome.exit:
            raise outcome.exit
        return outcome.result

    def parallel(self, steps: Mapping[str, StepFunction]) -> dict[str, Any]:
        functions = {self._full_name(name): function for name, function in steps.items()}
        with self._starting(functions, sent_to_workers=steps.values()):
            shown_names = dict(zip(functions, map(self._shown_name, steps), strict=True))
            results = self._run_steps(functions, shown_names, default_workers=MOST_THREADS)
            return dict(zip(steps, results, strict=True))

    def partitions(self, name: str, function: StepFunction, keys: Iterable[Any]) -> dict[Any, Any]:
        full_name = self._full_name(name)
        with self._starting([full_name], sent_to_workers=[function]):
            shown_name = self._shown_name(name)
            key_by_step = partitions.choose_keys(self._run, full_name, shown_name, keys)
            shown_names = partitions.shown_names(full_name, shown_name, key_by_step)
            functions = {
                step: partial(_call_with_key, function, key) for step, key in key_by_step.items()
            }
            default_workers = MAX_INTEGER if self._executor else DEFAULT_THREADS
            results = self._run_steps(functions, shown_names, default_workers)
        return dict(zip(map(partitions.hashable, key_by_step.values()), results, strict=True))

    def map(self, function: StepFunction, handout: Handout) -> list[Any]:
        source = handout.source.for_worker()
        full_name = self._full_name(source.name)
        spec = self._spec(full_name, self._shown_name(source.name), concurrent=True)
        if self._run.output.upserts or self._run.output.keys:
            # Upserts go in order, or an older increment's values could land on top of newer ones.
            # Increments that have keys in common would wait for each other's locks.
            default_workers = 1
        else:
            default_workers = MOST_THREADS if self._executor else DEFAULT_THREADS
        with self._starting([], sent_to_workers=[function, source]):
            claims = handout.claims()
            tasks = (IncrementTask(spec, function, self._run, source, claim) for claim in claims)
            return self._run_tasks(tasks, default_workers)

    # For a mirror, whose sources are many, and mostly have no increment to load.

    def check_executor(self, sent_to_workers: Iterable[Any]) -> None:
        check_executor(self._run, self._executor, sent_to_workers)

    def call_each(self, functions: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Outcome]]:
        """Call functions that write nothing, and are no steps. Yields each's place and outcome."""
        return call_all(self._run, functions, self._executor, self._workers or MOST_THREADS)

    def load_each(
        self,
        function: StepFunction,
        claims: Iterable[tuple[S, Claim]],
        report: Callable[[S, Outcome], None],
    ) -> None:
        """Call `function(attempt)` in increments of several sources, each in its source's step."""
        source_by_task: dict[Task, S] = {}

        def tasks() -> Iterator[Task]:
            for source, claim in claims:
                name = source.name
                spec = self._spec(self._full_name(name), self._shown_name(name), concurrent=True)
                task = IncrementTask(spec, function, self._run, source, claim)
                source_by_task[task] = source
                yield task

        def note_and_report(task: Task, outcome: Outcome) -> None:
            self._note_outcome(task, outcome)
            report(source_by_task.pop(task), outcome)

        with self._starting([], sent_to_workers=[]):
            workers = self._workers or MOST_THREADS
            run_all(self._run, tasks(), self._executor, workers, note_and_report)
        self._run.check_alive()

    @contextmanager
    def _starting(self, names: Collection[str], sent_to_workers: Iterable[Any]) -> Iterator[None]:
        """Check that steps may start here, and reserve their names while they run."""
        run = self._run
        attempt = run.attempts.innermost()
        run.check()
        check_executor(run, self._executor, sent_to_workers)
        if attempt:
            # An increment of `map` belongs to the job, and is loaded by a step.
            is_mapped = attempt.record.job_id != run.ledger.job.id
            commits_alone = run.output.target.promises.receipts and not run.unit.target
            if is_mapped or commits_alone:
                raise UsageError(
                    f"A step cannot start inside {attempt}: it would finish apart from it, and be "
                    "skipped when the increment is tried again. Call the function directly, or put "
                    "the loop inside the step."
                )
        run.free_target("a step")
        with run.steps.reserving(names):
            yield

    def _run_steps(
        self,
        functions: Mapping[str, StepFunction],
        shown_names: Mapping[str, str],
        default_workers: int,
    ) -> list[Any]:
        """Run the steps that are not finished, and return the results of all, in their order."""
        results = self._earlier_results(functions)
        unfinished = [name for name in functions if name not in results]
        tasks = (
            Task(self._spec(name, shown_names[name]), functions[name], self._run)
            for name in unfinished
        )
        results.update(zip(unfinished, self._run_tasks(tasks, default_workers), strict=True))
        return [results[name] for name in functions]

    def _run_tasks(self, tasks: Iterable[Task], default_workers: int) -> list[Any]:
        """Run the tasks side by side, and return the results in the order of the tasks."""
        results: list[Any] = []
        result_index: dict[Task, int] = {}
        failures: dict[str, BaseException] = {}

        def numbered_tasks() -> Iterator[Task]:
            for task in tasks:
                result_index[task] = len(results)
                results.append(None)
                yield task

        def report(task: Task, outcome: Outcome) -> None:
            self._note_outcome(task, outcome)
            results[result_index.pop(task)] = outcome.result
            if outcome.error is not None:
                failures[task.label] = outcome.error

        workers = self._workers or default_workers
        run_all(self._run, numbered_tasks(), self._executor, workers, report)
        self._run.check_alive()
        if failures:
            raise work_failed(failures)
        return results

    def _spec(self, full_name: str, shown_name: str, *, concurrent: bool = False) -> Spec:
        run = self._run
        job = run.ledger.job
        start = Start(
            name=full_name,
            shown_name=None if shown_name == full_name else shown_name,
            work_item=job.work_item,
            declared=run.output.declared,
            values=run.spec.start.values,
            parent=run.ledger.link,
            owner_id=job.family_id,
            scope_id=run.scope_id,
            job_run_id=run.ledger.looks.job_run_id,
            concurrent=concurrent,
        )
        return replace(run.spec, start=start)

    def _note_outcome(self, task: Task, outcome: Outcome) -> None:
        self._run.failures.pop(task.label, None)
        if outcome.has_source:
            self._run.steps.any_with_source = True
        if outcome.error is not None:
            self._run.note_failure(task.label, outcome.error)

    def _earlier_results(self, names: Collection[str]) -> dict[str, Any]:
        """By name, the results of the steps that an earlier try has finished."""
        run = self._run
        if not run.is_resumed and not run.steps.any_failed:
            return {}
        records = run.ledger.read(own_increments, run.scope_id, names, run.ledger.job.work_item)
        results = {}
        for name, record in records.items():
            if record.is_settled_step:
                run.failures.pop(name, None)  # its worker may have died just after it finished
                results[name] = encoding.decode(record.progress.result)
        return results

    def _full_name(self, name: str) -> str:
        checked_name(name, "A step's name")
        return checked_name(f"{self._run.ledger.job.name}/{name}", "A step's full name")

    def _shown_name(self, name: str) -> str:
        """Each part of a full name is masked by itself, so that no mask runs on into the next."""
        return f"{self._run.ledger.job.shown}/{masking.shown(name)}"


def _call_with_key(function: StepFunction, key: Any, run: Run) -> Any:
    return function(run, key)
