"""The object that a script holds while it runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from etlmanage import callbacks
from etlmanage.errors import UsageError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim, claim_new
from etlmanage.increment.run import Run
from etlmanage.job import context
from etlmanage.job.arguments import Params
from etlmanage.job.plans import Plans
from etlmanage.records import InstanceRecord, InstanceStatus, Piece
from etlmanage.store import instances
from etlmanage.target.connection import TargetConnection

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from etlmanage.sources.base import Held
    from etlmanage.sources.plan import Plan
    from etlmanage.steps.children import Children
    from etlmanage.steps.chunked import Errors

T = TypeVar("T")
K = TypeVar("K")
Written = TypeVar("Written")


class Job(Plans):
    """A running instance of a job or of a step."""

    def __init__(self, run: Run, params: Params, values: Mapping[str, Any]) -> None:
        super().__init__(run)
        self._params = params
        self._values = values
        self._children: Children | None = None
        self._lock = threading.RLock()
        self._is_increment = True
        self._result: str | None = None
        self._stays_open = False
        self._outer: Job | None = None
        self._work_on(self.id, self.id, resumed=False)

    def __repr__(self) -> str:
        return f"<instance {self.id} of {self._run.instance.job.label}>"

    @property
    def id(self) -> int:
        return self._run.instance.id

    @property
    def guid(self) -> str:
        return self._run.instance.guid

    @property
    def name(self) -> str:
        """For a step, `job/step`."""
        return self._run.instance.job.name

    @property
    def work_item(self) -> str | None:
        return self._run.instance.job.work_item

    @property
    def params(self) -> Mapping[str, Any]:
        """As they were passed, secrets included. A step has its job's."""
        return self._params.given

    @property
    def parent_id(self) -> int | None:
        parent = self._run.instance.parent
        return parent.id if parent else None

    @property
    def root_id(self) -> int:
        """The outermost instance around this one; a root's own id."""
        return self._run.instance.link.root_id

    @property
    def environ(self) -> dict[str, str]:
        """The variables that make a subprocess's instance a child of this one.

        They hold the control database's password. On the main thread `os.environ` has them
        already, with that password only if it was in the environment before.
        """
        return context.environ(self._run, with_password=True)

    def previous(self, status: str | None = "succeeded") -> InstanceRecord | None:
        """The latest earlier run of this job and work item with that status (None: any)."""
        me = self._run.instance
        try:
            wanted = None if status is None else InstanceStatus(str(status).lower())
        except ValueError:
            raise UsageError(
                f"No status is called {status!r}. Use one of: {', '.join(InstanceStatus)}."
            ) from None
        found = me.read(lambda db: instances.previous(db, me.job.id, me.id, wanted))
        if found is None:
            return None
        named = me.read(lambda db: instances.counters(db, found.id))
        return replace(found, counts={**named, **found.counts})

    def count(self, **counts: int) -> None:
        """Add to `input`, `output`, `updated`, `rejected`, `deleted` or a name of your own.

        Thread-safe, with no I/O. Inside an increment the counts are that increment's too, and
        count only if it commits.
        """
        self._require_running("count()")
        increment = self._run.innermost()
        (increment._commits.pending if increment else self._run.loose).add(counts)

    # A job without a source is itself one increment.

    @property
    def increment_id(self) -> int:
        """For the `increment_id` column: `id` on a first try, and the same when the job resumes."""
        if self._has_ended or self._run.own:
            return self._origin_id
        if self._run.has_source:
            raise UsageError(
                "A job with a source has no increment of its own. Use the id of the increment "
                "that you are loading."
            )
        return self._own().id

    @property
    def attempt(self) -> int:
        return self._run.own.attempt if self._run.own else 1

    @property
    def is_replay(self) -> bool:
        return bool(self._run.own and self._run.own.is_replay)

    @property
    def connection(self) -> TargetConnection:
        """The target, in a transaction that commits at each checkpoint and on success."""
        if self._run.output.target is None:
            raise UsageError("This job has no connection. Pass target= to job_instance.")
        return self._own_outside_increments("connection").connection

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction."""
        return self.connection.dbapi

    @property
    def position(self) -> Any:
        """The last committed checkpoint of this piece of work, or None."""
        return self._run.own.position if self._run.own else None

    def checkpoint(self, value: Any = None) -> None:
        """Commit the work so far together with `value`. See `Increment.checkpoint`."""
        self._own_outside_increments("checkpoint()").checkpoint(value)

    def chunks(self, items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
        """Yield lists and commit each; a resumed run skips them. See `Increment.chunks`."""
        return self._own_outside_increments("chunks()").chunks(items, size)

    # Steps.

    def step(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `function(step, *args, **kwargs)` as the child instance `job/name`.

        Its result must be JSON. A resumed run skips a finished step without a source and returns
        that result. Its exception is re-raised unchanged.
        """
        callbacks.require_plain(function, "A step")
        result: T = self._steps().step(name, lambda step: function(step, *args, **kwargs))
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
        return self._steps().parallel(steps, executor, workers)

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
        return self._steps().partitions(name, function, keys, executor, workers)

    def map(
        self,
        function: Callable[[Held], T],
        plan: Plan[Held],
        *,
        executor: Executor | None = None,
        workers: int | None = None,
    ) -> list[T]:
        """Run `function(increment)` inside each increment of `plan`, side by side."""
        return self._steps().map(function, plan, executor, workers)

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
        from etlmanage.steps.chunked import Chunked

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
        return self.step(name, lambda step: chunked.run(step, step._own()))

    def _work_on(self, origin_id: int, scope_id: int, *, resumed: bool) -> None:
        self._origin_id, self._scope_id, self._resumed = origin_id, scope_id, resumed
        self._stays_open = resumed and self._run.instance.job.owner_id is None

    @property
    def _piece(self) -> Piece:
        return Piece(scope_id=self._scope_id, params_hash=self._params.identity.work)

    def _own(self) -> Increment:
        with self._lock:
            if self._run.own is None:
                claim = claim_new(self._run, None, self._piece, id=self._origin_id)
                assert claim
                self._open_own(claim)
            assert self._run.own
            return self._run.own

    def _open_own(self, claim: Claim) -> None:
        self._run.own = Increment(self._run, claim, self._run.loose)
        self._run.own._open()

    def _own_outside_increments(self, what: str) -> Increment:
        self._require_running(what)
        if self._children:
            self._children.require_idle(what)
        if self._run.innermost() and not self._run.atomic:
            raise UsageError(
                f"job.{what} is not part of the open increment, so its work would not commit with "
                f"it. Use the increment's own {what}."
            )
        return self._own()

    def _steps(self) -> Children:
        from etlmanage.job.step import run_step
        from etlmanage.steps.children import Children
        from etlmanage.steps.task import Heritage

        self._require_running("A step")
        with self._lock:
            if self._children is None:
                run, me = self._run, self._run.instance
                heritage = Heritage(
                    control=me.control,
                    control_guid=run.control_guid,
                    output=run.output,
                    parent=me.link,
                    work_item=self.work_item,
                    family=run.family,
                    family_id=me.job.family_id,
                    scope_id=self._scope_id,
                    params=self.params,
                    params_hash=self._params.identity.work,
                    values=self._values,
                )
                self._children = Children(run, heritage, run_step, resumed=self._resumed)
            return self._children
