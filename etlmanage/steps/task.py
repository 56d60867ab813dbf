"""One step, packed so that it can run in this thread, another one, or another process."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from sqlalchemy import Connection

from etlmanage.callbacks import refuse_lazy
from etlmanage.db import Database
from etlmanage.errors import EtlManageError, Stopped, UsageError
from etlmanage.increment.claims import Claim, accept, claim_again
from etlmanage.increment.run import Output, Run
from etlmanage.instance import liveness, signals
from etlmanage.instance.ending import describe, is_clean, trace_of
from etlmanage.instance.live import Link
from etlmanage.records import IncrementStatus
from etlmanage.sources.base import Source
from etlmanage.store import instances, ledger

POLL = 0.1
"""Seconds between looks at work that another thread or process is doing."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Heritage:
    """What a step takes over from its parent."""

    control: Database
    control_guid: str
    output: Output
    parent: Link
    work_item: str | None
    family: str
    family_id: int
    scope_id: int
    params: Mapping[str, Any]
    params_hash: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    has_source: bool = False
    error: BaseException | None = None


class Task:
    """Not a dataclass, which Dask would take apart and show, URLs and all."""

    def __init__(
        self,
        start: Starter,
        heritage: Heritage,
        name: str,
        body: Callable[[Any], Any],
        within: Run,
        increment: tuple[Source[Any], Claim] | None = None,
        shown_name: str | None = None,
    ) -> None:
        self.heritage = heritage
        self.name = name
        self.shown_name = shown_name
        self.within: Run | None = within
        """The parent, unless the task has left its process."""
        self.increment = increment
        self.exit: SystemExit | None = None
        """Set if the step ended with `sys.exit(0)`."""
        self._body = body
        self._start = start
        self._token = uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "within": None}

    def __dask_tokenize__(self) -> str:
        return self._token  # or Dask would answer a second try with the outcome of the first

    def __repr__(self) -> str:
        return f"<step {self.shown_name or self.name}>"

    @property
    def label(self) -> str:
        """What its failure is listed under."""
        return self.increment[1].record.label if self.increment else self.name

    def run(self) -> Outcome:
        """Raises Stopped, with nothing on record, if the parent has begun to stop."""
        if self.within:
            self.within.instance.check()
        else:
            parent, control = self.heritage.parent, self.heritage.control
            orders = control.transact(lambda db: instances.orders(db, [parent.id]), write=False)
            if orders.get(parent.guid):
                raise Stopped
        return self._start(self)

    def function(self, step: Any) -> Any:
        """The body of a step."""
        try:
            result = self._body(step)
            refuse_lazy(result, f"Step {self.name}")
            return result
        except SystemExit as error:
            if not is_clean(error):
                raise
            self.exit = error  # its work commits, so it needs a result by which it is skipped
            return None

    def load_increment(self, run: Run) -> Any:
        """The body of a task that `map` made."""
        assert self.increment
        source, offered = self.increment
        run.has_source = True
        claim = accept(run, offered) or _after_lost_worker(run, offered)
        if claim is None:
            return None
        with source.increment(run, claim) as increment:
            result = self._body(increment)
            refuse_lazy(result, "The function given to map()")
            if self.within is None:
                require_portable(result, f"The result for {increment}", "Return plain data.")
            return result


Starter = Callable[[Task], Outcome]
"""Runs a task as a child instance. The job layer provides it, so steps need not import that."""


def run_task(task: Task) -> Outcome:
    """What an executor calls. Errors come back as values, because not all of them can travel."""
    try:
        return task.run()
    except BaseException as error:
        if task.within:
            return Outcome(error=error)
        signals.exit_if_terminated()
        return Outcome(error=_portable(error))


def require_portable(
    value: object, what: str, move: str, dumps: Callable[[Any], bytes] = pickle.dumps
) -> None:
    try:
        dumps(value)
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to another process ({error}). {move}") from None


def _after_lost_worker(run: Run, offered: Claim) -> Claim | None:
    """An executor has sent the task a second time. None once the first try has finished it."""
    me = run.instance

    def is_held(connection: Connection) -> bool:
        liveness.bury(connection, instances.running(connection, me.job.id))
        record = ledger.get(connection, offered.record.id)
        return bool(record and record.status is IncrementStatus.RUNNING)

    while me.write(is_held):  # on another host, only its lease shows that it has died
        run.check()
        time.sleep(POLL)
    return claim_again(run, offered.source, offered.record, offered.record.piece)


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = EtlManageError(describe(error))
    vars(copy)["__notes__"] = [f"In the worker:\n{trace_of(error)}"]
    return copy
