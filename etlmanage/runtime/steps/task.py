"""One step, packed so that it can run in this thread, another one, or another process."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from etlmanage.errors import EtlManageError, Stopped, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model import encoding
from etlmanage.model.callbacks import refuse_lazy
from etlmanage.model.records import IncrementRecord, IncrementStatus
from etlmanage.runtime import context
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.exits import is_clean
from etlmanage.runtime.process import signals
from etlmanage.runtime.run import Run, Spec
from etlmanage.runtime.steps.stored import own_increments
from etlmanage.runtime.units import Unit
from etlmanage.secrets.error_text import describe, trace_of
from etlmanage.sources.base import Source

POLL = 0.1
"""Seconds between looks at work that another thread or process is doing."""


@dataclass(frozen=True)
class Outcome:
    result: Any = None
    has_source: bool = False
    error: BaseException | None = None
    exit: SystemExit | None = None
    """Set if the step ended with `sys.exit(0)`."""


class Task:
    """A step that calls `function(run)`. Not a dataclass, which Dask would take apart and show."""

    def __init__(self, spec: Spec, function: Callable[[Any], Any], parent: Run) -> None:
        self.spec, self.function = spec, function
        self.label = self.name = spec.start.name
        self.parent: Run | None = parent
        """None once the task has left its process."""
        self._token = uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "parent": None}

    def __dask_tokenize__(self) -> str:
        return self._token  # or Dask would answer a second try with the outcome of the first

    def __repr__(self) -> str:
        return f"<step {self.spec.start.shown_name or self.name}>"

    def run(self) -> Outcome:
        """Raises Stopped, with nothing on record, if the parent has begun to stop."""
        parent, link = self.parent, self.spec.start.parent
        if parent:
            parent.check_alive()
        elif link and Ledger(self.spec.control).read(instances.orders, [link.id]).get(link.guid):
            raise Stopped
        else:
            self.spec.switch_listeners()  # no job may ever have started in this process
        run = Run(self.spec, parent.unit if parent else Unit(), context.enclosing(), within=parent)
        context.enter(run)
        try:
            run.ledger.announce()
            outcome, stored = self._work(run)
        except BaseException as error:
            context.leave(run, error)
            raise
        context.leave(run, None, result=stored, is_increment=stored is not None)
        return outcome

    def _work(self, run: Run) -> tuple[Outcome, str | None]:
        """With the result to be stored, if a resumed run is to skip the step."""
        record = self._own_increment(run)
        if not (record and record.is_settled_step) and not run.take_up(record):
            record = self._own_increment(run)
        if record and record.is_settled_step:  # by a worker that died before it could tell
            return Outcome(encoding.decode(record.progress.result)), None
        result, exit = None, None
        try:
            refuse_lazy(result := self.function(run), f"Step {self.name}")
        except SystemExit as error:
            if not is_clean(exit := error):
                raise
        text = encoding.encode(result, f"The result of step {self.name}")
        has_source = run.has_source or run.steps.any_with_source
        return Outcome(encoding.decode(text), has_source, exit=exit), None if has_source else text

    def _own_increment(self, run: Run) -> IncrementRecord | None:
        me = run.ledger
        return me.read(own_increments, run.scope_id, [self.name], me.job.work_item).get(self.name)


class IncrementTask(Task):
    """A step of `map`, which calls `function(attempt)` inside an increment that its job claimed."""

    def __init__(
        self, spec: Spec, function: Callable[[Any], Any], parent: Run, source: Source, claim: Claim
    ) -> None:
        super().__init__(spec, function, parent)
        self.source, self.claim, self.label = source, claim, claim.record.label

    def _work(self, run: Run) -> tuple[Outcome, None]:
        run.use_source(self.source.name)
        result = None
        if claim := run.claims.accept(self.claim) or self._after_lost_worker(run):
            with Attempt(run, claim, self.source.reading(run, claim.record)) as attempt:
                refuse_lazy(result := self.function(attempt), "The function given to map()")
                if self.parent is None:
                    require_portable(result, f"The result for {attempt}", "Return plain data.")
        return Outcome(result, has_source=True), None

    def _after_lost_worker(self, run: Run) -> Claim | None:
        """An executor has sent the task a second time. None once the first try has finished it."""
        me, offered = run.ledger, self.claim.record
        while True:  # on another host, only its lease shows that the first has died
            me.write(liveness.declare_deaths, me.read(instances.running, me.job.id))
            now = me.read(increments.get, offered.id)
            if not now or now.status is not IncrementStatus.RUNNING:
                return run.claims.again(self.claim.source, offered.id, offered.piece)
            run.check()
            time.sleep(POLL)


def run_task(task: Task) -> Outcome:
    """What an executor calls. Errors come back as values, because not all of them can travel."""
    try:
        return task.run()
    except BaseException as error:
        if task.parent:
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


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = EtlManageError(describe(error))
    vars(copy)["__notes__"] = [f"In the worker:\n{trace_of(error)}"]
    return copy
