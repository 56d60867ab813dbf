"""Which piece of work a run is: a new one, an unsuccessful run's, or one that is to be replayed."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import Connection

from etlmanage.errors import UnfinishedRun
from etlmanage.ledger import increments, jobs, moves, requests
from etlmanage.ledger.redo import replays
from etlmanage.ledger.runs import instances
from etlmanage.ledger.runs.run_ledger import RunLedger
from etlmanage.model.frozen import frozen
from etlmanage.model.identity import Identity
from etlmanage.model.records import (
    UNKNOWN_WORK,
    Action,
    IncrementRecord,
    InstanceRecord,
    RedoRequest,
)
from etlmanage.system import process

_ONLY_TOKENS_DIFFER = "had the same params but for a token, a key or the like"


@frozen
class Unresolved:
    """An unsuccessful run that was neither resumed nor abandoned."""

    run: InstanceRecord
    increments: list[IncrementRecord]
    """Those that it and its steps are. Empty if it has left nothing."""

    @property
    def is_over(self) -> bool:
        """Whether an operator has skipped the run's own increment, or dropped its replay."""
        own_id = self.run.origin_id
        return any(record.id == own_id and not record.is_open for record in self.increments)

    @property
    def waits_for_replay(self) -> bool:
        return any(record.is_open and record.action is Action.REPLAY for record in self.increments)


@frozen
class Choice:
    origin: int | None
    """The first try at the work. None for new work."""
    has_begun: bool
    """Whether that work has left something, so that it comes before a replay."""
    is_approved: bool
    """Whether something says that it is the same work."""
    closed: list[int]
    """The unsuccessful runs that this one stands in for."""


def choose(runs: Sequence[Unresolved], identity: Identity, *, resume: bool | None) -> Choice:
    """Decide which of these runs, newest first, a new one resumes.

    Raises UnfinishedRun where only a person can tell.
    """

    def preference(candidate: Unresolved) -> tuple[bool, bool, int]:
        run = candidate.run
        return identity.is_surely_same(run.tokens_hash), run.resume_approved, run.id

    over = [candidate for candidate in runs if candidate.is_over]
    empty = [candidate for candidate in runs if not candidate.increments]
    begun = [candidate for candidate in runs if candidate.increments and not candidate.is_over]
    closed = [candidate.run.id for candidate in over + empty]
    has_params = identity.exact is not None

    if begun:
        chosen = max(begun, key=preference)
        closed.append(chosen.run.id)
    elif empty:
        chosen = empty[0]
    else:
        is_approved = bool(resume) or has_params
        return Choice(origin=None, has_begun=False, is_approved=is_approved, closed=closed)

    is_asked_for = bool(resume or chosen.run.resume_approved)
    if begun and not is_asked_for and not identity.is_surely_same(chosen.run.tokens_hash):
        raise _same_work_unknown(chosen.run)
    is_approved = is_asked_for or chosen.waits_for_replay or has_params
    if not is_approved:
        _refuse_finished_steps(chosen)
    return Choice(
        origin=chosen.run.origin_id, has_begun=bool(begun), is_approved=is_approved, closed=closed
    )


def find_origin(ledger: RunLedger, identity: Identity, *, resume: bool | None) -> int:
    """Put on record which work this run is. Returns the id of the first try at it."""

    def record_origin(connection: Connection) -> int:
        jobs.find(connection, ledger.job.name, ledger.job.work_item, lock=True)
        ledger.keep_alive(connection)
        candidates = _candidates(connection, ledger, identity, resume=resume)
        choice = choose(candidates, identity, resume=resume)
        replayed = None
        if not choice.has_begun:
            replayed = _due_for_replay(connection, ledger, identity, resume=resume)
        origin = replayed or choice.origin or ledger.id
        if origin != ledger.id:  # on the first try's row, which the steps of every later one read
            is_approved = choice.is_approved or bool(replayed)
            instances.change(connection, [origin], resume_approved=is_approved)
        if choice.closed:
            instances.change(connection, choice.closed, open_since=None, resumed_by=ledger.id)
        instances.change(connection, [ledger.id], origin_id=origin)
        return origin

    def was_committed(connection: Connection, origin: int) -> bool:
        run = instances.get(connection, ledger.id)
        # A run is its own origin from its start, so that shows nothing.
        return run is not None and run.origin_id == origin and origin != ledger.id

    return ledger.commit_once("resume", record_origin, was_committed)


def _candidates(
    connection: Connection, ledger: RunLedger, identity: Identity, *, resume: bool | None
) -> list[Unresolved]:
    """The runs that this one may resume. With `resume=False` they are abandoned instead."""
    runs = instances.unresolved(connection, ledger.job.id, identity.work_digests)
    if resume is False:
        for run in reversed(runs):
            abandon(connection, run, process.actor(), f"resume=False in instance {ledger.id}")
        return []
    return [
        Unresolved(run=run, increments=increments.in_scope(connection, run.job_id, run.origin_id))
        for run in runs
    ]


def abandon(
    connection: Connection,
    run: InstanceRecord,
    by: str,
    reason: str | None,
    *,
    keep_rows: bool = False,
) -> list[int]:
    """Close an unsuccessful run. Returns its half-done increments, which the next run clears."""
    records = increments.in_scope(connection, run.job_id, run.origin_id)
    half_done = clear_later(connection, records, "Its run was abandoned.", keep_rows=keep_rows)
    instances.change(connection, [run.id], open_since=None)
    requests.add(connection, run.job_id, "abandon", by=by, reason=reason, instance_id=run.id)
    return half_done


def clear_later(
    connection: Connection, records: list[IncrementRecord], reason: str, *, keep_rows: bool = False
) -> list[int]:
    """Queue the retraction of the increments that never finished, and return their ids."""
    request = RedoRequest(action=Action.RETRACT, reason=reason, keep_rows=keep_rows)
    queued_ids = []
    for record in records:
        is_half_done = record.is_open and (record.is_loading or record.is_abandoned)
        if is_half_done and moves.queue(connection, record, request):
            queued_ids.append(record.id)
    return queued_ids


def _due_for_replay(
    connection: Connection, ledger: RunLedger, identity: Identity, *, resume: bool | None
) -> int | None:
    """The origin of earlier work with these params that waits for a replay, if there is any."""
    job_id = ledger.job.id
    unsure = None  # the first run that may or may not be this work
    for record in increments.claimable(connection, job_id, None):
        origin = record.piece.scope_id
        has_same_params = record.piece.params_hash in identity.work_digests
        if not (origin and has_same_params and record.action is Action.REPLAY):
            continue
        own_increment = increments.get(connection, origin)
        first_try = instances.get(connection, origin)
        if own_increment and own_increment.job_id == job_id and own_increment.is_closed:
            # The job's replay has succeeded, and was killed before it could drop what was left.
            replays.drop_unreached(connection, job_id, origin, by=ledger.id)
            continue
        is_asked_for = resume or requests.has(connection, job_id, "resume", [origin])
        if first_try is None or is_asked_for or identity.is_surely_same(first_try.tokens_hash):
            return origin
        unsure = unsure or first_try
    if unsure:
        raise UnfinishedRun(
            f"Instance {unsure.id} of {unsure.job} waits for a replay, and {_ONLY_TOKENS_DIFFER}. "
            f"If that was only renewed: etlmanage resume {unsure.id}. If it says which work this "
            "is, run that work first, or cancel its replay."
        )
    return None


def _same_work_unknown(run: InstanceRecord) -> UnfinishedRun:
    if run.tokens_hash == UNKNOWN_WORK:
        return UnfinishedRun(
            f"The receipts of {run.job} show finished steps of its run {run.origin_id}, and not "
            f"whether that run succeeded. If it did: etlmanage abandon {run.id}. If not, to skip "
            f"those steps: etlmanage resume {run.id}."
        )
    return UnfinishedRun(
        f"Instance {run.id} of {run.job} ended {run.status} halfway, and {_ONLY_TOKENS_DIFFER}. "
        f"If that was only renewed: etlmanage resume {run.id}, and name it password, api_key or "
        "access_token. If it says which work this is, run the earlier work again or "
        f"etlmanage abandon {run.id}, and give it a name that is not a secret's."
    )


def _refuse_finished_steps(unresolved: Unresolved) -> None:
    steps = [record.job for record in unresolved.increments if record.is_finished_step]
    if not steps:
        return
    shown = ", ".join(steps[:5])
    if len(steps) > 5:
        shown += f" and {len(steps) - 5} more"
    run = unresolved.run
    raise UnfinishedRun(
        f"Instance {run.id} of {run.job} ended {run.status} on {run.ended_at:%Y-%m-%d %H:%M} "
        f"UTC after finishing {shown}. Without params, nothing says whether this run is the "
        f"same work. To skip those steps: etlmanage resume {run.id}. To start afresh: "
        f"etlmanage abandon {run.id}. Or pass params=, or resume=True or False, to "
        "job_instance."
    )
