"""`job_instance`: the way into a run."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar, cast

from sqlalchemy import TableClause

from etlmanage import callbacks, values
from etlmanage.db import Database, DatabaseSpec
from etlmanage.errors import UsageError
from etlmanage.increment.atomic import Atomic
from etlmanage.increment.run import Output, Run
from etlmanage.instance import process
from etlmanage.instance.live import Instance, Link
from etlmanage.instance.start import Start
from etlmanage.job import arguments, context, lifecycle
from etlmanage.job.job import Job
from etlmanage.records import InstanceStatus
from etlmanage.store import schema
from etlmanage.windows import Duration, parse_duration

Function = TypeVar("Function", bound=Callable[..., Any])


class job_instance:
    """Record a block, or each call of a decorated function, as one run of the job `name`.

    If the start cannot be recorded, the block does not run. Its exception is re-raised unchanged.

    Args:
        version: Defaults to the script's git commit.
        work_item: A tenant, a country: each has its own state.
        params: Which piece of work this is. A run resumes the latest unsuccessful one with the
            same params. Secrets in them are masked.
        external_id: A scheduler's id for the run.
        url: The control database. Defaults to the enclosing instance's, ETLMANAGE_URL, or the
            nearest etlmanage.db at or above the script.
        target: The database that the job writes to, through `connection`.
        tables: Target tables with an `increment_id` column, from which a replay deletes.
        cleanup: Takes an increment's output back where `tables` cannot.
        upserts: The job overwrites its own rows, so nothing needs clearing.
        atomic: All of the job commits at once, or none. Defaults to ETLMANAGE_ATOMIC.
        concurrent: Run beside other instances of the job, sharing its increments.
        wait: How long to queue behind a live instance.
        resume: Whether to resume an unsuccessful run, where params do not say.
        expect_every: `etlmanage check` reports the job when it has not succeeded for this long.

    Raises:
        AlreadyRunning: The job has a live instance.
        LedgerMismatch: The ledger and the target's receipts disagree.
        UnfinishedRun: An earlier run without params left finished steps.
        WorkFailed: At the end, if the block caught the failure of an increment or a step.
        Superseded: This instance was declared dead.
    """

    _folder = staticmethod(process.script_folder)
    """Where the search for etlmanage.db and for the git commit begins."""

    def __init__(
        self,
        name: str,
        *,
        version: str | None = None,
        work_item: object = None,
        params: Mapping[str, Any] | None = None,
        external_id: object = None,
        url: DatabaseSpec | None = None,
        target: DatabaseSpec | None = None,
        tables: Iterable[str | TableClause] = (),
        cleanup: Callable[[Any], object] | None = None,
        upserts: bool = False,
        atomic: bool | None = None,
        concurrent: bool = False,
        wait: Duration = 0,
        resume: bool | None = None,
        expect_every: Duration | None = None,
    ) -> None:
        if callable(name):
            raise UsageError('The decorator needs the name of the job: @job_instance("name").')
        name = values.checked_name(name, "The job's name")
        arguments.check_flags(upserts=upserts, atomic=atomic, concurrent=concurrent, resume=resume)
        self._url = url
        self._atomic = atomic
        self._resume = resume
        self._params = arguments.params_of(params)
        self._output = arguments.output_of(target, tables, cleanup, upserts)
        expected = None if expect_every is None else parse_duration(expect_every, "expect_every")
        self._start = Start(
            name=name,
            work_item=arguments.work_item_of(work_item),
            declared=arguments.declaration(
                self._output, math.ceil(expected.total_seconds()) if expected else None
            ),
            values={
                "version": arguments.text_of(version, "version", 255),
                "external_id": arguments.text_of(external_id, "external_id", 1024),
                "params": self._params.shown,
                "tokens_hash": self._params.identity.exact,
            },
            params_hash=self._params.identity.work,
            concurrent=concurrent,
            wait=parse_duration(wait, "wait") if wait else timedelta(0),
        )
        self._open: list[Job] = []

    def __enter__(self) -> Job:
        job = self._begin()
        self._open.append(job)
        return job

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # One object may be entered by several threads, and its block left in another context.
        job = context.current.get()
        job = job if job in self._open else self._open[-1]
        self._open.remove(job)
        lifecycle.end(job, error)

    async def __aenter__(self) -> Job:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("A generator returns before its work is done. Use `with` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
                # Another decorator may hide what kind of function it is.
                was_lazy = inspect.isgeneratorfunction(inspect.unwrap(function))
                if inspect.iscoroutine(result) or was_lazy:
                    callbacks.refuse_lazy(result, "The decorated function")
                return result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    def _begin(self) -> Job:
        outer_job = context.enclosing()
        outer = outer_job._run if outer_job else None
        control = self._control(outer)
        _check_apart(control, self._output)
        instance = Instance(
            control, self._parent(control, outer), outer.instance if outer else None
        )
        run = Run(instance, self._output, self._start.name, self._transaction(instance, outer))
        run.concurrent = self._start.concurrent
        given = self._start.values
        start = replace(
            self._start,
            values={**given, "version": given["version"] or process.git_commit(self._folder())},
        )
        return lifecycle.begin_job(run, start, self._params, self._resume)

    def _control(self, outer: Run | None) -> Database:
        inherited = None
        if self._url is None:
            inherited = outer.instance.control if outer else context.inherited_control()
        return inherited or schema.locate(self._url, self._folder, create=True)

    def _parent(self, control: Database, outer: Run | None) -> Link | None:
        if outer and outer.instance.control.is_same(control):
            return outer.instance.link
        parent = context.inherited_parent(control)
        target = self._output.target
        shared = target is not None and os.environ.get(context.PARENT_ATOMIC) == target.name
        if shared and not outer and parent and parent.status is InstanceStatus.RUNNING:
            raise UsageError(
                f"{self._start.name} was started in another process or thread of the atomic job "
                f"{parent.job}, so it cannot share that job's transaction on {target}. Call it "
                "directly inside the block, or switch atomic off."
            )
        return context.link_to(parent) if parent else None

    def _transaction(self, instance: Instance, outer: Run | None) -> Atomic | None:
        target = self._output.target
        wanted = arguments.wants_atomic(self._atomic, self._output)
        while outer and target:
            if outer.atomic and outer.atomic.target.is_same(target):
                outer.check()
                return outer.atomic
            if outer.own and outer.output.target and outer.output.target.is_same(target):
                outer.free_target("a nested job")
            outer = outer.outer
        return Atomic(target, instance) if wanted and target else None


def _check_apart(control: Database, output: Output) -> None:
    if control.path and output.target and output.target.is_same(control):
        raise UsageError(
            f"The target and the control database are one SQLite file, {control.path}, which "
            "allows one writer at a time. Give the control database a file of its own."
        )
