"""The one transaction that an atomic job shares with its increments, steps and nested jobs."""

from __future__ import annotations

import threading

from etlmanage.db import Database
from etlmanage.errors import UsageError, WorkFailed
from etlmanage.instance.ending import Ending, describe
from etlmanage.instance.live import Entry, Instance
from etlmanage.records import IncrementRecord, InstanceStatus
from etlmanage.target.load import Load


class Atomic:
    def __init__(self, target: Database, root: Instance) -> None:
        self.target = target
        self.root = root
        self.entries: list[Entry] = []
        """What the control database is told once the target has committed."""
        self.members: list[Instance] = []
        """Children that have left their block, and stay `running` until then."""
        self.finished: list[IncrementRecord] = []
        """Increments that are done if it commits, and that consumers inside it may take."""
        self.checked_owner: str | None = None
        self._failure: tuple[str, BaseException] | None = None
        self._load: Load | None = None
        self._thread = threading.get_ident()

    @property
    def is_open(self) -> bool:
        return self._load is not None

    def load(self, lock_wait: float | None) -> Load:
        self._load = self._load or Load(self.target, lock_wait)
        return self._load

    def doom(self, name: str, error: BaseException) -> None:
        self._failure = self._failure or (name, error)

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

    def commit(self) -> None:
        self.check()
        for member in self.members:
            member.check()
        if self._load:
            self._load.commit()

    def close(self) -> None:
        if self._load:
            load, self._load = self._load, None
            load.close()

    def rollback_entries(self) -> list[Entry]:
        message = f"Rolled back with instance {self.root.id}."
        ending = Ending(status=InstanceStatus.ROLLED_BACK, code=1, message=message)
        return [
            # A nested job is resumed by its own next run, a step through its job.
            member.ending_entry(ending, {}, stays_open=member.job.owner_id is None)
            for member in self.members
        ]
