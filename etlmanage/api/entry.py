"""`job_instance`: the way into a run."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, cast

from sqlalchemy import TableClause

from etlmanage import checks
from etlmanage.api import arguments
from etlmanage.api.handle import Callback
from etlmanage.api.increment import increment_for
from etlmanage.api.job import Job, job_for
from etlmanage.db import DatabaseSpec
from etlmanage.db.database import close_source_files
from etlmanage.errors import UsageError
from etlmanage.ledger.runs.starts import Start
from etlmanage.model import callbacks
from etlmanage.model.limits import checked_name
from etlmanage.model.times import Duration, parse_duration
from etlmanage.monitor import listeners
from etlmanage.runtime import context, launch
from etlmanage.runtime.process import forks
from etlmanage.runtime.run import Spec
from etlmanage.system import process
from etlmanage.targets import open_target
from etlmanage.targets.job_output import Output

forks.register_hooks()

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
        target: The database that the job writes to, through `connection`, or the URL of a
            folder of Delta tables, such as "delta+s3://bucket/lake".
        tables: Target tables with an `increment_id` column, from which a replay deletes.
        keys: Such tables whose rows have a unique key, with its columns. `write` updates them.
        transient: Such tables that others delete from, so that an empty one is no finding.
        cleanup: Takes an increment's output back where `tables` cannot.
        upserts: The job overwrites its own rows, so nothing needs clearing.
        atomic: All of the job commits at once, or none. Defaults to ETLMANAGE_ATOMIC.
        concurrent: Run beside other instances of the job, sharing its increments.
        wait: How long to queue behind a live instance.
        resume: Whether to resume an unsuccessful run, where params do not say.
        expect_every: `etlmanage check` reports the job when it has not succeeded for this long.
        expect_rows: `(low, high)` for the output of a successful run, outside which `check` reports
            it. Each is None, a number, or a multiple of the median of recent runs, such as "5x".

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
        keys: Mapping[Any, Any] | None = None,
        transient: Iterable[str | TableClause] = (),
        cleanup: Callable[[Any], object] | None = None,
        upserts: bool = False,
        atomic: bool | None = None,
        concurrent: bool = False,
        wait: Duration = 0,
        resume: bool | None = None,
        expect_every: Duration | None = None,
        expect_rows: tuple[float | str | None, float | str | None] | None = None,
    ) -> None:
        if callable(name):
            raise UsageError('The decorator needs the name of the job: @job_instance("name").')
        name = checked_name(name, "The job's name")
        arguments.check_flags(upserts=upserts, atomic=atomic, concurrent=concurrent, resume=resume)
        self._url = url
        self._atomic = atomic
        self._resume = resume
        shown_params, self._identity = arguments.params_of(params)
        self._params = dict(params or {})
        self._output = _output_of(
            target, tables=tables, keys=keys, transient=transient, cleanup=cleanup, upserts=upserts
        )
        expect_seconds = _expected_seconds(expect_every)
        self._start = Start(
            name=name,
            work_item=arguments.work_item_of(work_item),
            declared={**self._output.declared, "expect_seconds": expect_seconds},
            values={
                "version": arguments.text_of(version, "version", 255),
                "external_id": arguments.text_of(external_id, "external_id", 1024),
                "params": shown_params,
                "tokens_hash": self._identity.exact,
                "params_hash": self._identity.work,
            },
            concurrent=concurrent,
            expected_rows=None if expect_rows is None else arguments.expected_rows(expect_rows),
            wait=parse_duration(wait, "wait") if wait else timedelta(0),
        )
        self._open_jobs: list[Job] = []

    def __enter__(self) -> Job:
        values = self._start.values
        version = values["version"] or process.git_commit(self._folder())
        spec = Spec(
            control=launch.find_control(self._url, self._folder),
            start=replace(self._start, values={**values, "version": version}),
            output=self._output,
            family=self._start.name,
            params=self._params,
            identity=self._identity,
            checks=checks.for_run,
            switch_listeners=listeners.follow_settings,
        )
        atomic = arguments.wants_atomic(self._atomic, self._output.target)
        job = job_for(launch.launch(spec, atomic=atomic, resume=self._resume))
        self._open_jobs.append(job)
        return job

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # One object may be entered by several threads, and its block left in another context.
        of_this_context = (
            job for job in self._open_jobs if job.__inner__() is context.current.get()
        )
        job = next(of_this_context, self._open_jobs[-1])
        self._open_jobs.remove(job)
        try:
            context.leave(job.__inner__(), error)
        finally:
            close_source_files()

    async def __aenter__(self) -> Job:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: Function) -> Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("A generator returns before its work is done. Use `with` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
                # Another decorator may hide what kind of function it is.
                wraps_generator = inspect.isgeneratorfunction(inspect.unwrap(function))
                if inspect.iscoroutine(result) or wraps_generator:
                    callbacks.refuse_lazy(result, "The decorated function")
                return result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))


def _output_of(
    target: DatabaseSpec | None,
    *,
    tables: Iterable[str | TableClause],
    keys: Mapping[Any, Any] | None,
    transient: Iterable[str | TableClause],
    cleanup: Callable[[Any], object] | None,
    upserts: bool,
) -> Output:
    key_by_table = arguments.table_keys(keys)
    all_tables = tuple(dict.fromkeys((*arguments.table_names(tables), *key_by_table)))
    transient_tables = arguments.transient_tables(all_tables, transient)
    output = Output(
        target=open_target(target).for_tables(all_tables, transient_tables),
        tables=all_tables,
        transient=transient_tables,
        keys=key_by_table,
        cleanup=None if cleanup is None else Callback(cleanup, "cleanup=", increment_for),
        upserts=bool(upserts),
    )
    output.target.check_tables(all_tables, key_by_table)
    return output


def _expected_seconds(expect_every: Duration | None) -> int | None:
    if expect_every is None:
        return None
    interval = parse_duration(expect_every, "expect_every")
    return math.ceil(interval.total_seconds()) if interval else None
