"""Handing out what a source has left: replays and unfinished increments first, then new ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from etlmanage.errors import UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo import replays
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Piece
from etlmanage.runtime import resets
from etlmanage.runtime.attempts.attempt import Attempt, Phase
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source


class Handout:
    """One source in one run. Making it puts the source on record, and hands nothing out."""

    def __init__(self, run: Run, source: Source) -> None:
        run.require_running("A source")
        run.check()
        self.run, self.source = run, source
        self._was_started = self._has_loaded = False
        run.use_source(source.name)
        source.look(run)
        if (record := source.find(run)).reset:
            resets.start_over(run, source, record)
            record = source.find(run)
        if not record.has_loaded:
            resets.redo(run, record)
        source.attach(run, record)
        run.look(Moments.before_opening, source)
        source.open(run)
        run.give_back_unentered(source.record.id)
        run.look(Moments.before_loading, source)
        run.use_source(source.name, self._before_end)

    def left(self) -> Iterator[tuple[int | None, bool, Piece]]:
        """The id, whether it is a replay, and the piece of each. Changes nothing."""
        yield from self._left_open()
        for piece in self._new_pieces():
            yield None, False, piece

    def count_left(self) -> int:
        again = len(self._left_open())
        return again if self.source.must_wait else again + self.source.count_new(self.run)

    def _left_open(self) -> list[tuple[int, bool, Piece]]:
        self.source.begin_look()
        found = self._found()
        stale = (one for one in found if one.status is IncrementStatus.DONE and one.stale)
        actions = {one.id: (one, one.action) for one in self._open(found)}
        actions |= {one.id: (one, Action.REPLAY) for one in stale if self.source.follows}
        for due in self._due(found):
            actions[due.record.id] = due.record, due.order.action
        return [
            (record.id, action is Action.REPLAY, record.piece)
            for record, action in actions.values()
            if action is not Action.RETRACT
        ]

    def attempts(self) -> Iterator[Attempt]:
        for claim in self.claims():
            yield (attempt := self._attempt(claim))
            if attempt.phase is Phase.HANDED:
                raise UsageError(
                    f"The next increment was asked for, but {attempt} was never entered. Put its "
                    "work in a `with` block, or call skip(). To look ahead, use plan.pending."
                )

    def claims(self) -> Iterator[Claim]:
        self._was_started = True
        self.run.check()
        self.run.give_back_unentered(self.source.record.id)
        self.run.look(Moments.before_loading, self.source)
        self._see_dead_workers()
        self.source.begin_look()
        self.source.begin_pass(self.run)
        tried: set[int] = set()
        # With keys, a new increment should take a row over before the old one would delete it.
        has_keys = bool(self.run.output.keys)
        found = self._found()
        yield from self._claim_open(tried, found, with_stale=not has_keys)
        for claim in self._claim_new():
            tried.add(claim.record.id)
            yield claim
        self._after_loading()
        if not (found or tried or self.source.has_queued or self.run.concurrent):
            return
        # What changed or was orphaned meanwhile: an upstream replay, a fellow worker's death.
        self._see_dead_workers()
        yield from self._claim_open(tried, self._found())
        if has_keys and tried:  # what those have uncovered
            yield from self._claim_open(tried, self._found())

    def _attempt(self, claim: Claim) -> Attempt:
        return Attempt(self.run, claim, self.source.reading(self.run, claim.record))

    def _found(self) -> list[IncrementRecord]:
        me = self.run.ledger
        return me.read(increments.open_ones, me.job.family_id, self.source.record.id)

    def _open(self, found: list[IncrementRecord]) -> list[IncrementRecord]:
        return self.source.unfinished([one for one in found if one.is_open])

    def _due(self, found: list[IncrementRecord]) -> list[replays.Due]:
        return self.source.due(self.run, [one for one in found if one.is_open])

    def _claim_open(
        self,
        tried: set[int],
        found: list[IncrementRecord],
        only: Action | None = None,
        *,
        with_stale: bool = True,
    ) -> Iterator[Claim]:
        run, me, source, upserts = self.run, self.run.ledger, self.source, self.run.output.upserts
        if dues := self._due(found):
            tried -= me.write_if_alive(replays.queue_due, dues, me.id, upserts=upserts)
            found = self._found()
        if with_stale and (stale := [one.id for one in found if one.stale and not one.is_loading]):
            how = {"upserts": upserts, "follows": source.follows}
            tried -= me.write_if_alive(replays.queue_stale, stale, me.id, **how)
            found = self._found()
        if not only and (again := [r for r in found if r.id not in tried and _is_to_be_redone(r)]):
            run.look(Moments.before_redoing, source, again)
            found = self._found()
        waiting = deque(self._open(found))
        while waiting:
            record = waiting.popleft()
            if record.id in tried or (only and record.action is not only):
                continue
            tried.add(record.id)
            piece = record.piece if record.action is Action.RETRACT else source.current(run, record)
            if piece and record.action is not Action.RETRACT:
                run.look(Moments.before_claim, source, piece, record)
            run.free_target("an increment")
            claim = run.claims.again(source.record, record.id, piece) if piece else None
            if claim and claim.record.action is Action.RETRACT:
                with self._attempt(claim):
                    pass
            elif claim:
                yield claim
                if upserts and record.status is IncrementStatus.FAILED:
                    # Those that had overtaken it come again.
                    waiting = deque(self._open(self._found()))

    def _claim_new(self) -> Iterator[Claim]:
        run, source = self.run, self.source
        pieces = self._new_pieces()
        while found := next(pieces, None):
            if (piece := source.complete(run, found)) is None:
                continue
            run.look(Moments.before_claim, source, piece, None)
            if claim := run.claims.new(source.record, piece, source.reserve):
                yield claim
            elif source.is_sequence:
                pieces = self._new_pieces()

    def _new_pieces(self) -> Iterator[Piece]:
        return iter(()) if self.source.must_wait else self.source.new_pieces(self.run)

    def _after_loading(self) -> None:
        if not self._has_loaded:
            self._has_loaded = True
            self.run.look(Moments.after_loading, self.source)

    def _before_end(self) -> None:
        if not self._was_started:  # a script that saw an empty plan, and did not iterate
            deque(self._claim_open(set(), self._found(), only=Action.RETRACT))
        self._after_loading()
        self.run.look(Moments.before_end, self.source)

    def _see_dead_workers(self) -> None:
        me = self.run.ledger
        if self.run.concurrent:
            runs = me.read(instances.running, me.job.family_id)
            if any(map(liveness.seems_dead, runs)):
                me.write(liveness.declare_deaths, runs)


def _is_to_be_redone(record: IncrementRecord) -> bool:
    if record.is_open:
        return record.action is Action.REPLAY
    return record.status is IncrementStatus.DONE and record.stale is not None
