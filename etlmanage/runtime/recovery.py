"""Before a run loads: check that ledger and receipts agree, and let the receipts decide."""

from __future__ import annotations

import shlex

from sqlalchemy import Connection

from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import entries, ids, increments
from etlmanage.ledger.compare import LEDGER_LOST, UNHEARD, Difference, compare
from etlmanage.ledger.runs import instances
from etlmanage.model.records import IncrementRecord
from etlmanage.runtime.attempts.claims import Claims
from etlmanage.runtime.moments import Checked, Moments
from etlmanage.runtime.relabelling import relabel
from etlmanage.targets.base import Survey


def recover(claims: Claims, run: Checked) -> None:
    """Raises LedgerMismatch if either side was lost, restored or swapped."""
    me, target = claims.ledger, claims.target
    doubtful, latest = me.read(_to_compare, me.job.family_id)
    if not latest and not me.job.places and me.doubt_marks():
        doubtful, latest = me.read(_to_compare, me.job.family_id)
    claims.contested.update(record.id for record in doubtful if record.contested)
    run.look(Moments.before_recovery, has_receipts=bool(latest))
    if target.owner(me.control_guid, claims.lock_wait()) != me.control_guid:
        raise _lost(claims, "The target belongs to another control database, or to a lost one")
    if me.job.relabel:
        relabel(me, target, me.job.id, claims.lock_wait())
    known = [*doubtful, *latest]
    survey = target.survey(
        claims.family, me.job.work_item, [one.id for one in known], claims.lock_wait()
    )
    if survey.set_back:
        lost = me.read(lambda db: list(increments.by_ids(db, survey.set_back)))
        latest += [one for one in lost if one.receipted_at]
        known = [*doubtful, *latest]
    differences = {one.id: compare(one, survey.receipts.get(one.id)) for one in known}
    for record in latest:
        if Difference.FINISH_LOST in differences[record.id]:
            raise _mismatch(
                claims,
                f"The ledger has increment {record.id} as finished and the target does not, so the "
                "target was restored, emptied or swapped",
            )
    _check_ledger_is_not_behind(claims, survey, known)
    if other := [id for id in differences if Difference.OTHER_WORK in differences[id]]:
        raise _mismatch(
            claims, f"The ledger and the target have other work as increment {other[0]}"
        )
    run.look(Moments.after_recovery)
    for record in doubtful:
        if not record.is_open:
            claims.close_in_target(record)
        elif differences[record.id] & UNHEARD:
            me.write(entries.settle, record, survey.receipts[record.id])
    # The steps of an atomic run that was killed were dead. The receipts now show their fate.
    steps = (one for one in doubtful if one.job != claims.family and one.instance_id)
    undone = [one for one in steps if Difference.FINISH_UNHEARD not in differences[one.id]]
    if undone:
        me.write(instances.note_rolled_back, [one.instance_id or 0 for one in undone])


def _to_compare(
    connection: Connection, family_id: int
) -> tuple[list[IncrementRecord], list[IncrementRecord]]:
    in_doubt = increments.in_doubt(connection, family_id)
    return in_doubt, increments.last_receipted(connection, family_id)


def _check_ledger_is_not_behind(
    claims: Claims, survey: Survey, known: list[IncrementRecord]
) -> None:
    me, highest, newest = claims.ledger, survey.highest_increment, survey.newest
    if highest >= me.id and me.read(ids.last_id) < highest:
        raise _lost(
            claims,
            f"The target holds increment {highest}, an id that the control database has not handed "
            "out yet, so the control database was restored",
        )
    if newest is None:
        return
    # A fellow worker may have claimed it since `known` was read.
    same = (one for one in known if (one.id, one.epoch) == (newest.increment_id, newest.epoch))
    record = next(same, None) or me.read(increments.get, newest.increment_id)
    if compare(record, newest) & LEDGER_LOST or newest.label.control_guid != me.control_guid:
        raise _mismatch(
            claims,
            f"The target holds work on increment {newest.increment_id} that the ledger knows "
            "nothing of, so the control database was lost or restored",
        )


def _lost(claims: Claims, facts: str) -> LedgerMismatch:
    """Raises the counter at once, because other jobs go on drawing ids until someone reconciles."""
    claims.ledger.write(ids.raise_counter, claims.target.highest_id(claims.lock_wait()))
    return _mismatch(claims, facts)


def _mismatch(claims: Claims, facts: str) -> LedgerMismatch:
    return LedgerMismatch(
        f"{facts}. Nothing was loaded. Check that {claims.ledger.database} and {claims.target} are "
        f"the right ones. If they are, run: {reconciling(claims)}"
    )


def reconciling(claims: Claims) -> str:
    return f"etlmanage reconcile {shlex.join([claims.family, '--target', str(claims.target.name)])}"
