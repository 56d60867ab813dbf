"""The object that a script holds while it loads one increment."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection

from etlmanage import callbacks, values
from etlmanage.db import Fault
from etlmanage.errors import EtlManageError, ReplayRefused, UsageError
from etlmanage.increment import clearing, recovery
from etlmanage.increment.claims import Claim, behind_the_dead
from etlmanage.increment.commits import Commits
from etlmanage.increment.run import Run
from etlmanage.increment.tally import Tally
from etlmanage.instance.ending import describe, is_clean, safe_text
from etlmanage.instance.live import Entry
from etlmanage.instance.signals import shielded
from etlmanage.records import Action, Clearing, IncrementStatus, Move, Progress
from etlmanage.store import moves
from etlmanage.target import tables
from etlmanage.target.connection import TargetConnection
from etlmanage.target.tables import TableName

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
log = logging.getLogger("etlmanage")


class _State(Enum):
    HANDED = auto()
    OPEN = auto()
    FAILED = auto()
    ENDED = auto()


class Increment:
    """One attempt at a piece of a source. It is done only if its `with` block exits cleanly.

    Its rows and its receipt commit together, so a kill at any moment neither loses nor repeats it.
    """

    _spare: TableName | None = None
    """A table that clearing must leave alone."""

    def __init__(self, run: Run, claim: Claim, pending: Tally | None = None) -> None:
        self._run = run
        self._claim = claim
        self._record = claim.record
        self._commits = Commits(run, claim, pending or Tally())
        self._state = _State.HANDED
        self._deleted: clearing.Deleted | None = None
        self._deletes_later = False
        self._cleaned_up = False
        self._skip_reason: str | None = None
        self._in_chunks = False
        self._chunks_done = False
        self._after_chunks: tuple[Progress, Any] | None = None
        """Where a chunks() loop ended without a checkpoint, and the writes up to there."""
        self._shows_output = claim.record.progress.is_checkpoint
        self._thread = run.thread
        run.handed[self.id] = self

    @property
    def id(self) -> int:
        """The same across retries and replays. Write it into each row's `increment_id`."""
        return self._record.id

    @property
    def attempt(self) -> int:
        """1 the first time that it is handed out."""
        return self._record.attempts

    @property
    def is_replay(self) -> bool:
        return self._record.action is not Action.LOAD

    @property
    def connection(self) -> TargetConnection:
        """The target, in the transaction that also carries the receipt. Do not commit it."""
        self._require_open("connection")
        if self._run.output.target is None:
            raise UsageError("This job has no connection. Pass target= to job_instance.")
        self._delete_put_off()
        return self._commits.load().connection

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction: for COPY and the like."""
        return self.connection.dbapi

    @property
    def position(self) -> Any:
        """The last checkpoint's value; else how many items `chunks` has committed; else None."""
        progress = self._commits.progress
        if progress.position is None:
            return progress.chunk_items or None
        return values.decode(progress.position)

    def count(self, **counts: int) -> None:
        """Add to `input`, `output`, `updated`, `rejected`, `deleted` or a name of your own.

        The counts go on record with the next commit, and are lost with a rollback.
        """
        self._require_open("count()")
        self._commits.pending.add(counts)

    def checkpoint(self, value: Any = None) -> None:
        """Commit the work so far together with `value`, which a later attempt gets as `position`.

        In a replay or an atomic job nothing commits before the end. Raises Superseded if another
        instance has taken over.
        """
        self._require_open("checkpoint()")
        if self._in_chunks:
            raise UsageError(
                "checkpoint() inside a chunks() loop would commit part of a chunk, which a resumed "
                "run would load again. Remove it: chunks() checkpoints by itself."
            )
        self._checkpoint(Progress(position=values.encode(value, "The checkpoint")))
        self._chunks_done, self._after_chunks = False, None

    def chunks(self, items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
        """Yield lists of `size` items, committing each when the loop asks for the next.

        Once a chunk passes with nothing written, as in reading ahead, the rest commits at the end.
        A later attempt skips what was committed. If its items differ, the increment is cleared and
        starts over; CannotClear or SourceError is raised where that is not possible.
        """
        return self._chunks(items, size, watched=True)

    def _chunks(self, items: Iterable[T], size: int, *, watched: bool) -> Iterator[list[T]]:
        from etlmanage.increment.chunks import chunks

        self._require_open("chunks()")
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise UsageError(f"chunks() takes a list or other iterable, not {items!r}.")
        size = values.positive(size, "size")
        if self._in_chunks or self._chunks_done:
            raise UsageError(
                "A resumed run could not tell two chunks() loops apart. Chain the items into one "
                "loop, use a step for each, or call checkpoint() between them and check position."
            )
        self._in_chunks = True
        return chunks(self, items, size, watched=watched)

    def skip(self, reason: str) -> None:
        """Give the increment up on purpose: before, inside or after a failed `with` block.

        Uncommitted work is rolled back. It is not handed out again unless it is replayed.
        """
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError("skip() needs a reason, for whoever reads the ledger later.")
        if self._state is _State.ENDED:
            raise UsageError(f"{self} has ended, so it cannot be skipped. Use etlmanage retract.")
        self._skip_reason = safe_text(reason)
        if self._state is _State.FAILED:
            self._run.check()
            recovery.give_up(self._run, self.id, self._skip_reason)
            self._end(_State.ENDED)
        elif self._state is _State.HANDED:
            self._run.free_target("skipping an increment")
            self.__exit__(None, None, None)

    def __str__(self) -> str:
        return self._record.label

    def __repr__(self) -> str:
        return f"<{self}, attempt {self.attempt}>"

    def __enter__(self) -> Self:
        if self._state is not _State.HANDED:
            raise UsageError(
                f"{self} can be entered once. To try again, iterate over its plan anew."
            )
        self._run.check()
        self._run.free_target("an increment")
        self._thread = threading.get_ident()
        self._run.enter(self)
        self._open()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._run.pid:  # a forked child is leaving its parent's block
            return
        if error is not None:
            plain = self._commits.explain(error)
            self._fail(plain, on_purpose=is_clean(error))
            if self._skip_reason and self._state is _State.FAILED and isinstance(error, Exception):
                self.skip(self._skip_reason)
            target = self._run.output.target
            if target and self._run.lock_wait(self._record) and target.fault(error) is Fault.LOCKED:
                raise behind_the_dead(self._record, error) from error
            if plain is not error:
                raise plain
        elif self._in_chunks and not self._skip_reason:
            log.warning("%s stays unfinished: its chunks() loop was left early.", self)
            self._fail(EtlManageError("Its chunks() loop was left early."), on_purpose=True)
        else:
            with shielded():
                entry = self._seal()
                self._commits.record(entry)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)

    # For kinds of source to extend.

    def _prepare(self) -> None:
        """Called on entry, after any clearing."""

    def _verify(self, *, final: bool) -> None:
        """Raise if what was read must not be committed."""

    def _release(self) -> None:
        """Called once the attempt is over."""

    # The attempt's course.

    def _open(self) -> None:
        self._state = _State.OPEN
        record, claim = self._record, self._claim
        try:
            if record.action is not Action.LOAD:
                if not record.keep_rows and (claim.left_output or record.attempts > 1):
                    self._require_clearing(claim.left_output)
                    # A job's own rows go when it first needs the target, which its steps use first.
                    is_job = record.id == record.piece.scope_id
                    self._deletes_later = is_job and record.action is Action.REPLAY
                    if not self._deletes_later:
                        self._delete_rows(required=claim.left_output)
                    self._clean_up()
            elif claim.outdated:
                self._start_over("its content changed after a checkpoint")
            elif record.attempts > 1 and not record.progress.is_checkpoint:
                self._clear(required=False)
            self._prepare()
            self._commits.commit_clearing()
        except BaseException as error:
            self._fail(error)
            raise

    def _can_clear(self) -> bool:
        output = self._run.output
        return bool(output.cleanup or output.upserts or set(output.tables) - {self._spare})

    def _require_clearing(self, left_output: bool) -> None:
        output, record = self._run.output, self._record
        retracts = record.action is Action.RETRACT
        abandoned = record.is_abandoned
        if not left_output or (abandoned and output.target is None):
            return
        if not self._can_clear() or (
            retracts and not abandoned and output.clearing is Clearing.UPSERTS
        ):
            why = "its run was abandoned" if abandoned else f"it is due for a {record.action}"
            raise clearing.cannot_clear(record, self._run.instance.job.arguments, why)

    def _clear(self, *, required: bool) -> None:
        self._delete_rows(required=required)
        self._clean_up()

    def _delete_rows(self, *, required: bool) -> None:
        if names := self._run.output.tables:
            load = self._commits.load()
            self._deleted = clearing.delete_rows(
                load, names, self.id, self._run.control_guid, spare=self._spare, required=required
            )

    def _delete_put_off(self) -> None:
        if self._deletes_later:
            self._delete_rows(required=self._claim.left_output)
            self._deletes_later = False

    def _clean_up(self) -> None:
        if cleanup := self._run.output.cleanup:
            self._cleaned_up = True
            callbacks.refuse_lazy(cleanup(self), "cleanup=")

    def _start_over(self, why: str) -> None:
        if not self._can_clear():
            raise clearing.cannot_clear(self._record, self._run.instance.job.arguments, why)
        log.warning("%s starts over, because %s.", self, why)
        self._delete_rows(required=True)
        self._commits.forget_progress()  # first, or a kill would resume past what was cleaned up
        self._clean_up()

    def _checkpoint(self, progress: Progress) -> None:
        if self._skip_reason:
            raise UsageError(f"{self} was skipped, so nothing more of it can be committed.")
        self._verify(final=False)
        if not self._commits.deferred:
            self._require_output(final=False)
        self._commits.checkpoint(progress)

    def _require_output(self, *, final: bool) -> None:
        """Refuse a count of output that the transaction does not bear out."""
        run, commits = self._run, self._commits
        if self._shows_output or not run.output.tables or run.output.cleanup:
            return
        counted = commits.pending.peek().get("output", 0)
        # A job's own counts may be of what its parts wrote.
        has_parts = self is run.own and (run.has_source or run.instance.has_steps)
        if has_parts or run.has_nested_job or (final and counted <= 0):
            return
        self._shows_output = commits.may_have_written() or (counted > 0 and self._has_rows())
        if counted > 0 and not self._shows_output:
            raise UsageError(
                f"{self._record.job} counted {counted:,} output rows in {self}, and wrote nothing "
                "through its connection. Write through that, not through a connection of your own, "
                "and commit an ORM Session before the block ends. For output that goes elsewhere, "
                "count it under another name, or pass cleanup= to job_instance."
            )

    def _has_rows(self) -> bool:
        """Asked only after a savepoint has undone the last write, because it may take a scan."""
        load = self._commits.load()
        if load.connection.changed_rows is not False:
            return False
        with load.own() as db:
            found = tables.resolve(db, self._run.output.tables, spare=self._spare, required=False)
            return any(tables.has_rows(db, one, self.id) for one in found)

    def _seal(self, result: str | None = None) -> Entry:
        """Finish in the target. Returns what the ledger must then be told."""
        try:
            if self._skip_reason:
                entry = self._seal_skipped(self._skip_reason)
            elif self._record.action is Action.RETRACT:
                entry = self._commits.finish(IncrementStatus.SKIPPED, retracted=True)
            else:
                self._delete_put_off()
                self._verify(final=True)
                if self._commits.used_target:
                    self._commits.load().check()
                if self.is_replay and self._deleted and self._deleted.rows:
                    counted = self._commits.pending.peek().get("output", 0)
                    clearing.guard_replay(
                        self._commits.load(), self._record, self._deleted, counted
                    )
                else:
                    self._require_output(final=True)
                entry = self._commits.finish(IncrementStatus.DONE, result=result)
        except BaseException as error:
            target = self._run.output.target
            if target and self._can_be_put_back and target.fault(error) is Fault.CONSTRAINT:
                refused = clearing.refused_at_commit([self.id], error)
                self._fail(refused)
                raise refused from None
            self._fail(error)
            raise
        if self._run.atomic and self._can_be_put_back and not self._skip_reason:
            self._run.atomic.replays.append(self._record)
        self._end(_State.ENDED)
        return entry

    def _seal_skipped(self, reason: str) -> Entry:
        self._commits.roll_back()
        if self._can_be_put_back:
            return self._put_back(f"Skipped: {reason}")
        return self._commits.finish(
            IncrementStatus.SKIPPED, reason=reason, retracted=self.is_replay
        )

    @property
    def _can_be_put_back(self) -> bool:
        return self.is_replay and not self._cleaned_up

    def _put_back(self, message: str) -> Entry:
        def put_back(connection: Connection) -> None:
            moves.put_back(connection, Move.FINISH, self._record, message)

        return put_back

    def _fail(self, error: BaseException, *, on_purpose: bool = False) -> None:
        if self._state in (_State.FAILED, _State.ENDED):
            return
        with shielded():
            self._end(_State.FAILED)
            if self._run.atomic or not on_purpose:
                self._run.failed(str(self), error)
            refused = isinstance(error, ReplayRefused) and self._can_be_put_back
            message = describe(error)
            self._commits.fail(message, self._put_back(message) if refused else None)
            if refused:
                self._state = _State.ENDED

    def _end(self, state: _State) -> None:
        self._state = state
        self._run.leave(self)
        self._run.handed.pop(self.id, None)
        self._run.failures.pop(str(self), None)
        try:
            self._release()
        finally:
            self._commits.close()

    @property
    def _is_waiting(self) -> bool:
        return self._state is _State.HANDED

    def _give_back(self) -> None:
        """It was handed out, and the script never entered it."""
        self._end(_State.ENDED)
        self._run.instance.write(lambda db: moves.release(db, self._record))

    def _release_if_idle(self) -> bool:
        if self._after_chunks:
            (progress, writes), self._after_chunks = self._after_chunks, None
            # With nothing written since, the loop was filtering and did not read ahead.
            if not self._commits.wrote_since(writes):
                self._checkpoint(progress)
        return self._commits.close_if_idle()

    def _require_open(self, what: str) -> None:
        if self._state is not _State.OPEN or os.getpid() != self._run.pid:
            raise UsageError(f"{what} of {self} works only inside its `with` block and process.")
