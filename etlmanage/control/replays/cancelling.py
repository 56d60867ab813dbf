"""Cancelling a replay or a retraction that waits, with all that was queued for its sake."""

from __future__ import annotations

import math
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.replays import mirrors, refusals
from etlmanage.control.replays.selection import Selector
from etlmanage.control.replays.touched import Records, Touched, encloses, jobs_of
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo import replays
from etlmanage.model.records import Action, Cause, IncrementRecord, RedoRequest
from etlmanage.system import process


def cancel(
    connection: Connection, selector: Selector, request: RedoRequest, *, dry_run: bool
) -> Touched:
    """Cancel the action of `request` for those of the selected increments that wait for it."""
    mirrored, selected = mirrors.split(connection, selector.select(connection))
    is_replay = request.action is Action.REPLAY
    afresh = [source for source in mirrored if is_replay and mirrors.waiting(connection, source)]
    refusals.refuse_running([record for record in selected if not record.is_loading])
    waiting = [record for record in selected if record.is_open and record.action is request.action]
    if not waiting and not afresh:
        raise NotFound(f"No {request.action} is waiting for the selected increments.")
    for record in waiting:
        if increments.may_be_cleaned_up(connection, record):
            raise UsageError(
                f"The {record.action} of increment {record.id} was begun, and cleanup= may have "
                "taken its output away. Let the next run finish it, or give it up with etlmanage "
                "skip."
            )
    dependents = find_dependents(connection, waiting)
    later = [record for record in dependents if record.cause is Cause.FOLLOWS]
    waiting += [record for record in dependents if record.cause is not Cause.FOLLOWS]
    cancelled = [*waiting, *later]
    if not dry_run:
        withdraw(connection, cancelled, request.reason)
        for source in afresh:
            mirrors.cancel(connection, source, request.reason)
    return Touched(
        selected=waiting, later=later, sources=afresh, jobs=jobs_of(connection, cancelled)
    )


def withdraw(connection: Connection, records: Records, reason: str | None) -> None:
    """Put each increment back as it was before it was queued."""
    if not replays.cancel(connection, records, process.actor(), reason):
        raise refusals.just_claimed()


def find_dependents(connection: Connection, dropped: Records) -> Records:
    """Find the waiting replays that have no point, or cannot be reached, without the dropped."""
    owners = jobs_of(connection, dropped)

    def family_and_source(record: IncrementRecord) -> tuple[int, int | None]:
        return owners[record.job_id].family_id, record.source_id

    dependents = []
    for family_id, source_id in {family_and_source(record) for record in dropped}:
        dropped_here = [
            record for record in dropped if family_and_source(record) == (family_id, source_id)
        ]
        dropped_ids = {record.id for record in dropped_here}
        remaining = [
            record
            for record in increments.claimable(connection, family_id, source_id)
            if record.id not in dropped_ids and record.action is Action.REPLAY
        ]
        dependents += _dependents_among(remaining, dropped_here)
    return [record for record in dependents if not increments.may_be_cleaned_up(connection, record)]


def _dependents_among(remaining: Records, dropped: Records) -> Records:
    """Pick the replays that depend on the dropped ones. All are of one source, or of none."""
    # The steps of a dropped run can no longer be reached.
    dropped_runs = [record for record in dropped if record.source_id is None]
    steps = [step for step in remaining if any(encloses(run, step) for run in dropped_runs)]
    remaining = [record for record in remaining if record not in steps]

    # A later increment follows for nothing, unless a replay that stays lies before it.
    staying = [record for record in remaining if record.cause is not Cause.ENCLOSES]
    first_dropped = _age_of_first_cause(dropped)
    first_staying = _age_of_first_cause(staying)
    followers = [
        record
        for record in remaining
        if record.cause is Cause.FOLLOWS and first_dropped < increments.age(record) < first_staying
    ]

    # A run that was queued only to reach its steps has none left to reach.
    empty_runs = [
        run
        for run in remaining
        if run.cause is Cause.ENCLOSES and not any(encloses(run, step) for step in staying)
    ]
    return [*steps, *followers, *empty_runs]


def _age_of_first_cause(records: Records) -> tuple[Any, ...]:
    """Return the `age` of the oldest replay that does not just follow another.

    If there is none, return an age that sorts after every increment's.
    """
    ages = [increments.age(record) for record in records if record.cause is not Cause.FOLLOWS]
    return min(ages, default=(math.inf,))
