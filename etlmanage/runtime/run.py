"""One run of a job or step: its start, which work it is, and its parts."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from enum import Enum, auto
from typing import Any, Concatenate

from etlmanage.db import Database
from etlmanage.errors import AlreadyRunning, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.ledger import P
from etlmanage.ledger.runs import resume
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.ledger.runs.starts import Start
from etlmanage.ledger.runs.tally import Tally
from etlmanage.model.frozen import frozen
from etlmanage.model.identity import Identity
from etlmanage.model.records import Action, IncrementRecord, IncrementStatus, Piece, SourceRecord
from etlmanage.runtime import recovery
from etlmanage.runtime.attempts import open_attempts
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.claims import Claim, Claims
from etlmanage.runtime.attempts.phases import OVER
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.process import heartbeat, signals
from etlmanage.runtime.steps.names import StepNames
from etlmanage.runtime.units import Unit
from etlmanage.secrets.error_text import drop_frames
from etlmanage.sources.base import Reading
from etlmanage.targets.job_output import Output

log = logging.getLogger("etlmanage")

_FAILURES_WITH_FRAMES = 3
"""This many failures keep their tracebacks, and with those the data that their frames held."""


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
    """A live run of a job or step. Making one records its start, and `end_run` must follow.

    `outer` is the run around it in this thread, and `within` the one whose stop it shares.
    """

    def __init__(self, spec: Spec, unit: Unit, outer: Run | None, within: Run | None) -> None:
        self.spec = spec
        self.unit = unit
        self.outer = outer
        self.within = within
        self.output: Output = spec.output
        start = spec.start
        if unit.target:  # it is part of an atomic job
            self.output = replace(spec.output, target=unit.target)
            values = {**start.values, "atomic_target": unit.target.name}
            start = replace(start, values=values, beside=unit.waiting_runs())
            start = replace(start, job_run_id=unit.outermost_run_id())  # it may see that snapshot
        self.concurrent = start.concurrent and start.scope_id is None
        self.pid = os.getpid()
        self.thread = threading.get_ident()
        self.stop: signals.Stop = signals.Stop(within.stop if within else None)
        self.ledger = RunLedger(spec.control, start, self.stop.request)
        self.claims = Claims(self.ledger, self.output.target, spec.family, self.check)
        self.phase = RunPhase.WORKING if start.scope_id else RunPhase.RECOVERING
        self.origin_id = self.ledger.id
        """The first try at this work, and so the id of its own increment."""
        self.attempts = open_attempts.OpenAttempts()
        self.counts = Tally()
        """The counts that were made outside any source's increment."""
        self.failures: dict[str, BaseException] = {}
        self.steps = StepNames()
        self._checks = spec.checks(self)
        self._sources: dict[str, Callable[[], None]] = {}
        """By the name of each source that it uses, what that does before the run's end."""
        self._has_nested_job = False
        self._lock = threading.RLock()
        unit.join(self.ledger)
        heartbeat.keep_alive(self.ledger)
        self.stop.listen()
        log.info("Started %s as instance %s.", self.ledger.job.label, self.ledger.id)

    @property
    def own(self) -> Attempt | None:
        """The increment that a run without a source is, once it has been asked for."""
        return self.attempts.own

    @property
    def own_piece(self) -> Piece:
        return Piece(scope_id=self.scope_id, params_hash=self.spec.identity.work)

    @property
    def is_step(self) -> bool:
        return self.ledger.job.owner_id is not None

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
        """Raise if the run is stopping, was declared dead, or belongs to another process."""
        if os.getpid() != self.pid:
            raise UsageError(
                "A forked process cannot go on with its parent's job. End it with sys.exit(), or "
                "use job.map() or job.partitions() with an executor."
            )
        self.stop.check()
        if self.ledger.is_superseded:
            raise self.ledger.note_superseded()

    def require_running(self, what: str) -> None:
        if self.phase is RunPhase.ENDED or self.pid != os.getpid():
            raise UsageError(
                f"{what} works only inside the job's `with` block, in its own process. "
                "For other processes, use job.map() or job.partitions() with an executor."
            )

    def lock_wait(self) -> float | None:
        return self.claims.lock_wait()

    def run_checks(
        self, moment: Callable[Concatenate[Moments, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call that method of `Moments` on every check."""
        for check in self._checks:
            getattr(check, moment.__name__)(*args, **kwargs)

    # Which work it is.

    def find_work(self, wants_resume: bool | None) -> None:
        """For a job: settle what earlier runs have left, and take up their work or begin anew."""
        if self.outer:
            self.outer.note_nested_job()
        target = self.output.target
        if target.promises.receipts:
            recovery.recover(self.claims, self)
            target.check_tables(self.output.tables, self.output.keys)
        if self.ledger.has_history:
            self._choose_origin(wants_resume)
        if self.is_resumed and self._has_finished_steps():  # whose results may say what to load
            self.ledger.looks.date_back(self.origin_id)
        self.phase = RunPhase.WORKING

    def _choose_origin(self, wants_resume: bool | None) -> None:
        ledger = self.ledger
        while True:
            self.origin_id = resume.find_origin(ledger, self.spec.identity, resume=wants_resume)
            self.clear_abandoned(ledger.read(increments.claimable, ledger.job.id, None))
            if not self.is_resumed or self.take_up(ledger.read(increments.get, self.origin_id)):
                return
            # The target shows that work as finished after all, so this run is other work.

    def _has_finished_steps(self) -> bool:
        records = self.ledger.read(increments.in_scope, self.ledger.job.id, self.origin_id)
        return any(record.is_finished_step for record in records)

    def take_up(self, record: IncrementRecord | None) -> bool:
        """Go on with the increment that an earlier try left. Returns False if that is finished."""
        if record is None:
            return True
        if claim := self.claims.again(None, record.id, record.piece):
            self.origin_id = record.id
            self._open_own(claim)
            return True
        current = self.ledger.read(increments.get, record.id)
        if current and current.status is IncrementStatus.RUNNING:
            raise AlreadyRunning(
                f"Instance {current.instance_id} is working on increment {current.id} of "
                f"{current.job}. Wait for it to end."
            )
        return False

    def clear_abandoned(self, records: Iterable[IncrementRecord]) -> None:
        """Carry out the retractions among these increments without a source."""
        for record in records:
            if record.action is Action.RETRACT:
                self.retract(None, record)

    def retract(self, source: SourceRecord | None, record: IncrementRecord) -> None:
        """Carry out a queued retraction, unless another run has it."""
        if claim := self.claims.again(source, record.id, record.piece):
            with Attempt(self, claim, Reading()):
                pass

    def own_attempt(self) -> Attempt:
        """The attempt at the run's own increment, which the first call claims and opens."""
        with self._lock:
            if self.own:
                return self.own
            claim = self.claims.new(None, self.own_piece, id=self.origin_id)
            assert claim
            return self._open_own(claim)

    def _open_own(self, claim: Claim) -> Attempt:
        attempt = Attempt(self, claim, Reading(), self.counts)
        self.attempts.own = attempt
        attempt.open(self.thread)
        return attempt

    # Its parts.

    def use_source(self, name: str, before_end: Callable[[], None] = lambda: None) -> None:
        self._sources[name] = before_end

    def uses_source(self, name: str) -> bool:
        return name in self._sources

    def finish_sources(self) -> None:
        """Let each source do its last work, once the script has left the run's block."""
        for before_end in self._sources.values():
            before_end()

    def note_target_use(self, attempt: Attempt) -> None:
        """Note that an attempt has used the target, so the blocks around it are no plain copies."""
        for other in open_attempts.around(attempt):
            other.writer.copies.note_other_use()

    def note_nested_job(self) -> None:
        self._has_nested_job = True

    def may_count_for_others(self, attempt: Attempt) -> bool:
        """Whether the attempt may count what a source's increments, steps or nested jobs wrote."""
        has_parts = self.has_source or self.steps.any_started
        return self._has_nested_job or (attempt is self.own and has_parts)

    def track(self, attempt: Attempt) -> None:
        """Take note that an attempt has been claimed, entered or ended."""
        self.attempts.track(attempt)
        if attempt.phase in OVER:  # an earlier failure of its increment no longer counts
            self.failures.pop(str(attempt), None)

    def note_failure(self, name: str, error: BaseException) -> None:
        """Note the failure of an increment or a step, which keeps the run from succeeding."""
        previous = next(reversed(self.failures.values()), error)
        if len(self.failures) > _FAILURES_WITH_FRAMES and previous is not error:
            drop_frames(previous)  # not the new one, which is still on its way up
        self.failures[name] = error
        self.unit.note_failure(name, error)

    def free_target(self, what: str) -> None:
        """Let go of `job.connection` before `what` opens a transaction of its own."""
        if self.own is None or self.own.close_if_idle():
            return
        if self.own.is_replay:
            advice = "Checkpoints do not commit in a replay, so run it with ETLMANAGE_ATOMIC=1."
        else:
            advice = "Call job.checkpoint() first, move that work into a step, or pass atomic=True."
        raise UsageError(
            f"job.connection has uncommitted work, so {what} could wait on this job's own "
            f"locks. {advice}"
        )
