"""What commits together, and is then recorded: each increment, or all of an atomic job."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from etlmanage.errors import ReplayRefused, UsageError, WorkFailed
from etlmanage.ledger import entries
from etlmanage.ledger.entries import Entry
from etlmanage.ledger.runs.run_ledger import Closing, RunLedger
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Ending, InstanceStatus
from etlmanage.secrets.error_text import describe
from etlmanage.targets.base import SharedTarget


class Unit:
    """The usual case: each increment commits alone, and the ledger records it at once."""

    target: SharedTarget | None = None
    """Set where several increments and runs share one transaction."""
    has_lent_connection = False
    """Whether the script holds `job.connection`, which outlasts the blocks of increments."""

    def waiting_runs(self) -> list[int]:
        """The runs that have left their block, and stay `running` until the commit."""
        return []

    def outermost_run_id(self) -> int | None:
        """The run that has opened the shared transaction, once that has joined."""
        return None

    def join(self, ledger: RunLedger) -> None:
        """Add a run to the unit. The outermost joins first."""

    def check(self) -> None:
        """Raise if nothing more may be done in the unit."""

    def note_failure(self, name: str, error: BaseException) -> None:
        """Note that an increment or a step has failed."""

    def record(self, ledger: RunLedger, entry: Entry) -> None:
        """Record that an attempt has finished."""
        ledger.record(entry)

    def commit(self, ledger: RunLedger, own_entries: list[Entry]) -> None:
        """Commit for a run that has done all its work. `own_entries` finish its own increment."""

    def succeed(self, closing: Closing, check_alive: Callable[[], None]) -> None:
        """Record a run's success."""
        closing.ledger.end([closing])

    def fail(self, closing: Closing, error: BaseException) -> None:
        """Record that a run has not succeeded."""
        closing.ledger.end([closing])


@frozen
class _WaitingRun:
    """A step or nested job that has left its block, and waits for the atomic job's commit."""

    closing: Closing
    check_alive: Callable[[], None]


class Atomic(Unit):
    """An atomic job with its increments, steps and nested jobs: one commit, then one record."""

    target: SharedTarget

    def __init__(self, target: SharedTarget) -> None:
        self.target = target
        self._root: RunLedger | None = None
        self._entries: dict[RunLedger, list[Entry]] = defaultdict(list)
        self._waiting: list[_WaitingRun] = []
        self._first_failure: tuple[str, BaseException] | None = None
        self._refusal: str | None = None
        self._thread = threading.get_ident()

    def waiting_runs(self) -> list[int]:
        return [run.closing.ledger.id for run in self._waiting]

    def outermost_run_id(self) -> int | None:
        return self._root.id if self._root else None

    def join(self, ledger: RunLedger) -> None:
        self._root = self._root or ledger

    def check(self) -> None:
        if self._first_failure:
            name, error = self._first_failure
            raise WorkFailed(
                f"{name} failed inside an atomic job, so all of the job's work is rolled back: "
                f"{describe(error)}",
                {name: error},
            ) from error
        if threading.get_ident() != self._thread:
            raise UsageError(
                "An atomic job has one transaction, so its parts run one at a time, in the thread "
                "that started it. Move this call there, or switch atomic off."
            )

    def note_failure(self, name: str, error: BaseException) -> None:
        self._first_failure = self._first_failure or (name, error)

    def record(self, ledger: RunLedger, entry: Entry) -> None:
        self._entries[ledger].append(entry)

    def commit(self, ledger: RunLedger, own_entries: list[Entry]) -> None:
        self._entries[ledger] += own_entries
        if ledger is self._root:
            self.check()
            for run in self._waiting:
                run.check_alive()
            try:
                self.target.commit()
            except ReplayRefused as error:
                self._refusal = describe(error)
                raise
            self.target.close()

    def succeed(self, closing: Closing, check_alive: Callable[[], None]) -> None:
        closing = replace(closing, entries=self._entries[closing.ledger])
        if closing.ledger is self._root:
            closings = [run.closing for run in self._waiting]
            closing.ledger.end([*closings, closing])
        else:
            closing = replace(closing, left_block_at=time.monotonic())
            self._waiting.append(_WaitingRun(closing=closing, check_alive=check_alive))

    def fail(self, closing: Closing, error: BaseException) -> None:
        ledger = closing.ledger
        failed = self._without_work(ledger, closing.ending, stays_open=closing.stays_open)
        if ledger is not self._root:
            self.note_failure(ledger.job.name, error)
            ledger.end([failed])
            return
        self.target.close()
        message = f"Rolled back with instance {ledger.id}."
        ending = Ending(status=InstanceStatus.ROLLED_BACK, code=1, message=message)
        closings = []
        for run in self._waiting:
            # A nested job is resumed by its own next run, a step through its job.
            is_nested_job = run.closing.ledger.job.owner_id is None
            rolled_back = self._without_work(run.closing.ledger, ending, stays_open=is_nested_job)
            closings.append(replace(rolled_back, left_block_at=run.closing.left_block_at))
        ledger.end([*closings, failed])

    def _without_work(self, ledger: RunLedger, ending: Ending, *, stays_open: bool) -> Closing:
        """The closing of a run whose work is rolled back. A refusal withdraws its replays."""
        ledger.looks.roll_back()
        message = f"Rolled back with instance {self.outermost_run_id()}."
        undone = []
        for entry in self._entries[ledger]:
            if self._refusal and entry.can_be_put_back:
                undone.append(entries.drop(entry.record, self._refusal))
            elif entry.record.source_id:
                undone.append(entries.roll_back(entry.record, message))
        return Closing(
            ledger=ledger, ending=ending, entries=undone, counts={}, stays_open=stays_open
        )
