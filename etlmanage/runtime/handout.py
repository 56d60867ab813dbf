"""Handing out what a source has left: replays and unfinished increments first, then new ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from etlmanage.errors import UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo import replays
from etlmanage.ledger.runs import instances, liveness
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Piece
from etlmanage.runtime import resets
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.attempts.phases import Phase
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source


@frozen
class Remaining:
    """An increment that is left to load. A new one has no `id` yet."""

    piece: Piece
    id: int | None = None
    is_replay: bool = False


class Handout:
    """One source in one run. Making it puts the source on record, and hands nothing out."""

    def __init__(self, run: Run, source: Source) -> None:
        run.require_running("A source")
        run.check()
        self.run = run
        self.source = source
        self._was_iterated = False
        self._has_loaded = False
        self._has_put_off = False
        """Whether this pass has left a new piece for a later run."""
        run.use_source(source.name)
        source.check_source(run)
        record = source.find_record(run)
        if record.reset:
            resets.carry_out(run, source, record)
            record = source.find_record(run)
        if not record.has_loaded:
            resets.repeat_retractions(run, record)
        run.ledger.looks.begin(record.id)
        source.attach(run, record)
        run.run_checks(Moments.before_opening, source)
        source.open(run)
        run.attempts.give_back_unentered(source.record.id)
        run.run_checks(Moments.before_loading, source)
        run.use_source(source.name, self._before_end)

    # Saying what is left, which changes nothing.

    def remaining(self) -> Iterator[Remaining]:
        on_record = self._remaining_on_record()
        yield from on_record
        is_empty = not on_record
        for piece in self._new_pieces():
            is_empty = False
            yield Remaining(piece=piece)
        if is_empty:
            self._finish_look()

    def count_remaining(self) -> int:
        count = len(self._remaining_on_record())
        if not self.source.must_wait:
            count += self.source.count_new(self.run)
        if not count:
            self._finish_look()
        return count

    def _remaining_on_record(self) -> list[Remaining]:
        """The increments that are unfinished, or that iterating would queue for a replay."""
        self.source.forget_pending()
        records = self._read_open_and_idle()
        actions = {record.id: (record, record.action) for record in self._claimable(records)}
        for record in records:
            if record.status is IncrementStatus.DONE and record.stale and self.source.follows:
                actions[record.id] = (record, Action.REPLAY)
        for due in self._due_for_redo(records):
            actions[due.record.id] = (due.record, due.request.action)
        return [
            Remaining(id=record.id, is_replay=action is Action.REPLAY, piece=record.piece)
            for record, action in actions.values()
            if action is not Action.RETRACT
        ]

    # Handing it out.

    def attempts(self) -> Iterator[Attempt]:
        for claim in self.claims():
            attempt = self._attempt(claim)
            yield attempt
            if attempt.phase is Phase.HANDED_OUT:
                raise UsageError(
                    f"The next increment was asked for, but {attempt} was never entered. Put its "
                    "work in a `with` block, or call skip(). To look ahead, use plan.pending."
                )

    def claims(self) -> Iterator[Claim]:
        """Claim each increment that is left, one at a time, as it is asked for."""
        self._was_iterated = True
        self._has_put_off = False
        yield from self._claim_all()
        self._finish_look()

    def _claim_all(self) -> Iterator[Claim]:
        self.run.check()
        self.run.attempts.give_back_unentered(self.source.record.id)
        self.run.run_checks(Moments.before_loading, self.source)
        self._declare_dead_workers()
        self.source.forget_pending()
        self.source.begin_pass(self.run)
        tried: set[int] = set()
        has_keys = bool(self.run.output.keys)
        records = self._read_open_and_idle()
        # With keys, a new increment should take a row over before the old one would delete it.
        yield from self._claim_open(tried, records, with_stale=not has_keys)
        for claim in self._claim_new():
            tried.add(claim.record.id)
            yield claim
        self._after_loading()
        may_have_more = records or tried or self.source.has_queued or self.run.concurrent
        if not may_have_more:
            return
        # What changed or was orphaned meanwhile: an upstream replay, a fellow worker's death.
        self._declare_dead_workers()
        yield from self._claim_open(tried, self._read_open_and_idle())
        if has_keys and tried:  # what those have uncovered
            yield from self._claim_open(tried, self._read_open_and_idle())

    def _claim_open(
        self, tried: set[int], records: list[IncrementRecord], *, with_stale: bool = True
    ) -> Iterator[Claim]:
        """Claim the open increments that are not in `tried`, and add them to it.

        A retraction is carried out here, and not handed out.
        """
        records = self._queue_redos(tried, records, with_stale=with_stale)
        redos = [record for record in records if record.id not in tried and _is_redo(record)]
        if redos:
            self.run.run_checks(Moments.before_redoing, self.source, redos)
            records = self._read_open_and_idle()
        waiting = deque(self._claimable(records))
        while waiting:
            record = waiting.popleft()
            if record.id in tried:
                continue
            tried.add(record.id)
            if claim := self._claim_or_retract(record):
                yield claim
                if self.run.output.upserts and record.status is IncrementStatus.FAILED:
                    # The increments that had overtaken it come again.
                    waiting = deque(self._claimable(self._read_open_and_idle()))

    def _queue_redos(
        self, tried: set[int], records: list[IncrementRecord], *, with_stale: bool
    ) -> list[IncrementRecord]:
        """Queue the increments whose input has changed, and take them out of `tried`.

        Returns `records`, read again if anything may have been queued.
        """
        ledger = self.run.ledger
        upserts = self.run.output.upserts
        if dues := self._due_for_redo(records):
            tried -= ledger.write_if_alive(replays.queue_due, dues, ledger.id, upserts=upserts)
            records = self._read_open_and_idle()
        stale_ids = [record.id for record in records if record.stale and not record.is_loading]
        if with_stale and stale_ids:
            follows = self.source.follows
            tried -= ledger.write_if_alive(
                replays.queue_stale, stale_ids, ledger.id, upserts=upserts, follows=follows
            )
            records = self._read_open_and_idle()
        return records

    def _claim_or_retract(self, record: IncrementRecord) -> Claim | None:
        """Claim an open increment. Returns None if it cannot be had, or has been retracted now."""
        piece: Piece | None = record.piece
        if record.action is not Action.RETRACT:
            piece = self.source.current_piece(self.run, record)
            if piece:
                self.run.run_checks(Moments.before_claim, self.source, piece, record)
        self.run.free_target("an increment")
        if not piece:
            return None
        claim = self.run.claims.again(self.source.record, record.id, piece)
        if claim and claim.record.action is Action.RETRACT:
            with self._attempt(claim):
                pass
            return None
        return claim

    def _claim_new(self) -> Iterator[Claim]:
        pieces = self._new_pieces()
        while planned := next(pieces, None):
            piece = self.source.complete_piece(self.run, planned)
            if piece is None:
                self._has_put_off = True
                continue
            self.run.run_checks(Moments.before_claim, self.source, piece, None)
            if claim := self.run.claims.new(self.source.record, piece, self.source.reserve):
                yield claim
            elif self.source.is_sequence:  # another run has it, so the rest must be planned anew
                pieces = self._new_pieces()

    def _attempt(self, claim: Claim) -> Attempt:
        return Attempt(self.run, claim, self.source.reading(self.run, claim.record))

    def _finish_look(self) -> None:
        """Note that the source has nothing more for this run, which moves its as-of time on."""
        is_held_back = self._has_put_off or self.source.must_wait
        as_of_run = None if is_held_back else self.source.as_of_run(self.run)
        self.run.ledger.looks.finish(self.source.record.id, as_of_run=as_of_run)

    def _after_loading(self) -> None:
        if not self._has_loaded:
            self._has_loaded = True
            self.run.run_checks(Moments.after_loading, self.source)

    def _before_end(self) -> None:
        if not self._was_iterated:  # a script that saw an empty plan, and did not iterate
            self._carry_out_retractions()
        self._after_loading()
        self.run.run_checks(Moments.before_end, self.source)

    def _carry_out_retractions(self) -> None:
        records = self._queue_redos(set(), self._read_open_and_idle(), with_stale=True)
        for record in self._claimable(records):
            if record.action is Action.RETRACT:
                self._claim_or_retract(record)

    def _declare_dead_workers(self) -> None:
        if not self.run.concurrent:
            return
        ledger = self.run.ledger
        running = ledger.read(instances.running, ledger.job.family_id)
        if any(map(liveness.seems_dead, running)):
            ledger.write(liveness.declare_deaths, running)

    # What the ledger and the source say.

    def _read_open_and_idle(self) -> list[IncrementRecord]:
        ledger = self.run.ledger
        return ledger.read(increments.open_and_idle, ledger.job.family_id, self.source.record.id)

    def _claimable(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        """The open increments among these that one run may take."""
        return self.source.unfinished([record for record in records if record.is_open])

    def _due_for_redo(self, records: list[IncrementRecord]) -> list[replays.Due]:
        """The finished increments that the source wants replayed or retracted."""
        return self.source.due(self.run, [record for record in records if record.is_open])

    def _new_pieces(self) -> Iterator[Piece]:
        return iter(()) if self.source.must_wait else self.source.new_pieces(self.run)


def _is_redo(record: IncrementRecord) -> bool:
    """Whether a finished increment is queued for a replay, or stale."""
    if record.is_open:
        return record.action is Action.REPLAY
    return record.status is IncrementStatus.DONE and record.stale is not None
