"""One run of a job or step, from its start on record to its end."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import field, replace
from enum import Enum, auto
from typing import Any, Concatenate

from sqlalchemy.exc import SQLAlchemyError

from etlmanage.db import Database
from etlmanage.errors import AlreadyRunning, DatabaseError, EtlManageError, UsageError, WorkFailed
from etlmanage.ledger import increments
from etlmanage.ledger.ledger import P
from etlmanage.ledger.runs import resume
from etlmanage.ledger.runs.run_ledger import Closing, RunLedger
from etlmanage.ledger.runs.starts import Start
from etlmanage.ledger.runs.tally import Tally
from etlmanage.model.frozen import frozen
from etlmanage.model.identity import Identity
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Piece, SourceRecord
from etlmanage.runtime import recovery
from etlmanage.runtime.attempts.attempt import Attempt, Phase
from etlmanage.runtime.attempts.claims import Claim, Claims
from etlmanage.runtime.exits import SUCCESS, ending_of, is_clean
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.process import heartbeat, signals
from etlmanage.runtime.steps.names import StepNames
from etlmanage.runtime.units import Unit
from etlmanage.secrets.error_text import drop_frames, work_failed
from etlmanage.sources.base import Reading
from etlmanage.targets.base import Output

log = logging.getLogger("etlmanage")

_WHOLE_FAILURES = 3
"""This many keep their tracebacks, and with those the data that their frames held."""

# A stop that lands inside a driver or SQLAlchemy may come out as one of these.
_IN_PLACE_OF_A_STOP = (DatabaseError, SQLAlchemyError, AssertionError, RuntimeError)

_inside: ContextVar[tuple[Attempt, ...]] = ContextVar("etlmanage_attempts", default=())
"""Those that this thread or asyncio task has entered."""


@frozen
class Spec:
    """What a run is asked to be. That of a step can be sent to another process."""

    control: Database
    start: Start
    output: Output
    family: str
    """The job's name, also in its steps."""
    params: Mapping[str, Any] = field(default_factory=dict)
    identity: Identity
    checks: Callable[[Run], Sequence[Moments]]
    switch_listeners: Callable[[], None]
    """Called before a start, in whichever process that happens."""

    def __repr__(self) -> str:
        return f"<spec of {self.start.shown_name or self.start.name}>"  # the params hold secrets


class RunPhase(Enum):
    RECOVERING = auto()  # on record, and not yet sure which piece of work it is
    WORKING = auto()
    ENDED = auto()


class Run:
    """Making one records its start, and `end` must follow.

    `outer` is the run around it in this thread, and `within` the one whose stop it shares.
    """

    def __init__(self, spec: Spec, unit: Unit, outer: Run | None, within: Run | None) -> None:
        start, shared = spec.start, unit.target
        if shared:
            values = {**start.values, "atomic_target": shared.name}
            start = replace(start, values=values, beside=unit.waiting())
        self.spec, self.unit, self.outer = spec, unit, outer
        self.output = replace(spec.output, target=shared) if shared else spec.output
        self.concurrent = start.concurrent and start.scope_id is None
        self.pid, self.thread = os.getpid(), threading.get_ident()
        self.stop: signals.Stop = signals.Stop(within.stop if within else None)
        self.ledger = RunLedger(spec.control, start, self.stop.request)
        self.claims = Claims(self.ledger, self.output.target, spec.family, self.check)
        self.phase = RunPhase.WORKING if start.scope_id else RunPhase.RECOVERING
        self.origin_id = self.ledger.id
        """The first try at this work, and so the id of its own increment."""
        self.own: Attempt | None = None
        """The increment that a run without a source is, once it has been asked for."""
        self.counts = Tally()
        """Those made outside any source's increment."""
        self.failures: dict[str, BaseException] = {}
        self.steps = StepNames()
        self._checks = spec.checks(self)
        self._sources: dict[str, Callable[[], None]] = {}
        self._attempts: dict[int, Attempt] = {}  # claimed, and not yet ended
        self._has_nested_job = False
        self._lock = threading.RLock()
        unit.join(self.ledger)
        heartbeat.tend(self.ledger)
        self.stop.listen()
        log.info("Started %s as instance %s.", self.ledger.job.label, self.ledger.id)

    @property
    def scope_id(self) -> int:
        """The first try at the job's work, to which the increments of its steps belong."""
        return self.spec.start.scope_id or self.origin_id

    @property
    def is_resumed(self) -> bool:
        return self.scope_id != self.ledger.id

    @property
    def has_source(self) -> bool:
        return bool(self._sources)

    def check(self) -> None:
        """Raise if no further work may begin or commit."""
        self.check_alive()
        self.unit.check()

    def check_alive(self) -> None:
        if os.getpid() != self.pid:
            raise UsageError(
                "A forked process cannot go on with its parent's job. End it with sys.exit(), or "
                "use job.map() or job.partitions() with an executor."
            )
        self.stop.check()
        if self.ledger.is_superseded:
            raise self.ledger.lost()

    def require_running(self, what: str) -> None:
        if self.phase is RunPhase.ENDED or self.pid != os.getpid():
            raise UsageError(
                f"{what} works only inside the job's `with` block, in its own process. "
                "For other processes, use job.map() or job.partitions() with an executor."
            )

    def lock_wait(self) -> float | None:
        return self.claims.lock_wait()

    def look(
        self, moment: Callable[Concatenate[Moments, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Have every check do what it does at that moment."""
        for check in self._checks:
            getattr(check, moment.__name__)(*args, **kwargs)

    # Which work it is.

    def find_work(self, wants_resume: bool | None) -> None:
        """For a job: settle what earlier runs have left, and take up their work or begin anew."""
        me, output = self.ledger, self.output
        if self.outer:
            self.outer.note_nested_job()
        if output.target.promises.receipts:
            recovery.recover(self.claims, self)
            output.target.check_tables(output.tables, output.keys)
        is_chosen = not me.has_history
        while not is_chosen:
            self.origin_id = resume.find_origin(me, self.spec.identity, resume=wants_resume)
            self.clear_abandoned(me.read(increments.claimable, me.job.id, None))
            # If the target shows that work as finished after all, this run is other work.
            is_chosen = not self.is_resumed or self.take_up(me.read(increments.get, self.origin_id))
        self.phase = RunPhase.WORKING

    def take_up(self, record: IncrementRecord | None) -> bool:
        """Go on with the increment that an earlier try left. False if that is finished."""
        if record is None:
            return True
        if claim := self.claims.again(None, record.id, record.piece):
            self.origin_id = record.id
            self._open_own(claim)
            return True
        now = self.ledger.read(increments.get, record.id)
        if now and now.status is IncrementStatus.RUNNING:
            raise AlreadyRunning(
                f"Instance {now.instance_id} is working on increment {now.id} of {now.job}. Wait "
                "for it to end."
            )
        return False

    def clear_abandoned(self, records: Iterable[IncrementRecord]) -> None:
        """Carry out the retractions among these increments without a source."""
        for record in (one for one in records if one.action is Action.RETRACT):
            self.retract(None, record)

    def retract(self, source: SourceRecord | None, record: IncrementRecord) -> None:
        """Carry out a queued retraction, unless another run has it."""
        if claim := self.claims.again(source, record.id, record.piece):
            with Attempt(self, claim, Reading()):
                pass

    def own_attempt(self) -> Attempt:
        with self._lock:
            if self.own is None:
                claim = self.claims.new(None, self._piece, id=self.origin_id)
                assert claim
                return self._open_own(claim)
            return self.own

    def _open_own(self, claim: Claim) -> Attempt:
        self.own = Attempt(self, claim, Reading(), self.counts)
        self.own.open(self.thread)
        return self.own

    @property
    def _piece(self) -> Piece:
        return Piece(scope_id=self.scope_id, params_hash=self.spec.identity.work)

    # Its parts.

    def use_source(self, name: str, before_end: Callable[[], None] = lambda: None) -> None:
        self._sources[name] = before_end

    def uses_source(self, name: str) -> bool:
        return name in self._sources

    def give_back_unentered(self, source_id: int) -> None:
        """What this thread was handed of that source, and has left behind."""
        for one in list(self._attempts.values()):
            is_mine = (one.record.source_id, one.thread) == (source_id, threading.get_ident())
            if is_mine and one.phase is Phase.HANDED:
                one.give_back()

    def note_use(self, attempt: Attempt) -> None:
        """It has used the target, so the blocks around it are no plain copies."""
        for other in _inside.get():
            if other is not attempt:
                other.writer.copies.note_other_use()

    def note_nested_job(self) -> None:
        self._has_nested_job = True

    def may_count_for_others(self, attempt: Attempt) -> bool:
        """Whether its counts may be of what a source's increments, steps or nested jobs wrote."""
        has_parts = self.has_source or self.steps.any_started
        return self._has_nested_job or (attempt is self.own and has_parts)

    def track(self, attempt: Attempt) -> None:
        """Called by an attempt that has been claimed, entered or ended."""
        others = tuple(one for one in _inside.get() if one is not attempt)
        _inside.set((*others, attempt) if attempt.is_inside and attempt is not self.own else others)
        if attempt.phase in (Phase.FAILED, Phase.ENDED):
            self._attempts.pop(attempt.record.id, None)
            self.failures.pop(str(attempt), None)
        else:
            self._attempts[attempt.record.id] = attempt

    def innermost(self) -> Attempt | None:
        """The increment that the caller is in. A helper thread is in the only one that is open."""
        attempts = list(self._attempts.values())
        entered = [one for one in attempts if one.is_inside and one is not self.own]
        if mine := [one for one in _inside.get() if one in entered]:
            return mine[-1]
        is_helper = len(entered) == 1 and entered[0].thread != threading.get_ident()
        return entered[0] if is_helper else None

    def failed(self, name: str, error: BaseException) -> None:
        last = next(reversed(self.failures.values()), error)
        if len(self.failures) > _WHOLE_FAILURES and last is not error:
            drop_frames(last)  # not the new one, which is still on its way up
        self.failures[name] = error
        self.unit.note_failure(name, error)

    def free_target(self, what: str) -> None:
        """Let go of `job.connection` before `what` opens a transaction of its own."""
        if self.own and not self.own.close_if_idle():
            move = (
                "Checkpoints do not commit in a replay, so run it with ETLMANAGE_ATOMIC=1."
                if self.own.is_replay
                else "Call job.checkpoint() first, move that work into a step, or pass atomic=True."
            )
            raise UsageError(
                f"job.connection has uncommitted work, so {what} could wait on this job's own "
                f"locks. {move}"
            )

    # The end.

    def end(
        self, error: BaseException | None, *, result: str | None = None, is_increment: bool = True
    ) -> None:
        """Record how the block ended. Raises if it had ended cleanly and yet did not succeed.

        `result` is a step's. A run is no increment if others stand for all of its work.
        """
        try:
            if error is None or is_clean(error):
                self._succeed(result, is_increment and not self.has_source)
                return
            plain = self.own.write.explain(error) if self.own else error
            self._fail(plain)
            if self.stop.code and isinstance(error, _IN_PLACE_OF_A_STOP):
                self.stop.check()
            if plain is not error:
                raise plain
        finally:
            self.phase = RunPhase.ENDED
            self.stop.unlisten()

    def _succeed(self, result: str | None, is_increment: bool) -> None:
        me = self.ledger
        try:
            self._check_complete()
            if is_increment and self.output.target.promises.receipts:
                self.own_attempt()  # for a receipt, also if it has written nothing
        except BaseException as error:
            self._fail(error)
            raise
        with signals.shielded():
            try:
                entries = [self.own.finish(result)] if self.own else []
                self.unit.commit(me, entries)
            except BaseException as error:
                self._fail(error)
                raise
            closing = Closing(
                ledger=me,
                ending=SUCCESS,
                entries=entries,
                counts=self.counts.peek(),
                has_steps=self.steps.any_started,
                own=(self.origin_id, self._piece) if is_increment and not self.own else None,
                result=result,
                with_success=lambda connection: self.look(Moments.with_success, connection),
                resumed=self.scope_id if self.is_resumed and me.job.owner_id is None else None,
            )
            self.unit.succeed(closing, self.check_alive)
        log.info("Instance %s of %s succeeded.", me.id, me.job.label)

    def _check_complete(self) -> None:
        self.check()
        for attempt in list(self._attempts.values()):
            if attempt.phase is Phase.HANDED:
                attempt.give_back()
            elif attempt is not self.own:
                raise WorkFailed(
                    f"The job ended while {attempt} was still open. Leave its block first."
                )
        if self.failures:
            raise work_failed(self.failures)
        if self.own and self.own.phase is Phase.IN_CHUNKS:
            raise WorkFailed(
                "The job left its chunks() loop early, so it is unfinished. Its next run resumes "
                "there."
            )
        for before_end in self._sources.values():
            before_end()

    def _fail(self, error: BaseException) -> None:
        me, own = self.ledger, self.own
        with signals.shielded():
            is_undone = own and (own.write.was_used or own.progress.is_checkpoint)
            for attempt in list(self._attempts.values()):
                if (
                    attempt is own
                    or not attempt.is_inside
                    or attempt.thread == threading.get_ident()
                ):
                    attempt.fail(error, on_purpose=True)
            if self._attempts:  # other threads are in them, and must commit nothing more
                me.lost()
            has_work = self.phase is RunPhase.WORKING or self.is_resumed
            closing = Closing(
                ledger=me,
                ending=ending_of(error, self.stop.code),
                counts={} if is_undone else self.counts.peek(),
                stays_open=has_work and me.job.owner_id is None,
                has_steps=self.steps.any_started,
            )
            try:
                self.unit.fail(closing, error)
            except EtlManageError as problem:  # the job's own exception matters more
                log.error("%s", problem)
        ending = closing.ending
        log.info(
            "Instance %s of %s ended %s: %s", me.id, me.job.label, ending.status, ending.message
        )
