"""Which piece of work a run is: a new one, an unsuccessful run's, or one that is to be replayed."""

from __future__ import annotations

from sqlalchemy import Connection

from etlmanage.errors import UnfinishedRun
from etlmanage.increment import replays
from etlmanage.instance import process
from etlmanage.instance.live import Instance
from etlmanage.records import UNKNOWN_WORK, Action, IncrementRecord, IncrementStatus, InstanceRecord
from etlmanage.store import instances, jobs, ledger, moves, requests


def choose_origin(
    me: Instance, params_hash: str, tokens_hash: str | None, *, resume: bool | None
) -> int:
    """The id of the first try at this run's work. Raises UnfinishedRun where that is ambiguous.

    `tokens_hash` is None for a run without params.
    """

    def has_my_tokens(run: InstanceRecord) -> bool:
        return run.tokens_hash in (None, tokens_hash)

    def work(connection: Connection) -> int:
        jobs.find(connection, me.job.name, me.job.work_item, lock=True)
        me.hold(connection)
        runs = instances.unresolved(connection, me.job.id, params_hash)
        if resume is False:
            for run in runs:
                abandon(connection, run, process.actor(), f"resume=False in instance {me.id}")
            runs = []
        left = {run.id: ledger.in_scope(connection, run.job_id, run.origin_id) for run in runs}
        over = [run for run in runs if _is_over(run, left[run.id])]
        empty = [run for run in runs if not left[run.id]]
        left_work = [run for run in runs if run not in over and run not in empty]
        begun = max(
            left_work,
            key=lambda run: (has_my_tokens(run), run.resume_approved, run.id),
            default=None,
        )
        if begun and not (has_my_tokens(begun) or resume or begun.resume_approved):
            raise _same_work_unknown(begun)
        replayed = None if begun else _due_for_replay(connection, me, params_hash)
        earlier = begun or next(iter(empty), None)
        origin = replayed or (earlier.origin_id if earlier else me.id)
        same_work = bool(
            tokens_hash
            or resume
            or replayed
            or (earlier and (earlier.resume_approved or _is_replay(left[earlier.id])))
        )
        if begun and not same_work:
            _refuse_finished_steps(begun, left[begun.id])
        if origin != me.id:  # on the first try's row, where the steps of every later one look
            instances.change(connection, [origin], resume_approved=same_work)
        if closed := [run.id for run in (*over, *empty, begun) if run]:
            instances.change(connection, closed, open_since=None, resumed_by=me.id)
        instances.change(connection, [me.id], origin_id=origin)
        return origin

    def landed(connection: Connection, origin: int) -> bool:
        found = instances.get(connection, me.id)
        return bool(found and found.origin_id == origin != me.id)

    return me.write(work, landed)


def abandon(
    connection: Connection,
    run: InstanceRecord,
    by: str,
    reason: str | None,
    *,
    keep_rows: bool = False,
) -> list[int]:
    """Close an unsuccessful run. Returns its half-done increments, which the next run clears."""
    half_done = [
        record
        for record in ledger.in_scope(connection, run.job_id, run.origin_id)
        if record.is_open and (record.is_loading or record.is_abandoned)
    ]
    for record in half_done:
        moves.queue(
            connection, record, Action.RETRACT, "Its run was abandoned.", keep_rows=keep_rows
        )
    instances.change(connection, [run.id], open_since=None)
    requests.add(connection, run.job_id, "abandon", by, reason, instance_id=run.id)
    return [record.id for record in half_done]


def _is_over(run: InstanceRecord, increments: list[IncrementRecord]) -> bool:
    """An operator has skipped the run's own increment, or a replay of it was dropped."""
    return any(one.id == run.origin_id and not one.is_open for one in increments)


def _due_for_replay(connection: Connection, me: Instance, params_hash: str) -> int | None:
    for record in ledger.claimable(connection, me.job.id, None):
        scope_id = record.piece.scope_id
        if scope_id and record.action is Action.REPLAY and record.piece.params_hash == params_hash:
            own = ledger.get(connection, scope_id)
            finished = (IncrementStatus.DONE, IncrementStatus.SKIPPED)
            if not (own and own.job_id == me.job.id and own.status in finished):
                return scope_id
            # The job's replay has succeeded, and was killed before it could drop what was left.
            replays.drop_unreached(connection, me.job.id, scope_id, f"instance {me.id}")
    return None


def _is_replay(increments: list[IncrementRecord]) -> bool:
    return any(one.is_open and one.action is Action.REPLAY for one in increments)


def _same_work_unknown(run: InstanceRecord) -> UnfinishedRun:
    if run.tokens_hash == UNKNOWN_WORK:
        return UnfinishedRun(
            f"The receipts of {run.job} show finished steps of its run {run.origin_id}, and not "
            f"whether that run succeeded. If it did: etlmanage abandon {run.id}. If not, to skip "
            f"those steps: etlmanage resume {run.id}."
        )
    return UnfinishedRun(
        f"Instance {run.id} of {run.job} ended {run.status} halfway, with the same params but for "
        f"a token. If that was only renewed: etlmanage resume {run.id}, and name it access_token. "
        "If it says which work this is, run the earlier work again or etlmanage abandon "
        f"{run.id}, and "
        'give it a name that does not end in "token".'
    )


def _refuse_finished_steps(run: InstanceRecord, increments: list[IncrementRecord]) -> None:
    done = [one for one in increments if one.status is IncrementStatus.DONE]
    if steps := [one.job for one in done if one.progress.result is not None]:
        shown = ", ".join(steps[:5]) + (f" and {len(steps) - 5} more" if len(steps) > 5 else "")
        raise UnfinishedRun(
            f"Instance {run.id} of {run.job} ended {run.status} on {run.ended_at:%Y-%m-%d %H:%M} "
            f"UTC after finishing {shown}. Without params, nothing says whether this run is the "
            f"same work. To skip those steps: etlmanage resume {run.id}. To start afresh: "
            f"etlmanage abandon {run.id}. Or pass params=, or resume=True or False, to "
            "job_instance."
        )
