"""One step, packed so that it can run in this thread, another one, or another process."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from etlmanage.db import Database
from etlmanage.errors import EtlManageError
from etlmanage.increment.claims import Claim, accept
from etlmanage.increment.run import Output, Run
from etlmanage.instance import signals
from etlmanage.instance.ending import describe, safe_text
from etlmanage.instance.live import Link
from etlmanage.sources.base import Source
from etlmanage.values import MAX_TRACEBACK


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
        function: Callable[..., Any],
        within: Run,
        increment: tuple[Source[Any], Claim] | None = None,
    ) -> None:
        self.heritage = heritage
        self.name = name
        self.function = function
        self.within: Run | None = within
        self.increment = increment
        self._start = start

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "within": None}

    def __repr__(self) -> str:
        return f"<step {self.name}>"

    def run(self) -> Outcome:
        return self._start(self)

    def load_increment(self, run: Run) -> Any:
        """The body of a task that `map` made."""
        assert self.increment
        source, offered = self.increment
        run.has_source = True
        if claim := accept(run, offered):
            with source.increment(run, claim) as increment:
                return self.function(increment)
        return None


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


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = EtlManageError(describe(error))
    trace = safe_text("".join(traceback.format_exception(error)), MAX_TRACEBACK)
    vars(copy)["__notes__"] = [f"In the worker:\n{trace}"]
    return copy
