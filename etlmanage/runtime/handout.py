"""Handing out what a source has left: replays and unfinished increments first, then new ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from etlmanage.errors import UsageError
from etlmanage.ledger import increments, instances, liveness, replays
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Piece
from etlmanage.runtime.attempt import Attempt, Phase
from etlmanage.runtime.claims import Claim
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source


class Handout:
    """One source in one run. Making it puts the source on record, and hands nothing out."""

    def __init__(self, run: Run, source: Source) -> None:
        run.require_running("A source")
        run.check()
        self.run, self.source = run, source
        self._was_started = False
        run.use_source(source.name)
        source.open(run)
        run.give_back_unentered(source.record.id)
        run.use_source(source.name, self._retract_if_unused)

    def left(self) -> Iterator[tuple[int | None, bool, Piece]]:
        """The id, whether it is a replay, and the piece of each. Changes nothing."""
        self.source.begin_look()
        found = self._found()
        stale = (one for one in found if one.status is IncrementStatus.DONE and one.stale)
        actions = {one.id: (one, one.action) for one in self._open(found)}
        actions |= {one.id: (one, Action.REPLAY) for one in stale if self.source.follows}
        for due in self.source.due(self.run):
            actions[due.record.id] = due.record, due.order.action
        for record, action in actions.values():
            if action is not Action.RETRACT:
                yield record.id, action is Action.REPLAY, record.piece
        for piece in self.source.new_pieces(self.run):
            yield None, False, piece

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
        self._see_dead_workers()
        self.source.begin_look()
        self.source.begin_pass(self.run)
        tried: set[int] = set()
        # With keys, a new increment should take a row over before the old one would delete it.
        has_keys = bool(self.run.output.keys)
        yield from self._claim_open(tried, with_stale=not has_keys)
        for claim in self._claim_new():
            tried.add(claim.record.id)
            yield claim
        # What changed or was orphaned meanwhile: an upstream replay, a fellow worker's death.
        self._see_dead_workers()
        yield from self._claim_open(tried)
        if has_keys and tried:  # what those have uncovered
            yield from self._claim_open(tried)

    def _attempt(self, claim: Claim) -> Attempt:
        return Attempt(self.run, claim, self.source.reading(self.run, claim.record))

    def _found(self) -> list[IncrementRecord]:
        me = self.run.ledger
        return me.read(increments.open_ones, me.job.family_id, self.source.record.id)

    def _open(self, found: list[IncrementRecord] | None = None) -> list[IncrementRecord]:
        records = self._found() if found is None else found
        return self.source.unfinished([one for one in records if one.is_open])

    def _claim_open(
        self, tried: set[int], only: Action | None = None, *, with_stale: bool = True
    ) -> Iterator[Claim]:
        run, me, source, upserts = self.run, self.run.ledger, self.source, self.run.output.upserts
        if dues := source.due(run):
            tried -= me.write_if_alive(replays.queue_due, dues, me.id, upserts=upserts)
        found = self._found()
        if with_stale and (stale := [one.id for one in found if one.stale and not one.is_loading]):
            how = {"upserts": upserts, "follows": source.follows}
            tried -= me.write_if_alive(replays.queue_stale, stale, me.id, **how)
            found = self._found()
        waiting = deque(self._open(found))
        while waiting:
            record = waiting.popleft()
            if record.id in tried or (only and record.action is not only):
                continue
            tried.add(record.id)
            piece = record.piece if record.action is Action.RETRACT else source.current(run, record)
            run.free_target("an increment")
            claim = run.claims.again(source.record, record.id, piece) if piece else None
            if claim and claim.record.action is Action.RETRACT:
                with self._attempt(claim):
                    pass
            elif claim:
                yield claim
                if upserts and record.status is IncrementStatus.FAILED:
                    waiting = deque(self._open())  # those that had overtaken it come again

    def _claim_new(self) -> Iterator[Claim]:
        run, source = self.run, self.source
        pieces = source.new_pieces(run)
        while found := next(pieces, None):
            if (piece := source.complete(run, found)) is None:
                continue
            if claim := run.claims.new(source.record, piece, source.reserve):
                yield claim
            elif source.is_sequence:
                pieces = source.new_pieces(run)

    def _retract_if_unused(self) -> None:
        """A script that saw an empty plan and did not iterate still owes its retractions."""
        if not self._was_started:
            deque(self._claim_open(set(), only=Action.RETRACT))

    def _see_dead_workers(self) -> None:
        me = self.run.ledger
        if self.run.concurrent:
            runs = me.read(instances.running, me.job.family_id)
            if any(map(liveness.seems_dead, runs)):
                me.write(liveness.declare_deaths, runs)
