"""Working out what a replay or retraction touches, and queueing or cancelling it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import field, replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.replays.selection import Selector
from etlmanage.errors import CannotClear, NotFound, ReplayRefused, UsageError
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.redo import backfills, losses, replays
from etlmanage.ledger.redo.consumers import consumers_of
from etlmanage.ledger.runs import instances
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    Action,
    Cause,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    InstanceStatus,
    JobRecord,
    Order,
    SourceKind,
    SourceRecord,
)
from etlmanage.model.wording import counted
from etlmanage.system import process

Records = list[IncrementRecord]


@frozen
class Touched:
    """What a replay or retraction concerns, with each record as it was before."""

    selected: list[IncrementRecord]
    """With the runs around a selected step, through which alone it is reached."""
    backfill: list[IncrementRecord] = field(default_factory=list)
    """New windows before the first. In a dry run their id is 0."""
    later: list[IncrementRecord] = field(default_factory=list)
    """Those that follow because the job upserts."""
    consumers: list[IncrementRecord] = field(default_factory=list)
    """Those of other jobs that follow in their next runs, at any depth."""
    sources: list[SourceRecord] = field(default_factory=list)
    """Those that a reset concerns."""
    repeaters: list[JobRecord] = field(default_factory=list)
    """Consumers that do not follow a reset, and so take all of the input a second time."""
    jobs: dict[int, JobRecord] = field(default_factory=dict)
    """By `job_id`: how each job clears (`clearing`, `tables`)."""
    refusal: str | None = None
    """In a dry run: why the request would be refused without `allow_shrink`."""


def queue(
    connection: Connection, selector: Selector, order: Order, *, only: bool, dry_run: bool
) -> Touched:
    replaying = order.action is Action.REPLAY
    selected = _finished(connection, selector, replaying=replaying)
    around = _runs_around(connection, selected) if replaying else []
    chosen = selector.range(connection)
    new = backfills.missing(connection, chosen) if chosen and replaying else []
    if not selected and not new:
        raise NotFound(
            f"No finished increment is selected. etlmanage increments {selector.job} shows the "
            "ledger."
        )
    if not order.keep_rows:
        refuse_behind_mark(connection, [*selected, *new] if replaying else [])
        require_clearing(connection, selected, order.action)
    later = []
    if not only:
        upserted = _upserted(connection, [*selected, *around, *new])
        _refuse_half_loaded(connection, upserted)
        later = replays.later_than(connection, upserted)
    mine = [*selected, *around, *later]
    refuse_running(mine)
    consumers = _consumers(connection, mine, replaying=replaying)
    refusal = None
    if replaying and not (order.allow_shrink or order.keep_rows):
        refusal = _loss(connection, selected)
    if not dry_run:
        if refusal:
            raise ReplayRefused(refusal)
        _put(connection, selected, order)
        _put(
            connection,
            around,
            replace(order, cause=Cause.ENCLOSES, reason="One of its steps is replayed."),
        )
        _put(connection, later, replace(order, cause=Cause.FOLLOWS, reason=replays.FOLLOWS.reason))
        if chosen and new:
            new = backfills.add(connection, chosen, process.actor(), order.reason)
    return Touched(
        selected=[*selected, *around],
        backfill=new,
        later=later,
        consumers=consumers,
        jobs=_owners(connection, [*mine, *new, *consumers]),
        refusal=refusal,
    )


def cancel(connection: Connection, selector: Selector, order: Order, *, dry_run: bool) -> Touched:
    found = selector.select(connection)
    refuse_running(one for one in found if not one.is_loading)
    waiting = [one for one in found if one.is_open and one.action is order.action]
    if not waiting:
        raise NotFound(f"No {order.action} is waiting for the selected increments.")
    for one in waiting:
        if increments.may_be_cleaned_up(connection, one):
            raise UsageError(
                f"The {one.action} of increment {one.id} was begun, and cleanup= may have taken "
                "its output away. Let the next run finish it, or give it up with etlmanage skip."
            )
    along = dependents(connection, waiting)
    later = [one for one in along if one.cause is Cause.FOLLOWS]
    waiting += [one for one in along if one.cause is not Cause.FOLLOWS]
    if not dry_run:
        withdraw(connection, [*waiting, *later], order.reason)
    return Touched(selected=waiting, later=later, jobs=_owners(connection, [*waiting, *later]))


def touching(connection: Connection, retracted: Records) -> Touched:
    """What the retraction of these would concern."""
    consumers = _consumers(connection, retracted, replaying=False)
    owners = _owners(connection, [*retracted, *consumers])
    return Touched(selected=retracted, consumers=consumers, jobs=owners)


def refuse_behind_mark(connection: Connection, records: Records) -> None:
    if marked := backfills.behind_mark(connection, records):
        raise CannotClear(
            f"{marked} Leave that stretch out. If its rows are not there, or you have deleted "
            "them, ask for it alone with --keep-rows."
        )


def require_clearing(connection: Connection, records: Records, action: Action) -> None:
    retracts = action is Action.RETRACT
    for job in _owners(connection, records).values():
        if job.clearing is Clearing.NONE or (job.clearing is Clearing.UPSERTS and retracts):
            harm = "leave its rows in place" if retracts else "load its rows a second time"
            raise CannotClear(
                f"{job.label} declares no way to take an increment's output back, so this would "
                f"{harm}. Run it once with tables= or cleanup= passed to job_instance. If keeping "
                "the rows is safe, add --keep-rows."
            )


def withdraw(connection: Connection, records: Records, reason: str | None) -> None:
    if not replays.cancel(connection, records, process.actor(), reason):
        raise _just_claimed()


def dependents(connection: Connection, dropped: Records) -> Records:
    """The waiting replays that have no point, or cannot be reached, without the dropped ones."""
    found = []
    families = {id: job.family_id for id, job in _owners(connection, dropped).items()}
    for family_id, source_id in {(families[one.job_id], one.source_id) for one in dropped}:
        gone = [
            one
            for one in dropped
            if (families[one.job_id], one.source_id) == (family_id, source_id)
        ]
        ids = {one.id for one in gone}
        waiting = increments.claimable(connection, family_id, source_id)
        left = [one for one in waiting if one.id not in ids and one.action is Action.REPLAY]
        found += _orphans(gone, left)
    return [one for one in found if not increments.may_be_cleaned_up(connection, one)]


def refuse_running(records: Iterable[IncrementRecord]) -> None:
    for one in records:
        if one.status is IncrementStatus.RUNNING:
            raise UsageError(
                f"Instance {one.instance_id} is working on increment {one.id}. Wait for it, or "
                f"run: etlmanage stop {one.instance_id}"
            )


def _loss(connection: Connection, records: Records) -> str | None:
    owners = _owners(connection, records)
    lossy = [(r, rows) for r in records if (rows := losses.by_replay(owners[r.job_id], r))]
    if not lossy:
        return None
    first, rows = lossy[0][0], sum(rows for _, rows in lossy)
    where = first.label if len(lossy) == 1 else f"{len(lossy):,} increments from {first.label} on"
    return (
        f"The source has lost {counted(rows, 'row')} of {where}, which this replay would drop for "
        "good. Leave that out or, if those rows may go, add --allow-shrink."
    )


def _orphans(gone: Records, left: Records) -> Records:
    """Those of `left` that are steps of the `gone`, or were queued only for their sake."""

    def first(records: Records) -> tuple[Any, ...]:
        asked = (one for one in records if one.cause is not Cause.FOLLOWS)
        return min(map(increments.age, asked), default=(math.inf,))

    runs = [one for one in gone if one.source_id is None]
    steps = [one for one in left if any(_encloses(run, one) for run in runs)]
    left = [one for one in left if one not in steps]
    asked = [one for one in left if one.cause is not Cause.ENCLOSES]
    since, until = first(gone), first(asked)
    followers = [
        one for one in left if one.cause is Cause.FOLLOWS and since < increments.age(one) < until
    ]
    around = [
        run
        for run in left
        if run.cause is Cause.ENCLOSES and not any(_encloses(run, one) for one in asked)
    ]
    return [*steps, *followers, *around]


def _finished(connection: Connection, selector: Selector, *, replaying: bool) -> Records:
    found = selector.select(connection)
    if selector.ids and (loading := next((one for one in found if one.is_loading), None)):
        raise UsageError(
            f"Increment {loading.id} is not finished, so the job's next run loads it anyway. To "
            "give it up, use etlmanage skip."
        )
    # What a checkpoint has committed may be gone too, so --all starts that over.
    found = [one for one in found if not one.is_loading or (selector.all and replaying)]
    ids = {one.source_id for one in found if one.source_id and replaying}
    cursors = {id for id in ids if sources.get(connection, id).kind is SourceKind.CURSOR}
    rest = [one for one in found if one.source_id not in cursors]
    if cursors and (selector.ids or selector.all or not rest):
        raise UsageError(
            "A cursor's increment cannot be replayed: its sync token does not give the same data "
            "twice. To take its rows back, use etlmanage retract, and to start over, reset."
        )
    return rest


def _encloses(run: IncrementRecord, step: IncrementRecord) -> bool:
    same_work = run.piece.scope_id is not None and run.piece.scope_id == step.piece.scope_id
    return same_work and step.job.startswith(f"{run.job}/")


def _runs_around(connection: Connection, records: Records) -> Records:
    """A step is reached only by running the job, and the steps, around it."""
    ids = {one.id for one in records}
    families = {id: job.family_id for id, job in _owners(connection, records).items()}
    scopes = {(families[one.job_id], one.piece.scope_id) for one in records}
    return [
        run
        for family_id, scope_id in scopes
        if scope_id is not None
        for run in increments.in_scope(connection, family_id, scope_id)
        if run.id not in ids and not run.is_loading and any(_encloses(run, one) for one in records)
    ]


def _owners(connection: Connection, records: Records) -> dict[int, JobRecord]:
    return {id: jobs.get(connection, id) for id in {one.job_id for one in records}}


def _upserted(connection: Connection, records: Records) -> Records:
    owners = _owners(connection, records)
    return [one for one in records if owners[one.job_id].upserts]


def _refuse_half_loaded(connection: Connection, upserted: Records) -> None:
    """A later increment resumes past what it has committed, so there the old values would win."""
    for one in replays.after(connection, upserted):
        if one.is_open and one.is_loading:
            # A killed attempt's checkpoints are in its receipt alone.
            run = one.in_doubt and one.instance_id and instances.get(connection, one.instance_id)
            if one.progress.is_checkpoint or (run and run.status is InstanceStatus.DEAD):
                raise UsageError(
                    f"The later increment {one.id} may be half loaded, and {one.job} upserts, so "
                    "old values would overwrite that half. Let a run finish it first, or add "
                    "--only."
                )


def _consumers(connection: Connection, records: Records, *, replaying: bool) -> Records:
    found: Records = []
    seen = {one.id for one in records}
    while records:
        ids = batches(one.id for one in records)
        takers = {id for batch in ids for id in consumers_of(connection, batch)}
        records = list(increments.by_ids(connection, sorted(takers - seen)))
        if replaying:
            later = replays.later_than(connection, _upserted(connection, records))
            records += [one for one in later if one.id not in seen]
        seen.update(one.id for one in records)
        found += records
    return found


def _put(connection: Connection, records: Records, order: Order) -> None:
    if len(replays.queue(connection, records, order, process.actor())) < len(records):
        raise _just_claimed()


def _just_claimed() -> UsageError:
    return UsageError(
        "A run has just claimed one of these increments, so nothing was changed. Try again when it "
        "has ended."
    )
