"""The course of an instance: start, recovery, resume, and the commits that end it."""

from __future__ import annotations

import logging
import os
from dataclasses import replace

from sqlalchemy.exc import SQLAlchemyError

from etlmanage.errors import AlreadyRunning, DatabaseError, EtlManageError, WorkFailed
from etlmanage.increment import recovery, replays, resume
from etlmanage.increment.claims import claim_again
from etlmanage.increment.run import Run
from etlmanage.instance import signals
from etlmanage.instance.ending import SUCCESS, ending_of, is_clean, work_failed
from etlmanage.instance.live import Entry
from etlmanage.instance.start import Start, start
from etlmanage.job import arguments, context
from etlmanage.job.job import Job
from etlmanage.records import IncrementRecord, Progress, add_counts
from etlmanage.store import ledger, moves

log = logging.getLogger("etlmanage")

# A stop that lands inside a driver or SQLAlchemy may come out as one of these.
_IN_PLACE_OF_A_STOP = (DatabaseError, SQLAlchemyError, AssertionError)


def begin_job(run: Run, wanted: Start, params: arguments.Params, resume_flag: bool | None) -> Job:
    job, has_history = begin(run, wanted, params)
    me = run.instance
    try:
        if run.output.target:
            recovery.recover(run)
        while has_history:
            origin = resume.choose_origin(me, params.identity, resume=resume_flag)
            job._work_on(origin, origin, resumed=origin != me.id)
            resume.clear_abandoned(run, me.read(lambda db: ledger.claimable(db, me.job.id, None)))
            # If the target shows that work as finished after all, this run is other work.
            has_history = origin != me.id and not resume_own(
                job, me.read(lambda db: ledger.get(db, job._origin_id))
            )
        job._stays_open = True
    except BaseException as error:
        end(job, error)
        raise
    return job


def begin(run: Run, wanted: Start, params: arguments.Params) -> tuple[Job, bool]:
    """Record the start of a job or step. Also returns whether it has open work on record."""
    if run.atomic:
        shared = {**wanted.values, "atomic_target": run.atomic.target.name}
        wanted = replace(wanted, values=shared, beside=[one.id for one in run.atomic.members])
    has_history = start(run.instance, wanted)
    job = Job(run, params, wanted.values)
    run.outer = outer._run if (outer := context.enclosing()) else None
    if run.outer and wanted.scope_id is None:
        run.outer.has_nested_job = True
    context.enter(job)
    run.instance.begin()
    log.info("Started %s as instance %s.", run.instance.job.label, job.id)
    return job, has_history


def resume_own(job: Job, record: IncrementRecord | None) -> bool:
    """Take up the increment that an earlier try left. False if it turns out to be finished."""
    if record is None:
        return True
    run = job._run
    if claim := claim_again(run, None, record, record.piece):
        job._origin_id = record.id
        job._open_own(claim)
        return True
    now = run.instance.read(lambda db: ledger.get(db, record.id))
    if now and now.status == "running":
        raise AlreadyRunning(
            f"Instance {now.instance_id} is working on increment {now.id} of {now.job}. Wait for "
            "it to end."
        )
    return False


def end(job: Job, error: BaseException | None) -> None:
    """Record how the block ended. Raises if it had ended cleanly and yet did not succeed."""
    run = job._run
    if run.pid != os.getpid():  # a forked child is leaving its parent's block
        return
    try:
        if error is not None and not is_clean(error):
            plain = run.own._commits.explain(error) if run.own else error
            _fail(job, plain)
            if run.instance.stop_code and isinstance(error, _IN_PLACE_OF_A_STOP):
                run.instance.check()
            if plain is not error:
                raise plain
        else:
            _succeed(job)
    finally:
        job._has_ended = True
        run.instance.leave()
        context.leave(job)


def _succeed(job: Job) -> None:
    run, me = job._run, job._run.instance
    root = run.atomic if run.atomic and run.atomic.root is me else None
    try:
        _check_complete(job)
    except BaseException as error:
        _fail(job, error)
        raise
    with signals.shielded():
        try:
            entries = _finish_own(job)
            if root:
                root.commit()
                root.close()
        except BaseException as error:
            _fail(job, error)
            raise
        counts = add_counts(run.recorded.peek(), run.loose.peek())
        # The instance's row first: whoever declares it dead locks in that order too.
        entries.insert(0, me.ending_entry(SUCCESS, counts, stays_open=False))
        if job._resumed and me.job.owner_id is None:
            by = f"instance {me.id}"
            entries.append(lambda db: replays.drop_unreached(db, me.job.id, job._scope_id, by))
        if root:
            me.end([*root.entries, *entries], root.members)
        elif run.atomic:
            run.atomic.entries += entries
            run.atomic.members.append(me)
        else:
            me.end(entries)
    log.info("Instance %s of %s succeeded.", me.id, me.job.label)


def _check_complete(job: Job) -> None:
    run = job._run
    run.check()
    for increment in list(run.handed.values()):
        if increment._is_waiting:
            increment._give_back()
        elif increment is not run.own:
            raise WorkFailed(
                f"The job ended while {increment} was still open. Leave its block first."
            )
    if run.failures:
        raise work_failed(run.failures)
    if run.own and run.own._in_chunks:
        raise WorkFailed(
            "The job left its chunks() loop early, so it is unfinished. Its next run resumes there."
        )
    for plan in job._plans.values():
        plan._retract_if_unused()
    if job._is_increment and not run.has_source and run.output.target:
        job._own()


def _finish_own(job: Job) -> list[Entry]:
    run, me = job._run, job._run.instance
    if run.own:
        entry = run.own._seal(job._result)
        run.recorded.add(run.own._commits.take_counts())
        return [entry]
    if run.has_source or not job._is_increment:
        return []
    progress = Progress(counts=run.loose.peek(), result=job._result)
    return [lambda db: moves.add_done(db, me.job, job._origin_id, job._piece, me.id, progress)]


def _fail(job: Job, error: BaseException) -> None:
    run, me = job._run, job._run.instance
    with signals.shielded():
        own = run.own._commits if run.own else None
        undone = run.atomic or (own and (own.used_target or own.progress.is_checkpoint))
        for increment in list(run.handed.values()):
            if not run.is_in_another_thread(increment):
                increment._fail(error, on_purpose=True)
        counts = (
            {}
            if run.atomic
            else add_counts(run.recorded.peek(), {} if undone else run.loose.peek())
        )
        ending = ending_of(error, me.stop_code)
        me.superseded |= bool(run.handed)  # so that such a thread commits nothing more
        entries, others = [me.ending_entry(ending, counts, stays_open=job._stays_open)], []
        if run.atomic and run.atomic.root is me:
            run.atomic.close()
            entries, others = [*run.atomic.rollback_entries(), *entries], run.atomic.members
        elif run.atomic:
            run.atomic.doom(me.job.name, error)
        try:
            me.end(entries, others)
        except EtlManageError as problem:  # the job's own exception matters more
            log.error("%s", problem)
        log.info(
            "Instance %s of %s ended %s: %s", me.id, me.job.label, ending.status, ending.message
        )
