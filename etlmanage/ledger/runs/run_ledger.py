"""The ledger as one live run uses it: its lease, its claims, its counts and its end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Concatenate
from uuid import uuid4

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from etlmanage.db import Database
from etlmanage.db.statements import flush
from etlmanage.errors import DatabaseError, Superseded, UsageError
from etlmanage.ledger import events, increments, moves, new_increments
from etlmanage.ledger.entries import Entry
from etlmanage.ledger.ledger import Ledger, P, T
from etlmanage.ledger.redo import replays
from etlmanage.ledger.runs import instances, liveness, starts
from etlmanage.ledger.runs.log_tail import Tail
from etlmanage.ledger.runs.looks import Looks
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
"""By GUID, this process's runs whose end is not on record. The heartbeat keeps them alive."""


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
    """The counts that belong to no entry."""
    stays_open: bool = False
    """Whether the run waits to be resumed or abandoned."""
    has_steps: bool = False
    unclaimed_increment: tuple[int, Piece] | None = None
    """The id and piece of the increment that a run without source or target is, if unclaimed."""
    result: str | None = None
    resumed_origin: int | None = None
    """The origin of the work that a job has resumed, whose unreached replays are now dropped."""
    with_success: Callable[[Connection], None] | None = None
    """What its checks do in the same commit."""
    left_block_at: float | None = None
    """By `time.monotonic`, when it left its block, if it has since waited for a shared commit."""


class _ClaimedByAnother(Exception):
    """Rolls back a claim, because another run has got the piece first."""


class RunLedger(Ledger):
    """The ledger of one live run. Making one records the start, or raises AlreadyRunning."""

    def __init__(
        self, database: Database, start: starts.Start, on_stop: Callable[[], None]
    ) -> None:
        self.lease = lease_seconds()
        super().__init__(database, patience=min(max(self.lease / 2, 10), 60))
        self.guid = str(uuid4())
        started = starts.record(Ledger(database), start, self.guid, self.lease)
        self.job = started.job
        self.link = started.link
        self.id = started.link.id
        self.control_guid = started.control_guid
        self.has_history = started.has_history
        self.has_findings = started.has_findings
        self.is_superseded = False
        self.log = Tail()
        self.looks = Looks(
            run_id=self.id, job_run_id=start.job_run_id or self.id, family_id=self.job.family_id
        )
        self._on_stop = on_stop
        self._renewed_at = time.monotonic()
        self._counts = Tally()
        self._checkpointed_counts: dict[int, Counts] = {}
        """By epoch, the counts of each running attempt as of its last recorded checkpoint."""
        self._unwritten_closings: Sequence[Closing] = ()
        live[self.guid] = self

    def announce(self) -> None:
        """Publish the event of the run's start.

        This is not done with the start's commit. A listener may be slow or be interrupted, so the
        run must be set up first, with its heartbeat.
        """
        event = events.Event(
            kind=events.EventKind.RUN_STARTED,
            job=self.job.shown,
            work_item=self.job.work_item,
            instance_id=self.id,
            increment_id=None,
            status=str(InstanceStatus.RUNNING),
            message=None,
        )
        events.publish([event], self.database)

    # The lease.

    def note_superseded(self) -> Superseded:
        """Note that the run was declared dead, and give the error. It commits nothing more."""
        self.is_superseded = True
        return Superseded(
            f"Instance {self.id} of {self.job.label} was declared dead, so it may commit nothing "
            "more. Let this process end: the job's next run carries on from the last commit."
        )

    def keep_alive(self, connection: Connection, counts: Counts | None = None) -> None:
        """Keep this run alive on record until the commit, or have Superseded raised before it."""
        instances.renew(
            connection, self.id, self.guid, self.lease, counts=counts, if_ended=self.note_superseded
        )

    def write_if_alive(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Make a change, or raise Superseded if this run is declared dead before the commit."""

        def change_if_alive(connection: Connection) -> T:
            self.keep_alive(connection)
            return change(connection, *args, **kwargs)

        return self.commit(change.__name__, change_if_alive)

    def commit_once(
        self,
        name: str,
        change: Callable[[Connection], T],
        was_committed: Callable[[Connection, T], bool],
    ) -> T:
        """Commit a change that begins with `keep_alive`, and that must not be made twice."""

        def was_committed_by_now(connection: Connection, result: T) -> bool:
            # This waits for that commit, should the server still be at it.
            instances.renew(connection, self.id, self.guid, self.lease)
            return was_committed(connection, result)

        return self.commit(name, change, was_committed_by_now)

    def beat(self, must_stop: bool | None) -> None:
        """Do this run's part of one heartbeat.

        `must_stop` says whether it was asked to stop, and is None if it is not running on record.
        """
        if self._unwritten_closings:
            with suppress(Superseded):
                Ledger(self.database, patience=0).write(_end, self._unwritten_closings)
            _forget(self._unwritten_closings)
            return
        if must_stop is None:
            self.is_superseded = True
            return
        if must_stop:
            self._on_stop()
        self._renew_if_due()

    def _renew_if_due(self) -> None:
        now = time.monotonic()
        if now - self._renewed_at < self.lease / 4:
            return
        impatient = Ledger(self.database, patience=0.5)
        impatient.write(instances.renew, self.id, self.guid, self.lease)
        self._renewed_at = now
        if self.log.is_new:  # so that a run that is killed has a log too
            impatient.write(instances.keep_log, self.id, self.log.text())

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
        """Add an increment for the piece, and begin its first attempt.

        Returns None if another run got there first: `reserve` said so, or the piece's key is taken.
        """

        def claim(connection: Connection) -> IncrementRecord | None:
            self.keep_alive(connection)
            if reserve and not reserve(connection, piece):
                raise _ClaimedByAnother
            try:
                record = new_increments.claim_new(
                    connection,
                    self.job,
                    source,
                    piece,
                    instance_id=self.id,
                    in_doubt=in_doubt,
                    id=id,
                )
                if piece.key_hash:
                    flush(connection)  # so that a key that is taken raises here
            except IntegrityError:
                if piece.key_hash is None:
                    raise
                raise _ClaimedByAnother from None
            return record

        try:
            return self.commit_once("claim", claim, _is_claimed)
        except _ClaimedByAnother:
            return None

    def claim_again(self, id: int, *, in_doubt: bool) -> IncrementRecord | None:
        """Begin the next attempt. None if another run holds the increment, or has finished it."""

        def claim(connection: Connection) -> IncrementRecord | None:
            self.keep_alive(connection)
            record = increments.get(connection, id, lock=True)
            if record is None:
                return None
            if record.is_open and record.in_doubt and not in_doubt:
                raise UsageError(
                    f"Increment {id} was begun with a target, and only its receipt there says how "
                    "far it got. Run once more with target=, or: etlmanage skip "
                    f"{self.job.arguments} --increment {id} --reason ..."
                )
            return moves.claim(connection, record, self.id, in_doubt=in_doubt)

        return self.commit_once("claim", claim, _is_claimed)

    def take_from_parent(self, record: IncrementRecord) -> bool:
        """Take over an increment that the parent has claimed for this worker.

        Returns False if another worker has died with it since.
        """
        return self.write_if_alive(moves.hand_over, record, self.id)

    def give_back(self, record: IncrementRecord) -> None:
        """Give back an increment that this run has claimed, and that nobody has begun."""
        self.write(moves.release, record.id, self.id)

    def doubt_marks(self) -> bool:
        return self.write(moves.doubt_marks, self.job.family_id)

    def fence(self, record: IncrementRecord) -> IncrementRecord | None:
        return self.write(moves.fence, record)

    def record(self, entry: Entry) -> None:
        """Commit an entry, together with the run's counts so far, so that those survive a kill."""
        record = entry.record
        new_counts = self._new_counts(entry)

        def apply(connection: Connection) -> None:
            if new_counts:
                self.keep_alive(connection, add_counts(self._counts.peek(), new_counts))
            if not entry.apply(connection):
                raise self.note_superseded()

        def has_finished(connection: Connection, _: None) -> bool:
            # The lock waits for that commit, should the server still be at it.
            current = increments.get(connection, record.id, lock=True)
            return current is not None and current.generation > record.generation

        self.commit_once(entry.name, apply, has_finished)
        self._counts.add(new_counts)
        self._checkpointed_counts.pop(record.epoch, None)
        if entry.name == "checkpoint" and entry.progress:
            self._checkpointed_counts[record.epoch] = entry.progress.counts

    def _new_counts(self, entry: Entry) -> Counts:
        """What the attempt has counted since its last entry, or since it began."""
        progress = entry.progress
        if progress is None:
            return {}
        has_started_over = progress == Progress(evidence=progress.evidence)
        if has_started_over:
            return {}
        recorded = self._checkpointed_counts.get(entry.record.epoch, entry.record.counts)
        return subtract_counts(progress.counts, recorded)

    # The end.

    def end(self, closings: Sequence[Closing]) -> None:
        """Make the final write: this run's closing, after those of runs that have waited for it."""

        def has_ended(connection: Connection, _: None) -> bool:
            run = instances.get(connection, self.id)
            return run is not None and run.status not in ("running", "dead")

        try:
            self.commit_once("end", lambda connection: _end(connection, closings), has_ended)
        except DatabaseError as error:
            # The heartbeat tries again, or a long-lived process would seem to run for ever.
            self._unwritten_closings = closings
            liveness.guids_in_this_process.discard(self.guid)
            raise DatabaseError(
                f"The end of instance {self.id} could not be recorded. {error} What it committed "
                "is safe, and the job's next start puts the record right."
            ) from None
        finally:
            if not self._unwritten_closings:
                _forget(closings)

    def close(self, connection: Connection, closing: Closing) -> None:
        """Write this run's closing, in the transaction of whichever run makes the final write."""
        ending = closing.ending
        is_success = ending.status is InstanceStatus.SUCCEEDED
        # The instance's row comes first: whoever declares it dead locks in that order too.
        instances.end(
            connection,
            self.job.id,
            self.link,
            ending,
            counts=self._final_counts(connection, closing),
            peak_memory_bytes=process.peak_memory(),
            seconds_ago=_seconds_waited(closing),
            log=None if is_success else self.log.text(),
            stays_open=closing.stays_open,
            if_ended=self.note_superseded,
        )
        for entry in closing.entries:
            if not entry.apply(connection):
                raise self.note_superseded()
        if closing.unclaimed_increment:
            id, piece = closing.unclaimed_increment
            progress = Progress(counts=closing.counts, result=closing.result)
            new_increments.add_done(
                connection, self.job, piece, progress, id=id, instance_id=self.id
            )
        if closing.resumed_origin:
            replays.drop_unreached(connection, self.job.id, closing.resumed_origin, by=self.id)
        if not is_success or ending.is_skip:
            moves.fail_all(connection, self.id, ending.message or "", contested=False)
        elif closing.with_success:
            closing.with_success(connection)
        if ending.is_skip and self.job.owner_id is None:
            moves.queue_cut_short(connection, [self.id, *self._step_ids(connection)])
        self.looks.store(connection)

    def _final_counts(self, connection: Connection, closing: Closing) -> Counts:
        of_steps = instances.counts_of_steps(connection, self.id) if closing.has_steps else {}
        of_entries = [self._new_counts(entry) for entry in closing.entries]
        return add_counts(self._counts.peek(), closing.counts, of_steps, *of_entries)

    def _step_ids(self, connection: Connection) -> list[int]:
        """The instances of this run's steps, at any depth."""
        descendants = instances.descendants(connection, self.id)
        return [run.id for run in descendants if run.job.startswith(f"{self.job.name}/")]


def _seconds_waited(closing: Closing) -> float:
    """How long the run has waited for a shared commit, to the millisecond."""
    if not closing.left_block_at:
        return 0.0
    return int(1000 * (time.monotonic() - closing.left_block_at)) / 1000


def _end(connection: Connection, closings: Sequence[Closing]) -> None:
    for closing in closings:
        closing.ledger.close(connection, closing)


def _forget(closings: Sequence[Closing]) -> None:
    """Take these runs off this process's lists of live ones."""
    for closing in closings:
        live.pop(closing.ledger.guid, None)
        liveness.guids_in_this_process.discard(closing.ledger.guid)


def _is_claimed(connection: Connection, claimed: IncrementRecord | None) -> bool:
    """Whether the ledger has that claim, after a commit that got no answer."""
    if claimed is None:
        return False
    current = increments.get(connection, claimed.id)
    if current is None:
        return False
    return current.epoch == claimed.epoch and current.instance_id == claimed.instance_id
