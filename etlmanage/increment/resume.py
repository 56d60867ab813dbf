"""Which piece of work a run is: a new one, an unsuccessful run's, or one that is to be replayed."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import Connection

from etlmanage.errors import UnfinishedRun
from etlmanage.identity import Identity
from etlmanage.increment import replays
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import claim_again
from etlmanage.increment.run import Run
from etlmanage.instance import process
from etlmanage.instance.live import Instance
from etlmanage.records import UNKNOWN_WORK, Action, IncrementRecord, IncrementStatus, InstanceRecord
from etlmanage.store import instances, jobs, ledger, moves, requests

_DIFFERS = "had the same params but for a token, a key or the like"


def choose_origin(me: Instance, identity: Identity, *, resume: bool | None) -> int:
    """The id of the first try at this run's work. Raises UnfinishedRun where that is ambiguous."""

    def is_mine(run: InstanceRecord) -> bool:
        return identity.is_surely(run.tokens_hash)

    def work(connection: Connection) -> int:
        jobs.find(connection, me.job.name, me.job.work_item, lock=True)
        me.hold(connection)
        runs = instances.unresolved(connection, me.job.id, identity.works)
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
            key=lambda run: (is_mine(run), run.resume_approved, run.id),
            default=None,
        )
        if begun and not (is_mine(begun) or resume or begun.resume_approved):
            raise _same_work_unknown(begun)
        replayed = None if begun else _due_for_replay(connection, me, identity, resume)
        earlier = begun or next(iter(empty), None)
        origin = replayed or (earlier.origin_id if earlier else me.id)
        same_work = bool(
            identity.exact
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


def clear_abandoned(run: Run, records: Iterable[IncrementRecord]) -> None:
    """Carry out the retractions among these increments without a source."""
    for record in records:
        if record.action is Action.RETRACT and (
            claim := claim_again(run, None, record, record.piece)
        ):
            with Increment(run, claim):
                pass


def _is_over(run: InstanceRecord, increments: list[IncrementRecord]) -> bool:
    """An operator has skipped the run's own increment, or a replay of it was dropped."""
    return any(one.id == run.origin_id and not one.is_open for one in increments)


def _due_for_replay(
    connection: Connection, me: Instance, identity: Identity, resume: bool | None
) -> int | None:
    unsure = None
    for record in ledger.claimable(connection, me.job.id, None):
        scope_id = record.piece.scope_id
        if (
            scope_id
            and record.action is Action.REPLAY
            and record.piece.params_hash in identity.works
        ):
            own = ledger.get(connection, scope_id)
            finished = (IncrementStatus.DONE, IncrementStatus.SKIPPED)
            if not (own and own.job_id == me.job.id and own.status in finished):
                first = instances.get(connection, scope_id)
                if first is None or resume or _is_approved(connection, first, identity):
                    return scope_id
                unsure = unsure or first
                continue
            # The job's replay has succeeded, and was killed before it could drop what was left.
            replays.drop_unreached(connection, me.job.id, scope_id, f"instance {me.id}")
    if unsure:
        raise UnfinishedRun(
            f"Instance {unsure.id} of {unsure.job} waits for a replay, and {_DIFFERS}. If that was "
            f"only renewed: etlmanage resume {unsure.id}. If it says which work this is, run that "
            "work first, or cancel its replay."
        )
    return None


def _is_approved(connection: Connection, run: InstanceRecord, identity: Identity) -> bool:
    asked = requests.has(connection, run.job_id, "resume", [run.id])
    return asked or identity.is_surely(run.tokens_hash)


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
        f"Instance {run.id} of {run.job} ended {run.status} halfway, and {_DIFFERS}. If that was "
        f"only renewed: etlmanage resume {run.id}, and name it password, api_key or access_token. "
        f"If it says which work this is, run the earlier work again or etlmanage abandon {run.id}, "
        "and give it a name that is not a secret's."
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
