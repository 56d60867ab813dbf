"""The ledger as one live run uses it: its lease, its claims, its counts and its end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate
from uuid import uuid4

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from etlmanage.db import Database
from etlmanage.db.statements import flush
from etlmanage.errors import DatabaseError, Superseded, UsageError
from etlmanage.ledger import events, increments, moves
from etlmanage.ledger.entries import Entry
from etlmanage.ledger.ledger import Ledger, P, T
from etlmanage.ledger.redo import replays
from etlmanage.ledger.runs import instances, liveness, starts
from etlmanage.ledger.runs.log_tail import Tail
from etlmanage.ledger.runs.tally import Tally
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Counts,
    Ending,
    IncrementRecord,
    InstanceStatus,
    Piece,
    Progress,
    SourceRecord,
    add_counts,
    subtract_counts,
)
from etlmanage.system import process

DEFAULT_LEASE = 60.0

live: dict[str, RunLedger] = {}
"""By GUID, this process's runs whose end is not on record. The heartbeat tends them."""


def lease_seconds() -> float:
    text = os.environ.get("ETLMANAGE_LEASE") or DEFAULT_LEASE
    with suppress(ValueError):
        if 0 < float(text) <= 86_400:
            return float(text)
    raise UsageError(f"ETLMANAGE_LEASE is {text!r}. Set it to seconds, above 0 and up to 86400.")


@frozen
class Closing:
    """All that goes on record with the end of a run."""

    ledger: RunLedger
    ending: Ending
    entries: Sequence[Entry] = ()
    counts: Counts
    """Those that belong to no entry."""
    stays_open: bool = False
    has_steps: bool = False
    own: tuple[int, Piece] | None = None
    """The increment that a run without source or target is, if it has not claimed that."""
    result: str | None = None
    resumed: int | None = None
    """The work that a job has taken up again, and whose unreached replays are now dropped."""
    with_success: Callable[[Connection], None] | None = None
    """What its checks do in the same commit."""
    left: float | None = None
    """By `time.monotonic`, when it left its block, if it has since waited for a shared commit."""


class _Taken(Exception):
    pass


class RunLedger(Ledger):
    """Making one records the start, or raises AlreadyRunning."""

    def __init__(
        self, database: Database, start: starts.Start, on_stop: Callable[[], None]
    ) -> None:
        self.lease = lease_seconds()
        super().__init__(database, patience=min(max(self.lease / 2, 10), 60))
        self.guid = str(uuid4())
        started = starts.record(Ledger(database), start, self.guid, self.lease)
        self.job, self.link, self.id = started.job, started.link, started.link.id
        self.control_guid, self.has_history = started.control_guid, started.has_history
        self.has_findings = started.has_findings
        self.is_superseded = False
        self.log = Tail()
        self._on_stop = on_stop
        self._renewed = time.monotonic()
        self._counts = Tally()
        self._told: dict[int, Counts] = {}  # by epoch, the counts of an attempt's last entry
        self._unwritten: Sequence[Closing] = ()
        live[self.guid] = self

    def announce(self) -> None:
        """Not with the commit: a listener may be slow or interrupted, so the run must be tended."""
        kind, job, status = events.EventKind.RUN_STARTED, self.job, str(InstanceStatus.RUNNING)
        event = events.Event(kind, job.shown, job.work_item, self.id, None, status, None)
        events.publish([event], self.database)

    def lost(self) -> Superseded:
        """From now on this run commits nothing."""
        self.is_superseded = True
        return Superseded(
            f"Instance {self.id} of {self.job.label} was declared dead, so it may commit nothing "
            "more. Let this process end: the job's next run carries on from the last commit."
        )

    def write_if_alive(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Raises Superseded unless this run stays alive on record until the commit."""

        def work(connection: Connection) -> T:
            self.hold(connection)
            return change(connection, *args, **kwargs)

        return self.commit(change.__name__, work)

    def hold(self, connection: Connection, counts: Counts | None = None) -> None:
        """Keep this run alive on record until the commit, or have Superseded raised before it."""
        instances.renew(connection, self.id, self.guid, self.lease, counts, self.lost)

    def commit_once(
        self, name: str, change: Callable[[Connection], T], look: Callable[[Connection, T], bool]
    ) -> T:
        """For a change that begins with `hold`, and must not be made twice."""

        def was_committed(connection: Connection, result: T) -> bool:
            # This waits for that commit, should the server still be at it.
            instances.renew(connection, self.id, self.guid, self.lease)
            return look(connection, result)

        return self.commit(name, change, was_committed)

    def beat(self, must_stop: bool | None) -> None:
        """`must_stop` is None if the run is no longer running on record."""
        if self._unwritten:
            with suppress(Superseded):
                Ledger(self.database, 0).write(_end, self._unwritten)
            _forget(self._unwritten)
        elif must_stop is None:
            self.is_superseded = True
        else:
            if must_stop:
                self._on_stop()
            if (now := time.monotonic()) - self._renewed >= self.lease / 4:
                Ledger(self.database, 0.5).write(instances.renew, self.id, self.guid, self.lease)
                self._renewed = now
                if self.log.is_new:  # so that a run that is killed has one too
                    Ledger(self.database, 0.5).write(instances.keep_log, self.id, self.log.text())

    # Increments.

    def claim_new(
        self,
        source: SourceRecord | None,
        piece: Piece,
        reserve: Callable[[Connection, Piece], bool] | None,
        *,
        in_doubt: bool,
        id: int | None,
    ) -> IncrementRecord | None:
        """None if another run got there first: `reserve` said so, or the piece's key is taken."""

        def work(connection: Connection) -> IncrementRecord | None:
            self.hold(connection)
            if reserve and not reserve(connection, piece):
                raise _Taken
            try:
                record = moves.claim_new(
                    connection, self.job, source, piece, self.id, in_doubt=in_doubt, id=id
                )
                if piece.key_hash:
                    flush(connection)
            except IntegrityError:
                if piece.key_hash is None:
                    raise
                raise _Taken from None
            return record

        with suppress(_Taken):
            return self.commit_once("claim", work, _is_claimed)
        return None

    def claim_again(self, id: int, *, in_doubt: bool) -> IncrementRecord | None:
        """None if another run holds the increment, or has finished it."""

        def work(connection: Connection) -> IncrementRecord | None:
            self.hold(connection)
            found = increments.get(connection, id, lock=True)
            if found and found.is_open and found.in_doubt and not in_doubt:
                raise UsageError(
                    f"Increment {id} was begun with a target, and only its receipt there says how "
                    "far it got. Run once more with target=, or: etlmanage skip "
                    f"{self.job.arguments} --increment {id} --reason ..."
                )
            return found and moves.claim(connection, found, self.id, in_doubt=in_doubt)

        return self.commit_once("claim", work, _is_claimed)

    def take_from_parent(self, record: IncrementRecord) -> bool:
        """False if a worker has died with the increment since the parent claimed it."""
        return self.write_if_alive(moves.hand_over, record, self.id)

    def give_back(self, record: IncrementRecord) -> None:
        """An increment that this run has claimed, and nobody has begun."""
        self.write(moves.release, record.id, self.id)

    def doubt_marks(self) -> bool:
        return self.write(moves.doubt_marks, self.job.family_id)

    def fence(self, record: IncrementRecord) -> IncrementRecord | None:
        return self.write(moves.fence, record)

    def record(self, entry: Entry) -> None:
        """With the run's counts so far, so that they survive a kill."""
        gained, record = self._gained(entry), entry.record

        def work(connection: Connection) -> None:
            if gained:
                self.hold(connection, add_counts(self._counts.peek(), gained))
            if not entry.apply(connection):
                raise self.lost()

        def has_finished(connection: Connection, _: None) -> bool:
            found = increments.get(connection, record.id, lock=True)  # it may be on its way
            return bool(found and found.generation > record.generation)

        self.commit_once(entry.name, work, has_finished)
        self._counts.add(gained)
        self._told.pop(record.epoch, None)
        if entry.name == "checkpoint" and entry.progress:
            self._told[record.epoch] = entry.progress.counts

    def _gained(self, entry: Entry) -> Counts:
        progress = entry.progress
        if progress is None or progress == Progress(evidence=progress.evidence):  # it started over
            return {}
        told = self._told.get(entry.record.epoch, entry.record.counts)
        return subtract_counts(progress.counts, told)

    # The end.

    def end(self, closings: Sequence[Closing]) -> None:
        """The final write: this run's closing, after those of runs that have waited for it."""

        def has_ended(connection: Connection, _: None) -> bool:
            found = instances.get(connection, self.id)
            return bool(found and found.status not in ("running", "dead"))

        try:
            self.commit_once("end", lambda db: _end(db, closings), has_ended)
        except DatabaseError as error:
            # The heartbeat tries again, or a long-lived process would seem to run for ever.
            self._unwritten = closings
            liveness.here.discard(self.guid)
            raise DatabaseError(
                f"The end of instance {self.id} could not be recorded. {error} What it committed "
                "is safe, and the job's next start puts the record right."
            ) from None
        finally:
            if not self._unwritten:
                _forget(closings)

    def close(self, connection: Connection, closing: Closing) -> None:
        """The instance's row comes first: whoever declares it dead locks in that order too."""
        ending, id = closing.ending, self.id
        steps = instances.counts_of_steps(connection, id) if closing.has_steps else {}
        gained = map(self._gained, closing.entries)
        counts = add_counts(self._counts.peek(), closing.counts, steps, *gained)
        is_success = ending.status is InstanceStatus.SUCCEEDED
        facts: dict[str, Any] = {"peak_memory_bytes": process.peak_memory()}
        waited = int(1000 * (time.monotonic() - closing.left)) / 1000 if closing.left else 0.0
        facts.update(log=None if is_success else self.log.text(), shift=-waited)
        facts.update({} if closing.stays_open else {"open_since": None})
        instances.end(connection, self.job, self.link, ending, facts, counts, self.lost)
        if not all(entry.apply(connection) for entry in closing.entries):
            raise self.lost()
        if closing.own:
            progress = Progress(counts=closing.counts, result=closing.result)
            moves.add_done(connection, self.job, *closing.own, id, progress)
        if closing.resumed:
            replays.drop_unreached(connection, self.job.id, closing.resumed, id)
        if not is_success or ending.is_skip:
            moves.fail_all(connection, id, ending.message or "", contested=False)
        elif closing.with_success:
            closing.with_success(connection)
        if ending.is_skip and self.job.owner_id is None:
            below = instances.descendants(connection, id)
            mine = [one.id for one in below if one.job.startswith(f"{self.job.name}/")]
            moves.put_off(connection, [id, *mine])


def _end(connection: Connection, closings: Sequence[Closing]) -> None:
    for closing in closings:
        closing.ledger.close(connection, closing)


def _forget(closings: Sequence[Closing]) -> None:
    for closing in closings:
        live.pop(closing.ledger.guid, None)
        liveness.here.discard(closing.ledger.guid)


def _is_claimed(connection: Connection, record: IncrementRecord | None) -> bool:
    found = record and increments.get(connection, record.id)
    return bool(
        record and found and (found.epoch, found.instance_id) == (record.epoch, record.instance_id)
    )
