"""The end of a run: checking that its work is complete, and recording how it ended."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from etlmanage.errors import DatabaseError, EtlManageError, WorkFailed
from etlmanage.ledger import jobs
from etlmanage.ledger.runs import instances, resume
from etlmanage.ledger.runs.run_ledger import Closing
from etlmanage.model.records import InstanceStatus
from etlmanage.runtime.attempts.phases import Phase
from etlmanage.runtime.exits import SUCCESS, ending_of, is_clean, skip_behind
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.process import signals
from etlmanage.runtime.run import Run, RunPhase
from etlmanage.secrets.error_text import work_failed
from etlmanage.system import process

log = logging.getLogger("etlmanage")

# A stop that lands inside a driver or SQLAlchemy may come out as one of these.
_IN_PLACE_OF_A_STOP = (DatabaseError, SQLAlchemyError, AssertionError, RuntimeError)


def end_run(
    run: Run, error: BaseException | None, *, result: str | None = None, is_increment: bool = True
) -> None:
    """Record how the run's block ended. Raises if it had ended cleanly and yet did not succeed.

    `result` is a step's. A run is no increment if others stand for all of its work.
    """
    try:
        if error is None or is_clean(error):
            _succeed(run, result, is_increment=is_increment and not run.has_source)
            return
        explained = run.own.write.explain(error) if run.own else error
        _fail(run, explained)
        if run.stop.code and isinstance(error, _IN_PLACE_OF_A_STOP):
            run.stop.check()
        if explained is not error:
            raise explained
    finally:
        run.phase = RunPhase.ENDED
        run.stop.unlisten()


def end_skipped_run(run: Run, error: BaseException) -> None:
    """End a run whose Airflow task was skipped.

    A skip rolls back what is open, as any exception does, but leaves nothing to resume.
    """
    if any(skip_behind(failure) is None for failure in run.failures.values()):
        end_run(run, None)  # raises WorkFailed: a skip must not hide a failure that was caught
        return
    ledger = run.ledger

    def close_skipped(connection: Connection) -> None:
        # The job is locked first, as by a resuming run.
        jobs.find(connection, ledger.job.name, ledger.job.work_item, lock=True)
        instance = instances.get(connection, ledger.id)
        if instance and instance.open_since and instance.status is InstanceStatus.SUCCEEDED:
            resume.abandon(connection, instance, process.actor(), instance.message)

    end_run(run, error)
    if not run.is_step:
        with suppress(DatabaseError):  # then the next run with these params resumes it
            ledger.write(close_skipped)
    skip = skip_behind(error)
    if skip is not None and skip is not error:
        raise skip from None


def _succeed(run: Run, result: str | None, *, is_increment: bool) -> None:
    ledger = run.ledger
    try:
        _require_complete(run)
        if is_increment and run.output.target.promises.receipts:
            run.own_attempt()  # for a receipt, also if it has written nothing
    except BaseException as error:
        _fail(run, error)
        raise
    with signals.shielded():
        try:
            entries = [run.own.finish(result)] if run.own else []
            run.unit.commit(ledger, entries)
        except BaseException as error:
            _fail(run, error)
            raise
        is_unclaimed = is_increment and not run.own
        closing = Closing(
            ledger=ledger,
            ending=SUCCESS,
            entries=entries,
            counts=run.counts.peek(),
            has_steps=run.steps.any_started,
            unclaimed_increment=(run.origin_id, run.own_piece) if is_unclaimed else None,
            result=result,
            with_success=lambda connection: run.run_checks(Moments.with_success, connection),
            resumed_origin=run.scope_id if run.is_resumed and not run.is_step else None,
        )
        run.unit.succeed(closing, run.check_alive)
    log.info("Instance %s of %s succeeded.", ledger.id, ledger.job.label)


def _require_complete(run: Run) -> None:
    """Raise if anything has failed or is still open, and let each source do its last work."""
    run.check()
    for attempt in run.attempts:
        if attempt.phase is Phase.HANDED_OUT:
            attempt.give_back()
        elif attempt is not run.own:
            raise WorkFailed(
                f"The job ended while {attempt} was still open. Leave its block first."
            )
    if run.failures:
        raise work_failed(run.failures)
    if run.own and run.own.phase is Phase.IN_CHUNKS:
        raise WorkFailed(
            "The job left its chunks() loop early, so it is unfinished. Its next run resumes there."
        )
    run.finish_sources()


def _fail(run: Run, error: BaseException) -> None:
    ledger = run.ledger
    own = run.own
    with signals.shielded():
        loses_counts = own and (own.write.was_used or own.progress.is_checkpoint)
        for attempt in run.attempts:
            is_in_other_thread = attempt.is_inside and attempt.thread != threading.get_ident()
            if attempt is own or not is_in_other_thread:
                attempt.fail(error, on_purpose=True)
        if run.attempts:  # other threads are in them, and must commit nothing more
            ledger.note_superseded()
        has_work = run.phase is RunPhase.WORKING or run.is_resumed
        closing = Closing(
            ledger=ledger,
            ending=ending_of(error, run.stop.code),
            counts={} if loses_counts else run.counts.peek(),
            stays_open=has_work and not run.is_step,
            has_steps=run.steps.any_started,
        )
        try:
            run.unit.fail(closing, error)
        except EtlManageError as problem:  # the job's own exception matters more
            log.error("%s", problem)
    ending = closing.ending
    log.info(
        "Instance %s of %s ended %s: %s", ledger.id, ledger.job.label, ending.status, ending.message
    )
