"""The one transaction that an atomic job shares with its increments, steps and nested jobs."""

from __future__ import annotations

import threading
from datetime import datetime
from functools import partial

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, UsageError, WorkFailed
from etlmanage.increment.clearing import refused_at_commit
from etlmanage.instance.ending import Ending, describe
from etlmanage.instance.live import Entry, Instance
from etlmanage.records import IncrementRecord, InstanceStatus, Move
from etlmanage.store import ids, moves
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
        self.replays: list[IncrementRecord] = []
        """Replays and retractions that are dropped if a constraint refuses the commit."""
        self.checked_owner: str | None = None
        self._failure: tuple[str, BaseException] | None = None
        self._load: Load | None = None
        self._began_at: datetime | None = None
        self._refusals: list[Entry] = []
        self._thread = threading.get_ident()

    @property
    def is_open(self) -> bool:
        return self._load is not None

    def load(self, lock_wait: float | None) -> Load:
        if self._load is None:
            if not self.target.path:  # an embedded target has no other writer meanwhile
                self._began_at = self.root.read(ids.clock)
            self._load = Load(self.target, lock_wait)
        return self._load

    def sees_until(self) -> datetime | None:
        """If it reads from a snapshot: a time of the control database's before that was taken."""
        if self._load is None or self._began_at is None:
            return None
        with self._load.own() as connection:
            return self._began_at if self.target.server.target.keeps_snapshot(connection) else None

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
        try:
            if self._load:
                self._load.commit()
        except DatabaseError as error:
            if not self.replays or self.target.fault(error) is not Fault.CONSTRAINT:
                raise
            refused = refused_at_commit([one.id for one in self.replays], error)
            put_back = partial(moves.put_back, move=Move.FINISH, message=describe(refused))
            self._refusals = [partial(put_back, record=one) for one in self.replays]
            raise refused from None

    def close(self) -> None:
        if self._load:
            load, self._load = self._load, None
            load.close()

    def rollback_entries(self) -> list[Entry]:
        message = f"Rolled back with instance {self.root.id}."
        ending = Ending(status=InstanceStatus.ROLLED_BACK, code=1, message=message)
        return self._refusals + [
            # A nested job is resumed by its own next run, a step through its job.
            member.ending_entry(ending, {}, stays_open=member.job.owner_id is None)
            for member in self.members
        ]
