"""What the increments of one instance have in common."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection

from etlmanage.db import Database
from etlmanage.errors import UsageError
from etlmanage.increment.atomic import Atomic
from etlmanage.increment.tally import Tally
from etlmanage.instance.ending import drop_frames
from etlmanage.instance.live import Instance
from etlmanage.records import Clearing, IncrementRecord, SourceRecord
from etlmanage.target import access
from etlmanage.target.load import TAKEOVER_WAIT
from etlmanage.target.receipts import Label
from etlmanage.target.tables import TableName

if TYPE_CHECKING:
    from etlmanage.increment.attempt import Increment

T = TypeVar("T")

_WHOLE_FAILURES = 3
"""This many keep their tracebacks, and with those the data that their frames held."""

_inside: ContextVar[tuple[Increment, ...]] = ContextVar("etlmanage_increments", default=())
"""The increments that this thread or asyncio task has entered."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """Where a job writes, and how it takes that back."""

    target: Database | None = None
    tables: tuple[TableName, ...] = ()
    cleanup: Callable[[Any], object] | None = None
    upserts: bool = False

    @property
    def clearing(self) -> Clearing:
        if self.cleanup:
            return Clearing.CLEANUP
        if self.tables:
            return Clearing.TABLES
        return Clearing.UPSERTS if self.upserts else Clearing.NONE


class Run:
    def __init__(
        self, instance: Instance, output: Output, family: str, atomic: Atomic | None
    ) -> None:
        self.instance = instance
        self.output = output
        self.family = family
        self.atomic = atomic
        self.pid = os.getpid()
        self.thread = threading.get_ident()
        self.control_guid = ""
        self.concurrent = False
        self.has_source = False
        self.steps_have_source = False
        self.has_nested_job = False
        self.outer: Run | None = None
        self.own: Increment | None = None
        """The increment that a job without a source is, once it has been asked for."""
        self.loose = Tally()
        """Counts made outside any source's increment."""
        self.recorded = Tally()
        """Counts of increments, as far as the ledger has them."""
        self.failures: dict[str, BaseException] = {}
        self.handed: dict[int, Increment] = {}
        """Claimed and not yet ended."""
        self.contested: set[int] = set()
        self._entered: list[tuple[int, Increment]] = []

    def check(self) -> None:
        """Raise if no further work may begin or commit."""
        if os.getpid() != self.pid:
            raise UsageError(
                "A forked process cannot go on with its parent's job. End it with sys.exit(), or "
                "use job.map() or job.partitions() with an executor."
            )
        self.instance.check()
        if self.atomic:
            self.atomic.check()

    def failed(self, name: str, error: BaseException) -> None:
        last = next(reversed(self.failures.values()), error)
        if len(self.failures) > _WHOLE_FAILURES and last is not error:
            drop_frames(last)  # not the new one, which is still on its way up
        self.failures[name] = error
        if self.atomic:
            self.atomic.doom(name, error)

    def enter(self, increment: Increment) -> None:
        self._entered.append((threading.get_ident(), increment))
        _inside.set((*_inside.get(), increment))

    def leave(self, increment: Increment) -> None:
        _inside.set(tuple(one for one in _inside.get() if one is not increment))
        for entry in [entry for entry in self._entered if entry[1] is increment]:
            self._entered.remove(entry)

    def is_in_another_thread(self, increment: Increment) -> bool:
        me = threading.get_ident()
        return any(one is increment and thread != me for thread, one in self._entered[:])

    def innermost(self) -> Increment | None:
        """The increment that the caller is in. A helper thread is in the only one that is open."""
        entered = {one: thread for thread, one in self._entered[:]}
        if mine := [one for one in _inside.get() if one in entered]:
            return mine[-1]
        is_helper = len(entered) == 1 and threading.get_ident() not in entered.values()
        return next(iter(entered)) if is_helper else None

    def free_target(self, what: str) -> None:
        """Let go of `job.connection` before `what` opens a transaction of its own."""
        if self.own and not self.atomic and not self.own._release_if_idle():
            move = (
                "Checkpoints do not commit in a replay, so run it with ETLMANAGE_ATOMIC=1."
                if self.own.is_replay
                else "Call job.checkpoint() first, move that work into a step, or pass atomic=True."
            )
            raise UsageError(
                f"job.connection has uncommitted work, so {what} could wait on this job's own "
                f"locks. {move}"
            )

    def label(self, record: IncrementRecord, source: SourceRecord | None) -> Label:
        return Label(
            control_guid=self.control_guid,
            family=self.family,
            job=record.job,
            work_item=record.work_item,
            source=source,
        )

    def lock_wait(self, record: IncrementRecord | None = None) -> float | None:
        """The script's statements wait as they would without etlmanage, except behind the dead."""
        return TAKEOVER_WAIT if self.contested or (record and record.contested) else None

    def read_target(self, work: Callable[[Connection], T]) -> T:
        assert self.output.target
        if self.atomic and self.atomic.is_open:
            return self.write_target(work, None)
        return access.read(self.output.target, work, self.lock_wait())

    def write_target(self, work: Callable[[Connection], T], record: IncrementRecord | None) -> T:
        """In a short transaction of its own or, in an atomic job, in the shared one."""
        target = self.output.target
        assert target
        if self.atomic:
            with self.atomic.load(self.lock_wait(record)).own() as connection:
                return work(connection)
        return access.write(target, work, self.lock_wait(record) if target.path else TAKEOVER_WAIT)
