"""Queueing a replay or a retraction, with all that must go along with it."""

from __future__ import annotations

from dataclasses import replace

from sqlalchemy import Connection

from etlmanage.control.replays import mirrors, refusals
from etlmanage.control.replays.selection import Selector
from etlmanage.control.replays.touched import (
    Records,
    Touched,
    find_consumers,
    find_enclosing_runs,
    jobs_of,
    of_upserting_jobs,
)
from etlmanage.errors import NotFound, ReplayRefused, UsageError
from etlmanage.ledger import sources
from etlmanage.ledger.redo import backfills, replays
from etlmanage.model.records import Action, Cause, RedoRequest, SourceKind
from etlmanage.system import process


def queue(
    connection: Connection, selector: Selector, request: RedoRequest, *, only: bool, dry_run: bool
) -> Touched:
    """Queue `request` for the selected increments. With `only`, no later increments follow."""
    is_replay = request.action is Action.REPLAY
    afresh, others = mirrors.split(connection, selector.select(connection))
    if not is_replay:
        mirrors.refuse(connection, afresh, "retract")
    selected = _finished_among(connection, selector, others, is_replay=is_replay)
    enclosing = find_enclosing_runs(connection, selected) if is_replay else []
    window_range = selector.range(connection)
    backfill = backfills.missing(connection, window_range) if window_range and is_replay else []
    if not selected and not backfill and not afresh:
        raise NotFound(
            f"No finished increment is selected. etlmanage increments {selector.job} shows the "
            "ledger."
        )

    if not request.keep_rows:
        if is_replay:
            refusals.refuse_behind_mark(connection, [*selected, *backfill])
        refusals.require_clearing(connection, selected, request.action)
    later = [] if only else _find_later(connection, [*selected, *enclosing, *backfill])
    to_queue = [*selected, *enclosing, *later]
    refusals.refuse_running(to_queue)
    consumers = find_consumers(connection, to_queue, is_replay=is_replay)
    refusal = None
    if is_replay and not request.allow_shrink and not request.keep_rows:
        refusal = refusals.describe_replay_loss(connection, selected)

    if not dry_run:
        if refusal:
            raise ReplayRefused(refusal)
        for_enclosing = replace(
            request, cause=Cause.ENCLOSES, reason="One of its steps is replayed."
        )
        for_later = replace(request, cause=Cause.FOLLOWS, reason=replays.FOLLOWS.reason)
        _queue_all(connection, selected, request)
        _queue_all(connection, enclosing, for_enclosing)
        _queue_all(connection, later, for_later)
        for source in afresh:
            mirrors.queue(connection, source, request.reason)
        if window_range and backfill:
            backfill = backfills.add(connection, window_range, process.actor(), request.reason)
    return Touched(
        selected=[*selected, *enclosing],
        backfill=backfill,
        sources=afresh,
        later=later,
        consumers=consumers,
        jobs=jobs_of(connection, [*to_queue, *backfill, *consumers]),
        refusal=refusal,
    )


def _finished_among(
    connection: Connection, selector: Selector, selected: Records, *, is_replay: bool
) -> Records:
    """Keep the increments that can be queued. One that cannot is refused if it was named."""
    loading = [record for record in selected if record.is_loading]
    if loading and selector.increment_ids:
        raise UsageError(
            f"Increment {loading[0].id} is not finished, so the job's next run loads it anyway. To "
            "give it up, use etlmanage skip."
        )
    # What a checkpoint has committed may be gone too, so replay --all starts that over.
    includes_loading = is_replay and selector.all
    if not includes_loading:
        selected = [record for record in selected if not record.is_loading]
    return _without_cursors(connection, selector, selected) if is_replay else selected


def _without_cursors(connection: Connection, selector: Selector, selected: Records) -> Records:
    """Leave out a cursor's increments, which cannot be replayed, unless they were asked for."""
    source_ids = {record.source_id for record in selected if record.source_id}
    cursor_ids = {id for id in source_ids if sources.get(connection, id).kind is SourceKind.CURSOR}
    replayable = [record for record in selected if record.source_id not in cursor_ids]
    if cursor_ids and (selector.increment_ids or selector.all or not replayable):
        raise UsageError(
            "A cursor's increment cannot be replayed: its sync token does not give the same data "
            "twice. To take its rows back, use etlmanage retract, and to start over, reset."
        )
    return replayable


def _find_later(connection: Connection, replayed: Records) -> Records:
    """Find what a job that upserts must replay after these, or the old values would win."""
    upserted = of_upserting_jobs(connection, replayed)
    refusals.refuse_half_loaded(connection, upserted)
    return replays.later_than(connection, upserted)


def _queue_all(connection: Connection, records: Records, request: RedoRequest) -> None:
    queued = replays.queue(connection, records, request, process.actor())
    if len(queued) < len(records):
        raise refusals.just_claimed()
