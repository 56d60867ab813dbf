"""An instance that this process is running."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from uuid import uuid4

from sqlalchemy import Connection

from etlmanage.db import Database, Fault
from etlmanage.errors import DatabaseError, Stopped, Superseded, UsageError
from etlmanage.instance import heartbeat, process, signals
from etlmanage.instance.ending import Ending
from etlmanage.records import Counts, InstanceStatus, JobRecord, add_counts
from etlmanage.store import instances, moves

T = TypeVar("T")
Entry = Callable[[Connection], object]
"""A write to the control database that is ready to be made."""

DEFAULT_LEASE = 60.0


@dataclass(frozen=True, kw_only=True)
class Link:
    """What a child records about its parent."""

    id: int
    guid: str
    root_id: int
    root_guid: str


def lease_seconds() -> float:
    text = os.environ.get("ETLMANAGE_LEASE") or DEFAULT_LEASE
    try:
        if 0 < float(text) <= 86_400:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"ETLMANAGE_LEASE is {text!r}. Set it to seconds, above 0 and up to 86400.")


class Instance:
    id: int
    job: JobRecord

    def __init__(self, control: Database, parent: Link | None, within: Instance | None) -> None:
        self.control = control
        self.parent = parent
        self.guid = str(uuid4())
        self.lease = lease_seconds()
        self.renewed = time.monotonic()
        self.started = False
        self.superseded = False
        self.has_steps = False
        self.unwritten: Callable[[], None] | None = None
        """Set if the final write failed, so that the heartbeat can go on trying."""
        self._within = within
        self._stop_code: int | None = None
        self._hears_signals = False
        self._ascii_only = False

    @property
    def link(self) -> Link:
        root = (self.parent.root_id, self.parent.root_guid) if self.parent else (self.id, self.guid)
        return Link(id=self.id, guid=self.guid, root_id=root[0], root_guid=root[1])

    @property
    def stop_code(self) -> int | None:
        """The exit code, once this instance or one around it has begun to stop."""
        return self._stop_code or (self._within.stop_code if self._within else None)

    def begin(self) -> None:
        self.started = True
        self._hears_signals = signals.listen(self.stop)

    def stop(self, code: int) -> None:
        self._stop_code = self._stop_code or code

    def stop_on_request(self) -> None:
        if self.stop_code is None:  # else a second interruption would cut the cleanup short
            self._stop_code = 143
            if self._hears_signals:
                signals.interrupt()

    def check(self) -> None:
        """Raise unless this instance may still commit."""
        if code := self.stop_code:
            raise KeyboardInterrupt if code == 130 else Stopped(code)
        if self.superseded:
            raise self.lost()

    def lost(self) -> Superseded:
        self.superseded = True
        return Superseded(
            f"Instance {self.id} of {self.job.label} was declared dead, so it may commit nothing "
            "more. Let this process end: the job's next run carries on from the last commit."
        )

    def read(self, work: Callable[[Connection], T]) -> T:
        return self.control.transact(work, write=False, patience=self._patience)

    def write(
        self,
        work: Callable[[Connection], T],
        was_committed: Callable[[Connection, T], bool] | None = None,
    ) -> T:
        """`was_committed` tells whether a commit whose answer was lost has taken effect."""

        def look(connection: Connection, result: T) -> bool:
            self.renew(connection)  # waits for that commit, should the server still be at it
            return bool(was_committed and was_committed(connection, result))

        return self.control.transact(
            work, patience=self._patience, was_committed=look if was_committed else None
        )

    def renew(self, connection: Connection, counts: Counts | None = None) -> bool:
        return instances.renew(connection, self.id, self.guid, self.lease, counts)

    def hold(self, connection: Connection, counts: Counts | None = None) -> None:
        """Keep this instance alive on record until the transaction ends, or raise Superseded."""
        if not self.renew(connection, counts):
            raise self.lost()

    def ending_entry(self, ending: Ending, counts: Counts, *, stays_open: bool) -> Entry:
        values = {
            "status": ending.status.value,
            "return_code": ending.code,
            "peak_memory_bytes": process.peak_memory(),
        }
        if not stays_open:
            values["open_since"] = None

        def write(connection: Connection) -> None:
            message = self._spelled(ending.message or "")
            if message:
                values.update(message=message, traceback=self._spelled(ending.traceback or ""))
            steps = instances.counts_of_steps(connection, self.id) if self.has_steps else {}
            if not instances.end(connection, self.id, self.guid, values, add_counts(counts, steps)):
                raise self.lost()
            if ending.status is not InstanceStatus.SUCCEEDED:
                moves.fail_all(connection, self.id, message, contested=False)

        return write

    def end(self, entries: Sequence[Entry], others: Sequence[Instance] = ()) -> None:
        """The final write. `entries` hold this instance's ending, and those of `others`."""

        def was_committed(connection: Connection, _: None) -> bool:
            found = instances.get(connection, self.id)
            return bool(found and found.status not in ("running", "dead"))

        def work(connection: Connection) -> None:
            for entry in entries:
                entry(connection)

        def forget() -> None:
            for instance in (self, *others):
                heartbeat.forget(instance)

        def again() -> None:
            with suppress(Superseded):
                self.control.transact(work, patience=0)
            forget()

        try:
            self.write(work, was_committed)
        except DatabaseError as error:
            if self.control.fault(error) is Fault.OTHER and not self._ascii_only:
                self._ascii_only = True  # the database's encoding may lack some character
                return self.end(entries, others)
            self.unwritten = again  # or a long-lived process would look like a live run for ever
            raise DatabaseError(
                f"The end of instance {self.id} could not be recorded. {error} What it committed "
                "is safe, and the job's next start puts the record right."
            ) from None
        finally:
            if not self.unwritten:
                forget()

    def leave(self) -> None:
        signals.unlisten(self.stop)

    def _spelled(self, text: str) -> str:
        return text.encode("ascii", "backslashreplace").decode() if self._ascii_only else text

    @property
    def _patience(self) -> float:
        """Seconds for which an outage of the control database is sat out."""
        return min(max(self.lease / 2, 10), 60)
