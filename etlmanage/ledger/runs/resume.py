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
from etlmanage.model.records import UNKNOWN_WORK, Action, IncrementRecord, InstanceRecord, Order
from etlmanage.system import process

_DIFFERS = "had the same params but for a token, a key or the like"

Unresolved = tuple[InstanceRecord, list[IncrementRecord]]
"""An unsuccessful run, with the increments that it and its steps are."""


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
    """The rules of resuming. Raises UnfinishedRun where only a person can tell."""

    def rank(one: Unresolved) -> tuple[bool, bool, int]:
        return identity.is_surely(one[0].tokens_hash), one[0].resume_approved, one[0].id

    over = [run for run, left in runs if _is_over(run, left)]
    empty = [(run, left) for run, left in runs if not left]
    begun = max((one for one in runs if one[1] and one[0] not in over), key=rank, default=None)
    run, left = begun or next(iter(empty), (None, []))
    is_asked = bool(resume or (run and run.resume_approved))
    is_replay = any(one.is_open and one.action is Action.REPLAY for one in left)
    is_approved = is_asked or is_replay or identity.exact is not None
    if run and left and not (is_asked or identity.is_surely(run.tokens_hash)):
        raise _same_work_unknown(run)
    if run and not is_approved:
        _refuse_finished_steps(run, left)
    return Choice(
        origin=run.origin_id if run else None,
        has_begun=bool(left),
        is_approved=is_approved,
        closed=[one.id for one in over] + [one.id for one, _ in (*empty, *filter(None, [begun]))],
    )


def find_origin(me: RunLedger, identity: Identity, *, resume: bool | None) -> int:
    """Put on record which work this run is. Returns the id of the first try at it."""

    def work(connection: Connection) -> int:
        jobs.find(connection, me.job.name, me.job.work_item, lock=True)
        me.hold(connection)
        runs = instances.unresolved(connection, me.job.id, identity.works)
        while resume is False and runs:
            abandon(connection, runs.pop(), process.actor(), f"resume=False in instance {me.id}")
        found = [(run, increments.in_scope(connection, run.job_id, run.origin_id)) for run in runs]
        choice = choose(found, identity, resume=resume)
        replayed = None if choice.has_begun else _due_for_replay(connection, me, identity, resume)
        origin = replayed or choice.origin or me.id
        if origin != me.id:  # on the first try's row, where the steps of every later one look
            approved = choice.is_approved or bool(replayed)
            instances.change(connection, [origin], resume_approved=approved)
        if choice.closed:
            instances.change(connection, choice.closed, open_since=None, resumed_by=me.id)
        instances.change(connection, [me.id], origin_id=origin)
        return origin

    def was_committed(connection: Connection, origin: int) -> bool:
        found = instances.get(connection, me.id)
        return bool(found and found.origin_id == origin != me.id)

    return me.commit_once("resume", work, was_committed)


def abandon(
    connection: Connection,
    run: InstanceRecord,
    by: str,
    reason: str | None,
    *,
    keep_rows: bool = False,
) -> list[int]:
    """Close an unsuccessful run. Returns its half-done increments, which the next run clears."""
    parts = increments.in_scope(connection, run.job_id, run.origin_id)
    half_done = clear_later(connection, parts, "Its run was abandoned.", keep_rows=keep_rows)
    instances.change(connection, [run.id], open_since=None)
    requests.add(connection, run.job_id, "abandon", by, reason, instance_id=run.id)
    return half_done


def clear_later(
    connection: Connection, parts: list[IncrementRecord], reason: str, *, keep_rows: bool = False
) -> list[int]:
    """Queue the retraction of those that never finished, and return their ids."""
    order = Order(action=Action.RETRACT, reason=reason, keep_rows=keep_rows)
    half_done = (one for one in parts if one.is_open and (one.is_loading or one.is_abandoned))
    return [one.id for one in half_done if moves.queue(connection, one, order)]


def _is_over(run: InstanceRecord, left: list[IncrementRecord]) -> bool:
    """An operator has skipped the run's own increment, or a replay of it was dropped."""
    return any(one.id == run.origin_id and not one.is_open for one in left)


def _due_for_replay(
    connection: Connection, me: RunLedger, identity: Identity, resume: bool | None
) -> int | None:
    unsure = None
    for record in increments.claimable(connection, me.job.id, None):
        scope_id, is_mine = record.piece.scope_id, record.piece.params_hash in identity.works
        if not (scope_id and is_mine and record.action is Action.REPLAY):
            continue
        own, first = increments.get(connection, scope_id), instances.get(connection, scope_id)
        if own and own.job_id == me.job.id and own.is_closed:
            # The job's replay has succeeded, and was killed before it could drop what was left.
            replays.drop_unreached(connection, me.job.id, scope_id, me.id)
            continue
        is_asked = resume or requests.has(connection, me.job.id, "resume", [scope_id])
        if first is None or is_asked or identity.is_surely(first.tokens_hash):
            return scope_id
        unsure = unsure or first
    if unsure:
        raise UnfinishedRun(
            f"Instance {unsure.id} of {unsure.job} waits for a replay, and {_DIFFERS}. If that was "
            f"only renewed: etlmanage resume {unsure.id}. If it says which work this is, run that "
            "work first, or cancel its replay."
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
        f"Instance {run.id} of {run.job} ended {run.status} halfway, and {_DIFFERS}. If that was "
        f"only renewed: etlmanage resume {run.id}, and name it password, api_key or access_token. "
        f"If it says which work this is, run the earlier work again or etlmanage abandon {run.id}, "
        "and give it a name that is not a secret's."
    )


def _refuse_finished_steps(run: InstanceRecord, left: list[IncrementRecord]) -> None:
    if steps := [one.job for one in left if one.is_finished_step]:
        shown = ", ".join(steps[:5]) + (f" and {len(steps) - 5} more" if len(steps) > 5 else "")
        raise UnfinishedRun(
            f"Instance {run.id} of {run.job} ended {run.status} on {run.ended_at:%Y-%m-%d %H:%M} "
            f"UTC after finishing {shown}. Without params, nothing says whether this run is the "
            f"same work. To skip those steps: etlmanage resume {run.id}. To start afresh: "
            f"etlmanage abandon {run.id}. Or pass params=, or resume=True or False, to "
            "job_instance."
        )
