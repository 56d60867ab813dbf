"""The object that a script holds while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, TypeVar, overload

from etlmanage.api import arguments
from etlmanage.api.handle import Callback, existing_handle
from etlmanage.api.increment import Increment, increment_for
from etlmanage.api.plan import Held, Plan
from etlmanage.api.plans import Plans
from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.errors import UsageError
from etlmanage.ledger.runs import instances
from etlmanage.model.records import InstanceRecord, InstanceStatus
from etlmanage.runtime import context
from etlmanage.runtime.run import Run, RunPhase

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from sqlalchemy import TableClause

    from etlmanage.mirror.choosing import TablesSpec
    from etlmanage.mirror.results import Mirrored
    from etlmanage.runtime.steps.calls import Steps
    from etlmanage.runtime.steps.chunked import Errors
    from etlmanage.targets.sql.connection import TargetConnection

T = TypeVar("T")
K = TypeVar("K")
Written = TypeVar("Written")


class Job(Plans):
    """A running instance of a job or of a step."""

    def __repr__(self) -> str:
        return f"<instance {self.id} of {self._inner.ledger.job.label}>"

    @property
    def id(self) -> int:
        return self._inner.ledger.id

    @property
    def guid(self) -> str:
        return self._inner.ledger.guid

    @property
    def name(self) -> str:
        """For a step, `job/step`."""
        return self._inner.ledger.job.name

    @property
    def work_item(self) -> str | None:
        return self._inner.ledger.job.work_item

    @property
    def params(self) -> Mapping[str, Any]:
        """As they were passed, secrets included. A step has its job's."""
        return self._inner.spec.params

    @property
    def parent_id(self) -> int | None:
        parent = self._inner.spec.start.parent
        return parent.id if parent else None

    @property
    def root_id(self) -> int:
        """The outermost instance around this one; a root's own id."""
        return self._inner.ledger.link.root_id

    @property
    def environ(self) -> dict[str, str]:
        """The variables that make a subprocess's instance a child of this one.

        They hold the control database's password. On the main thread `os.environ` has them
        already, with that password only if it was in the environment before.
        """
        return context.environ(self._inner, with_password=True)

    def previous(self, status: str | None = "succeeded") -> InstanceRecord | None:
        """The latest earlier run of this job and work item with that status (None: any)."""
        ledger = self._inner.ledger
        try:
            wanted = None if status is None else InstanceStatus(str(status).lower())
        except ValueError:
            raise UsageError(
                f"No status is called {status!r}. Use one of: {', '.join(InstanceStatus)}."
            ) from None
        return ledger.read(instances.previous, ledger.job.id, ledger.id, wanted)

    def count(self, **counts: int) -> None:
        """Add to `input`, `output`, `updated`, `rejected`, `deleted` or a name of your own.

        Thread-safe, with no I/O. Inside an increment the counts are that increment's too, and
        count only if it commits.
        """
        self._inner.require_running("count()")
        attempt = self._inner.attempts.innermost()
        tally = attempt.pending if attempt else self._inner.counts
        tally.add(counts)

    # A job without a source is itself one increment.

    @property
    def increment_id(self) -> int:
        """For the `increment_id` column: `id` on a first try, and the same when the job resumes."""
        if self._inner.phase is RunPhase.ENDED or self._inner.own:
            return self._inner.origin_id
        if self._inner.has_source:
            raise UsageError(
                "A job with a source has no increment of its own. Use the id of the increment "
                "that you are loading."
            )
        return self._inner.own_attempt().record.id

    @property
    def attempt(self) -> int:
        return self._inner.own.record.attempts if self._inner.own else 1

    @property
    def is_replay(self) -> bool:
        return bool(self._inner.own and self._inner.own.is_replay)

    @property
    def connection(self) -> TargetConnection:
        """The target, in a transaction that commits at each checkpoint and on success."""
        if self._inner.output.target.name is None:
            raise UsageError("This job has no connection. Pass target= to job_instance.")
        return self._own_increment("connection").connection

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction."""
        return self.connection.dbapi

    @property
    def position(self) -> Any:
        """The last committed checkpoint of this piece of work, or None."""
        return self._inner.own.position if self._inner.own else None

    def write(
        self, table: str | TableClause, rows: Any, *, timezone: str | tzinfo | None = None
    ) -> int:
        """Write rows under `increment_id`, and return how many. See `Increment.write`."""
        return self._own_increment("write()").write(table, rows, timezone=timezone)

    def delete_missing(
        self,
        table: str | TableClause,
        present: Iterable[Any],
        *,
        max_share: float = 0.5,
        timezone: str | tzinfo | None = None,
    ) -> int:
        """Delete the rows of a table of `keys=` whose keys are not among `present`.

        That is all keys which the source still has: values, tuples, a result or a frame. Only rows
        that this job and work item had loaded before this run are deleted. They are counted as
        `deleted`, and consumers follow. More than `max_share` of the rows, if that is over 100 or
        `present` is empty, raises SourceError until the finding `mass_delete` is accepted.
        `timezone` is as in `write`.
        """
        arguments.check_share(max_share)
        if self._inner.attempts.innermost():
            raise UsageError(
                "delete_missing() concerns all increments, so it cannot be part of one. Call it "
                "after the loop."
            )
        attempt = self._own_increment("delete_missing()").__inner__()
        return attempt.delete_missing(table, present, max_share, arguments.zone(timezone))

    def checkpoint(self, value: Any = None) -> None:
        """Commit the work so far together with `value`. See `Increment.checkpoint`."""
        self._own_increment("checkpoint()").checkpoint(value)

    def chunks(self, items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
        """Yield lists and commit each; a resumed run skips them. See `Increment.chunks`."""
        return self._own_increment("chunks()").chunks(items, size)

    def mirror(
        self,
        db: DatabaseSpec,
        tables: TablesSpec | None = None,
        *,
        exclude: str | Iterable[str] = (),
        exclude_columns: str | Iterable[str] = (),
        target_schema: str | None = None,
        max_share: float = 0.5,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> dict[str, Mirrored]:
        """Keep tables of the target equal to those of `db`: their rows, and their columns.

        `tables` is a name or pattern, a list of them, or a mapping from a name in the target to a
        table's name, a `select()` or SQL text. The default is every table of the default schema.
        `exclude` takes names and patterns, and `exclude_columns` such as "users.password".
        A table that has shrunk by more than `max_share`, and over 100 rows, waits for an `accept`.

        Returns, by table, its `rows` and how many were `inserted` and `deleted`. If tables fail,
        the others are done first, and then it raises WorkFailed.
        """
        from etlmanage.mirror.call import MirrorCall
        from etlmanage.mirror.choosing import Request

        arguments.check_share(max_share)
        call = MirrorCall(
            self._inner,
            open_database(db, Role.SOURCE),
            Request.of(tables, exclude, exclude_columns, target_schema),
            max_share=max_share,
            executor=executor,
            workers=workers,
        )
        return call.run()

    # Steps.

    def step(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `function(step, *args, **kwargs)` as the child instance `job/name`.

        Its result must be JSON. A resumed run skips a finished step without a source and returns
        that result. Its exception is re-raised unchanged.
        """
        call = Callback(function, "A step", job_for)
        result: T = self._steps().single(name, lambda step: call(step, *args, **kwargs))
        return result

    def parallel(
        self,
        steps: Mapping[str, Callable[[Job], T]],
        *,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> dict[str, T]:
        """Run steps side by side, and return their results by name.

        One failure lets the others finish, and then raises WorkFailed.
        """
        if not isinstance(steps, Mapping):
            raise UsageError('parallel() takes the steps by name: {"customers": load_customers}.')
        calls = {name: Callback(function, "A step", job_for) for name, function in steps.items()}
        return self._steps(executor, workers).parallel(calls)

    def partitions(
        self,
        name: str,
        function: Callable[[Job, K], T],
        keys: Iterable[K],
        *,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> dict[K, T]:
        """Run `function(step, key)` as the step `job/name/key` for each key, side by side.

        A resumed run skips the finished keys. It also finishes those that are half done and no
        longer given, and drops those that are no longer given and have committed nothing.
        """
        call = Callback(function, "A step", job_for)
        return self._steps(executor, workers).partitions(name, call, keys)

    def map(
        self,
        function: Callable[[Held], T],
        plan: Plan[Held],
        *,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> list[T]:
        """Run `function(increment)` inside each increment of `plan`, side by side."""
        if not isinstance(plan, Plan) or plan.__inner__().run is not self._inner:
            raise UsageError(
                "map() takes a plan of this job, such as job.files(...). For plain keys, use "
                "partitions()."
            )
        call = Callback(function, "A step", increment_for)
        return self._steps(executor, workers).map(call, plan.__inner__())

    @overload
    def chunked(
        self,
        name: str,
        *,
        read: Callable[[Job], Iterable[T]],
        process: Callable[[T], Written | None],
        write: Callable[[Job, list[Written]], object],
        size: int = ...,
        skip: Errors = ...,
        skip_limit: int = ...,
        retry: Errors = ...,
        retry_limit: int = ...,
    ) -> dict[str, int]: ...

    @overload
    def chunked(
        self,
        name: str,
        *,
        read: Callable[[Job], Iterable[T]],
        write: Callable[[Job, list[T]], object],
        size: int = ...,
        skip: Errors = ...,
        skip_limit: int = ...,
        retry: Errors = ...,
        retry_limit: int = ...,
    ) -> dict[str, int]: ...

    def chunked(
        self,
        name: str,
        *,
        read: Callable[[Job], Iterable[Any]],
        process: Callable[[Any], Any] | None = None,
        write: Callable[[Job, list[Any]], object],
        size: int = 1000,
        skip: Errors = (),
        skip_limit: int = 10,
        retry: Errors = (),
        retry_limit: int = 3,
    ) -> dict[str, int]:
        """A step that reads items, processes each, and writes and commits them `size` at a time.

        A processor that returns None filters the item. An item that raises one of `skip` is left
        out and kept with its error; more than `skip_limit` of them raise WorkFailed. A call that
        raises one of `retry` is repeated up to `retry_limit` times, with growing pauses.
        Returns the counts `input`, `output`, `rejected` and `filtered`, which it makes for you.
        """
        from etlmanage.runtime.steps.chunked import Chunked

        chunked = Chunked(
            read=read,
            process=process,
            write=write,
            size=size,
            skip=skip,
            skip_limit=skip_limit,
            retry=retry,
            retry_limit=retry_limit,
        )
        chunked.check_arguments()
        return self.step(name, lambda step: chunked.run(step, step.__inner__().own_attempt()))

    def _own_increment(self, what: str) -> Increment:
        """The increment that the job itself is. Raises UsageError where `what` would be unsafe."""
        run = self._inner
        run.require_running(what)
        if run.steps.calls_under_way and not run.unit.target:
            raise UsageError(
                f"job.{what} of {self.name} was used while one of its steps was running, so the "
                f"step could be done and that work lost. Use the {what} of the step or increment "
                "that the function is given."
            )
        if run.attempts.innermost() and not run.unit.target:
            raise UsageError(
                f"job.{what} is not part of the open increment, so its work would not commit with "
                f"it. Use the increment's own {what}."
            )
        own: Increment = increment_for(run.own_attempt())
        return own

    def _steps(self, executor: Executor | None = None, workers: int | None = None) -> Steps:
        from etlmanage.runtime.steps.calls import Steps

        return Steps(self._inner, executor, workers)


def job_for(run: Run) -> Job:
    job: Job = existing_handle(run) or Job(run)
    return job


def current_job() -> Job:
    """The innermost instance around the caller: for a decorated function, or code deep inside."""
    if run := context.enclosing():
        return job_for(run)
    raise UsageError("No job is running here. Call this inside `with job_instance(...)`.")
