"""What commits together, and so when the ledger is told: each increment, or an atomic job."""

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
from etlmanage.model.records import Ending, InstanceStatus
from etlmanage.secrets.error_text import describe
from etlmanage.targets.base import SharedTarget


class Unit:
    """The usual case: each increment commits alone, and the ledger is told at once."""

    target: SharedTarget | None = None
    """Set where several increments and runs share one transaction."""
    has_lent_connection = False
    """Whether the script holds `job.connection`, which outlasts the blocks of increments."""

    def waiting(self) -> list[int]:
        """The runs that have left their block, and stay `running` until the commit."""
        return []

    def join(self, ledger: RunLedger) -> None:
        """Called with each run that belongs to it, the outermost first."""

    def check(self) -> None:
        """Raise if nothing more may be done in it."""

    def note_failure(self, name: str, error: BaseException) -> None:
        """An increment or a step has failed."""

    def record(self, ledger: RunLedger, entry: Entry) -> None:
        """An attempt has finished."""
        ledger.record(entry)

    def commit(self, ledger: RunLedger, last: list[Entry]) -> None:
        """A run has done all its work. `last` is its own increment, which ends with it."""

    def succeed(self, closing: Closing, check: Callable[[], None]) -> None:
        closing.ledger.end([closing])

    def fail(self, closing: Closing, error: BaseException) -> None:
        closing.ledger.end([closing])


class Atomic(Unit):
    """An atomic job with its increments, steps and nested jobs: one commit, then one record."""

    target: SharedTarget

    def __init__(self, target: SharedTarget) -> None:
        self.target = target
        self._root: RunLedger | None = None
        self._entries: dict[RunLedger, list[Entry]] = defaultdict(list)
        self._members: list[tuple[Closing, Callable[[], None]]] = []
        self._failure: tuple[str, BaseException] | None = None
        self._refusal: str | None = None
        self._thread = threading.get_ident()

    def waiting(self) -> list[int]:
        return [closing.ledger.id for closing, _ in self._members]

    def join(self, ledger: RunLedger) -> None:
        self._root = self._root or ledger

    def check(self) -> None:
        if self._failure:
            name, error = self._failure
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
        self._failure = self._failure or (name, error)

    def record(self, ledger: RunLedger, entry: Entry) -> None:
        self._entries[ledger].append(entry)

    def commit(self, ledger: RunLedger, last: list[Entry]) -> None:
        self._entries[ledger] += last
        if ledger is self._root:
            self.check()
            for _, check in self._members:
                check()
            try:
                self.target.commit()
            except ReplayRefused as error:
                self._refusal = describe(error)
                raise
            self.target.close()

    def succeed(self, closing: Closing, check: Callable[[], None]) -> None:
        closing = replace(closing, entries=self._entries[closing.ledger])
        if closing.ledger is self._root:
            closing.ledger.end([*(one for one, _ in self._members), closing])
        else:
            self._members.append((replace(closing, left=time.monotonic()), check))

    def fail(self, closing: Closing, error: BaseException) -> None:
        closings = [self._undone(closing.ledger, closing.ending, stays_open=closing.stays_open)]
        if closing.ledger is self._root:
            self.target.close()
            message = f"Rolled back with instance {closing.ledger.id}."
            ending = Ending(status=InstanceStatus.ROLLED_BACK, code=1, message=message)
            # A nested job is resumed by its own next run, a step through its job.
            closings[:0] = [
                replace(
                    self._undone(one.ledger, ending, stays_open=one.ledger.job.owner_id is None),
                    left=one.left,
                )
                for one, _ in self._members
            ]
        else:
            self.note_failure(closing.ledger.job.name, error)
        closing.ledger.end(closings)

    def _undone(self, ledger: RunLedger, ending: Ending, *, stays_open: bool) -> Closing:
        replays = [one.record for one in self._entries[ledger] if one.can_be_put_back]
        dropped = [entries.drop(one, self._refusal) for one in replays] if self._refusal else []
        return Closing(
            ledger=ledger, ending=ending, entries=dropped, counts={}, stays_open=stays_open
        )
