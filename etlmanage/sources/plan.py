"""Handing out what a source has left: replays and unfinished increments first, then new ones."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Generic

from sqlalchemy import Connection

from etlmanage.errors import UsageError
from etlmanage.increment import replays
from etlmanage.increment.claims import Claim, claim_again, claim_new
from etlmanage.increment.overtaken import FOLLOWS
from etlmanage.increment.run import Run
from etlmanage.instance import liveness
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Piece
from etlmanage.sources.base import Due, Held, Pending, Source
from etlmanage.store import instances, ledger


class Plan(Generic[Held]):
    """The increments that a source has left. `len` and `pending` change nothing; iterating does."""

    def __init__(self, run: Run, source: Source[Held]) -> None:
        self._run = run
        self._source = source
        self._last: Held | None = None
        self._was_started = False

    @property
    def pending(self) -> list[Pending]:
        describe = self._source.describe
        return [
            Pending(id=id, is_replay=again, **describe(piece)) for id, again, piece in self._left()
        ]

    def __len__(self) -> int:
        return sum(1 for _ in self._left())

    def __bool__(self) -> bool:
        return any(True for _ in self._left())

    def __iter__(self) -> Iterator[Held]:
        """Raises UsageError if the next increment is asked for before the last was entered."""
        self._give_back_unentered()
        for claim in self._claims():
            self._last = increment = self._source.increment(self._run, claim)
            yield increment
            if increment._is_waiting:
                raise UsageError(
                    f"The next increment was asked for, but {increment} was never entered. Put its "
                    "work in a `with` block, or call skip(). To look ahead, use plan.pending."
                )

    async def __aiter__(self) -> AsyncIterator[Held]:
        for increment in self:
            yield increment

    def progress(self, description: str | None = None) -> Iterator[Held]:
        """Iterate with a progress bar on standard error."""
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(escape(description or self._source.name), total=len(self))
            for increment in self:
                yield increment
                bar.advance(task)

    def _give_back_unentered(self) -> None:
        if self._last is not None and self._last._is_waiting:
            self._last._give_back()

    def _left(self) -> Iterator[tuple[int | None, bool, Piece]]:
        self._source.begin_look()
        actions = {record.id: (record, record.action) for record in self._open()}
        actions.update(
            {due.record.id: (due.record, due.action) for due in self._source.due(self._run)}
        )
        for record, action in actions.values():
            if action is not Action.RETRACT:
                yield record.id, action is Action.REPLAY, record.piece
        for piece in self._source.new_pieces(self._run):
            yield None, False, piece

    def _open(self) -> list[IncrementRecord]:
        me, source_id = self._run.instance, self._source.record.id
        found = me.read(lambda db: ledger.claimable(db, me.job.family_id, source_id))
        return self._source.unfinished(found)

    def _claims(self) -> Iterator[Claim]:
        self._was_started = True
        self._run.check()
        self._bury_dead_workers()
        self._source.begin_look()
        self._source.begin_pass(self._run)
        tried: set[int] = set()
        yield from self._claim_open(tried)
        for claim in self._claim_new():
            tried.add(claim.record.id)
            yield claim
        # What changed or was orphaned meanwhile: an upstream replay, a fellow worker's death.
        self._bury_dead_workers()
        yield from self._claim_open(tried)

    def _claim_open(self, tried: set[int], only: Action | None = None) -> Iterator[Claim]:
        run, source = self._run, self._source
        if dues := source.due(run):
            tried -= run.instance.write(partial(self._queue, dues))
        waiting = deque(self._open())
        while waiting:
            record = waiting.popleft()
            if record.id in tried or (only and record.action is not only):
                continue
            tried.add(record.id)
            retracts = record.action is Action.RETRACT
            piece = record.piece if retracts else source.current(run, record)
            run.free_target("an increment")
            claim = claim_again(run, source.record, record, piece) if piece else None
            if claim and claim.record.action is Action.RETRACT:
                with source.increment(run, claim):
                    pass
            elif claim:
                yield claim
                if run.output.upserts and record.status is IncrementStatus.FAILED:
                    waiting = deque(self._open())  # those that had overtaken it come again

    def _claim_new(self) -> Iterator[Claim]:
        run, source = self._run, self._source
        pieces = source.new_pieces(run)
        while found := next(pieces, None):
            if (piece := source.complete(found)) is None:
                continue
            if claim := claim_new(run, source.record, piece, partial(source.reserve, piece=piece)):
                yield claim
            elif source.is_sequence:
                pieces = source.new_pieces(run)

    def _retract_if_unused(self) -> None:
        """A script that saw an empty plan and did not iterate still owes its retractions."""
        if not self._was_started:
            for _ in self._claim_open(set(), only=Action.RETRACT):
                pass

    def _queue(self, dues: list[Due], connection: Connection) -> set[int]:
        me = self._run.instance
        me.hold(connection)
        queue = partial(replays.queue, connection, by=f"instance {me.id}")
        for due in dues:
            queue(
                [due.record],
                due.action,
                reason=due.reason,
                allow_shrink=due.allow_shrink,
                upstream_seen=due.upstream_seen,
            )
        replayed = [due.record for due in dues if due.action is Action.REPLAY]
        later = replays.later_than(connection, replayed) if self._run.output.upserts else []
        queue(later, Action.REPLAY, reason=FOLLOWS)
        return {record.id for record in (*later, *(due.record for due in dues))}

    def _bury_dead_workers(self) -> None:
        me = self._run.instance
        if self._run.concurrent:
            runs = me.read(lambda db: instances.running(db, me.job.family_id))
            if any(map(liveness.seems_dead, runs)):
                me.write(lambda db: liveness.bury(db, runs))
