"""Before a run loads: check that ledger and receipts agree, and let the receipts decide."""

from __future__ import annotations

import shlex

from sqlalchemy import Connection

from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import entries, ids, increments
from etlmanage.ledger.compare import LEDGER_LOST, UNRECORDED, Difference, compare
from etlmanage.ledger.runs import instances
from etlmanage.model.records import IncrementRecord
from etlmanage.runtime.attempts.claims import Claims
from etlmanage.runtime.moments import Checked, Moments
from etlmanage.runtime.relabelling import relabel
from etlmanage.targets.base import Survey

_Differences = dict[int, set[Difference]]
"""By increment, how its receipt differs from the ledger."""


def recover(claims: Claims, run: Checked) -> None:
    """Settle the increments that are in doubt, by their receipts.

    Raises LedgerMismatch if either side was lost, restored or swapped.
    """
    ledger = claims.ledger
    job = ledger.job
    doubtful, latest = ledger.read(_doubtful_and_latest, job.family_id)
    if not latest and not job.places and ledger.doubt_marks():
        doubtful, latest = ledger.read(_doubtful_and_latest, job.family_id)
    claims.contested.update(record.id for record in doubtful if record.contested)
    run.run_checks(Moments.before_recovery, has_receipts=bool(latest))
    _require_own_target(claims)
    if job.relabel:
        relabel(ledger, claims.target, job.id, claims.lock_wait())

    wanted_ids = [record.id for record in (*doubtful, *latest)]
    survey = claims.target.survey(claims.family, job.work_item, wanted_ids, claims.lock_wait())
    if survey.set_back:
        set_back = ledger.read(lambda db: list(increments.by_ids(db, survey.set_back)))
        latest += [record for record in set_back if record.receipted_at]
    known = [*doubtful, *latest]
    differences = {record.id: compare(record, survey.receipts.get(record.id)) for record in known}
    _require_target_not_behind(claims, latest, differences)
    _require_ledger_not_behind(claims, survey, known)
    _require_same_work(claims, differences)
    run.run_checks(Moments.after_recovery)

    for record in doubtful:
        if not record.is_open:
            claims.close_in_target(record)
        elif differences[record.id] & UNRECORDED:
            ledger.write(entries.settle, record, survey.receipts[record.id])
    _note_rolled_back_steps(claims, doubtful, differences)


def reconcile_command(claims: Claims) -> str:
    """The command that reconciles this job with its target."""
    return f"etlmanage reconcile {shlex.join([claims.family, '--target', str(claims.target.name)])}"


def _doubtful_and_latest(
    connection: Connection, family_id: int
) -> tuple[list[IncrementRecord], list[IncrementRecord]]:
    """The increments that are in doubt, and those that last got a receipt."""
    in_doubt = increments.in_doubt(connection, family_id)
    return in_doubt, increments.last_receipted(connection, family_id)


def _require_own_target(claims: Claims) -> None:
    control_guid = claims.ledger.control_guid
    if claims.target.owner(control_guid, claims.lock_wait()) != control_guid:
        _move_counter_past_target(claims)
        raise _mismatch(claims, "The target belongs to another control database, or to a lost one")


def _require_target_not_behind(
    claims: Claims, latest: list[IncrementRecord], differences: _Differences
) -> None:
    for record in latest:
        if Difference.FINISH_LOST in differences[record.id]:
            raise _mismatch(
                claims,
                f"The ledger has increment {record.id} as finished and the target does not, so the "
                "target was restored, emptied or swapped",
            )


def _require_ledger_not_behind(
    claims: Claims, survey: Survey, known: list[IncrementRecord]
) -> None:
    ledger = claims.ledger
    highest = survey.highest_increment
    if highest >= ledger.id and ledger.read(ids.last_id) < highest:
        _move_counter_past_target(claims)
        raise _mismatch(
            claims,
            f"The target holds increment {highest}, an id that the control database has not handed "
            "out yet, so the control database was restored",
        )
    newest = survey.newest
    if newest is None:
        return
    same_attempt = (
        record
        for record in known
        if record.id == newest.increment_id and record.epoch == newest.epoch
    )
    # A fellow worker may have claimed it since `known` was read.
    record = next(same_attempt, None) or ledger.read(increments.get, newest.increment_id)
    if compare(record, newest) & LEDGER_LOST or newest.label.control_guid != ledger.control_guid:
        raise _mismatch(
            claims,
            f"The target holds work on increment {newest.increment_id} that the ledger knows "
            "nothing of, so the control database was lost or restored",
        )


def _require_same_work(claims: Claims, differences: _Differences) -> None:
    for id, difference in differences.items():
        if Difference.OTHER_WORK in difference:
            raise _mismatch(claims, f"The ledger and the target have other work as increment {id}")


def _note_rolled_back_steps(
    claims: Claims, doubtful: list[IncrementRecord], differences: _Differences
) -> None:
    """Correct the status of a killed atomic run's steps: they were dead, and left no receipt."""
    instance_ids = []
    for record in doubtful:
        is_of_step = record.job != claims.family
        has_finished = Difference.FINISH_UNRECORDED in differences[record.id]
        if is_of_step and record.instance_id and not has_finished:
            instance_ids.append(record.instance_id)
    if instance_ids:
        claims.ledger.write(instances.note_rolled_back, instance_ids)


def _move_counter_past_target(claims: Claims) -> None:
    """Raise the id counter at once, since other jobs go on drawing ids until someone reconciles."""
    claims.ledger.write(ids.raise_counter, claims.target.highest_id(claims.lock_wait()))


def _mismatch(claims: Claims, facts: str) -> LedgerMismatch:
    return LedgerMismatch(
        f"{facts}. Nothing was loaded. Check that {claims.ledger.database} and {claims.target} are "
        f"the right ones. If they are, run: {reconcile_command(claims)}"
    )
