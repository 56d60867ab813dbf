"""One step, packed so that it can run in this thread, another one, or another process."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from etlmanage.errors import EtlManageError, Stopped, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model import encoding
from etlmanage.model.callbacks import refuse_lazy
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, IncrementStatus
from etlmanage.runtime import context
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.exits import is_clean
from etlmanage.runtime.process import signals
from etlmanage.runtime.run import Run, Spec
from etlmanage.runtime.steps.stored import own_increments
from etlmanage.runtime.units import Unit
from etlmanage.secrets import masking
from etlmanage.secrets.error_text import describe, trace_of
from etlmanage.sources.base import Source

POLL = 0.1
"""Seconds between queries about work that another thread or process is doing."""


@frozen
class Outcome:
    """How a task has ended."""

    result: Any = None
    has_source: bool = False
    error: BaseException | None = None
    exit: SystemExit | None = None
    """Set if the step ended with `sys.exit(0)`."""


class Task:
    """A step that calls `function(run)`. Not a dataclass, which Dask would take apart and show."""

    def __init__(self, spec: Spec, function: Callable[[Any], Any], parent: Run) -> None:
        self.spec = spec
        self.function = function
        self.name = spec.start.name
        self.label = self.name
        """What its failure is listed under."""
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
        """Run the step. Raises Stopped, with nothing on record, if the parent has begun to stop."""
        parent = self.parent
        if parent:
            parent.check_alive()
        elif self._was_parent_asked_to_stop():
            raise Stopped
        else:
            self.spec.switch_listeners()  # no job may ever have started in this process
            self._remember_secrets()
        unit = parent.unit if parent else Unit()
        run = Run(self.spec, unit, outer=context.enclosing(), within=parent)
        context.enter(run)
        try:
            run.ledger.announce()
            outcome, stored_result = self._work(run)
        except BaseException as error:
            context.leave(run, error)
            raise
        context.leave(run, None, result=stored_result, is_increment=stored_result is not None)
        return outcome

    def _remember_secrets(self) -> None:
        """A worker process has not seen the secrets that the job's own has."""
        start = self.spec.start
        masking.remember_name(start.name, start.shown_name)
        masking.remember_params(self.spec.params)

    def _was_parent_asked_to_stop(self) -> bool:
        link = self.spec.start.parent
        if link is None:
            return False
        stop_requests = Ledger(self.spec.control).read(instances.read_stop_requests, [link.id])
        return bool(stop_requests.get(link.guid))

    def _work(self, run: Run) -> tuple[Outcome, str | None]:
        """Call the function, unless the step is finished.

        Returns the outcome, and the result to be stored if a resumed run is to skip the step.
        """
        if finished := self._take_up_earlier_try(run):
            return Outcome(result=encoding.decode(finished.progress.result)), None
        result = None
        clean_exit = None
        try:
            result = self.function(run)
            refuse_lazy(result, f"Step {self.name}")
        except SystemExit as error:
            if not is_clean(error):
                raise
            clean_exit = error
        encoded = encoding.encode(result, f"The result of step {self.name}")
        has_source = run.has_source or run.steps.any_with_source
        outcome = Outcome(result=encoding.decode(encoded), has_source=has_source, exit=clean_exit)
        return outcome, None if has_source else encoded

    def _take_up_earlier_try(self, run: Run) -> IncrementRecord | None:
        """Go on with the step's own increment, if it has one. Returns that if it is finished.

        A worker may have finished it, and died before it could report that.
        """
        record = self._own_increment(run)
        if record and record.is_settled_step:
            return record
        if run.take_up(record):
            return None
        record = self._own_increment(run)
        return record if record and record.is_settled_step else None

    def _own_increment(self, run: Run) -> IncrementRecord | None:
        ledger = run.ledger
        by_name = ledger.read(own_increments, run.scope_id, [self.name], ledger.job.work_item)
        return by_name.get(self.name)


class IncrementTask(Task):
    """A step of `map`, which calls `function(attempt)` inside an increment that its job claimed."""

    def __init__(
        self, spec: Spec, function: Callable[[Any], Any], parent: Run, source: Source, claim: Claim
    ) -> None:
        super().__init__(spec, function, parent)
        self.source = source
        self.claim = claim
        self.label = claim.record.label

    def _work(self, run: Run) -> tuple[Outcome, None]:
        run.use_source(self.source.name)
        result = None
        claim = run.claims.take_from_parent(self.claim) or self._claim_after_lost_worker(run)
        if claim:
            with Attempt(run, claim, self.source.reading(run, claim.record)) as attempt:
                result = self.function(attempt)
                refuse_lazy(result, "The function given to map()")
                if self.parent is None:
                    require_portable(result, f"The result for {attempt}", "Return plain data.")
        return Outcome(result=result, has_source=True), None

    def _claim_after_lost_worker(self, run: Run) -> Claim | None:
        """Wait for the first try at a task that an executor has sent twice, and claim it anew.

        Returns None if that try has finished the increment.
        """
        ledger = run.ledger
        offered = self.claim.record
        while True:  # on another host, only its lease shows that the first has died
            ledger.write(liveness.declare_deaths, ledger.read(instances.running, ledger.job.id))
            current = ledger.read(increments.get, offered.id)
            if not current or current.status is not IncrementStatus.RUNNING:
                return run.claims.again(self.claim.source, offered.id, offered.piece)
            run.check()
            time.sleep(POLL)


def run_task(task: Task) -> Outcome:
    """Run a task for an executor. An error is returned, because not all can be pickled."""
    try:
        return task.run()
    except BaseException as error:
        if task.parent:
            return Outcome(error=error)
        signals.exit_if_terminated()
        return Outcome(error=_portable_copy(error))


class Call:
    """A function that is no step, packed for an executor."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.pid = os.getpid()
        self._token = uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token  # or Dask would answer a second call with the outcome of the first


def run_call(call: Call) -> Outcome:
    """Make a call for an executor. An error is returned, because not all can be pickled."""
    try:
        return Outcome(result=call.function())
    except Exception as error:
        return Outcome(error=error if call.pid == os.getpid() else _portable_copy(error))


def require_portable(
    value: object, what: str, advice: str, dumps: Callable[[Any], bytes] = pickle.dumps
) -> None:
    """Raise UsageError unless the value can be sent to another process."""
    try:
        dumps(value)
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to another process ({error}). {advice}") from None


def _portable_copy(error: BaseException) -> BaseException:
    """A copy of the error that can be pickled, with its traceback as a note."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = EtlManageError(describe(error))
    vars(copy)["__notes__"] = [f"In the worker:\n{trace_of(error)}"]
    return copy
