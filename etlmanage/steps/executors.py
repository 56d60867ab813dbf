"""Running tasks side by side on any concurrent.futures executor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any, TypeVar

from etlmanage.errors import EtlManageError, UsageError
from etlmanage.increment.run import Run
from etlmanage.instance import liveness
from etlmanage.steps.task import Outcome, Task, run_task
from etlmanage.store import instances

K = TypeVar("K")

STOP_GRACE = 10.0
"""Seconds that a stopping job waits for its workers to roll back."""


def check_executor(run: Run, executor: Executor | None, sent: Iterable[Any]) -> None:
    """Refuse, before any work begins, what could not run there."""
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return
    if not isinstance(executor, Executor):
        raise UsageError(
            f"executor= takes a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if run.atomic:
        raise UsageError(
            "An atomic job has one transaction, which another process cannot share. "
            "Leave executor= out, or switch atomic off."
        )
    sends_closures = type(executor).__module__.startswith("distributed")  # Dask does
    dumps = import_module("cloudpickle" if sends_closures else "pickle").dumps
    for one in (*sent, run.output.cleanup):
        try:
            dumps(one)
        except Exception as error:
            raise UsageError(
                f"{getattr(one, '__qualname__', one)!r} cannot be sent to another process "
                f"({error}). Define it at the top level of a module, without open connections, or "
                "use threads."
            ) from None


def run_all(
    run: Run, tasks: Iterable[tuple[K, Task]], executor: Executor | None, workers: int
) -> Iterator[tuple[K, Outcome]]:
    """Yield outcomes as they come, with at most `workers` tasks under way."""
    if run.atomic:
        for key, task in tasks:
            yield key, (outcome := run_task(task))
            if outcome.error:
                return
        return
    under_way: dict[Future[Outcome], K] = {}
    with ExitStack() as cleanup:
        if executor is None:
            executor = ThreadPoolExecutor(workers, "etlmanage-step")
            cleanup.callback(executor.shutdown, wait=False)
        try:
            for key, task in tasks:
                try:
                    under_way[executor.submit(run_task, task)] = key
                except Exception as error:  # a broken pool
                    yield key, Outcome(error=error)
                    break
                while len(under_way) >= workers:
                    yield from _finished(run, under_way)
        except Exception:  # the plan failed: let the others finish all the same
            while under_way:
                yield from _finished(run, under_way)
            raise
        else:
            while under_way:
                yield from _finished(run, under_way)
        finally:
            if under_way:
                _stop(run, under_way)


def _finished(run: Run, under_way: dict[Future[Outcome], K]) -> Iterator[tuple[K, Outcome]]:
    done, _ = wait(under_way, timeout=0.5, return_when=FIRST_COMPLETED)
    run.instance.check()
    for future in done:
        key = under_way.pop(future)
        try:
            outcome = future.result()
        except Exception as error:  # its worker died, or the task could not travel
            me = run.instance
            me.write(lambda db: liveness.bury(db, instances.running(db, me.job.family_id)))  # noqa: B023
            outcome = Outcome(error=error)
        yield key, outcome


def _stop(run: Run, under_way: dict[Future[Outcome], K]) -> None:
    me = run.instance
    begun = [future for future in under_way if not future.cancel()]
    with suppress(EtlManageError):
        me.write(
            lambda db: instances.request_stop(
                db, [one.id for one in instances.descendants(db, me.id)]
            )
        )
    wait(begun, timeout=STOP_GRACE)
