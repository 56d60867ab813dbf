"""Replaying, retracting and skipping increments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from sqlalchemy import Connection

from etlmanage import windows
from etlmanage.control.base import Base
from etlmanage.control.selection import Range, Selector
from etlmanage.errors import CannotClear, NotFound, UsageError
from etlmanage.increment import recovery, replays
from etlmanage.instance import process
from etlmanage.instance.ending import safe_text
from etlmanage.records import (
    Action,
    Clearing,
    IncrementRecord,
    IncrementStatus,
    JobRecord,
    Move,
    Piece,
    SourceKind,
    SourceRecord,
)
from etlmanage.store import jobs, ledger, moves, requests, sources, upstream
from etlmanage.store.rows import batches

MAX_BACKFILL = 100_000


@dataclass(frozen=True, kw_only=True)
class Touched:
    """What a replay or retraction concerns, with each record as it was before."""

    selected: list[IncrementRecord]
    backfill: list[IncrementRecord] = field(default_factory=list)
    """New windows before the first. In a dry run their id is 0."""
    later: list[IncrementRecord] = field(default_factory=list)
    """Those that follow because the job upserts."""
    consumers: list[IncrementRecord] = field(default_factory=list)
    """Those of other jobs that follow in their next runs, at any depth."""
    jobs: dict[int, JobRecord] = field(default_factory=dict)
    """By `job_id`: how each job clears (`clearing`, `tables`)."""


class Replays(Base):
    def replay(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        instance: int | None = None,
        increment: int | Iterable[int] | None = None,
        start: object = None,
        end: object = None,
        dry_run: bool = False,
        cancel: bool = False,
        allow_shrink: bool = False,
        keep_rows: bool = False,
        only: bool = False,
        reason: str | None = None,
    ) -> Touched:
        """Queue finished or skipped increments, which the job's next run clears and loads again.

        A range before the first window is a backfill. The mark never moves. Raises CannotClear if
        the job declares no way to clear, unless `keep_rows`.
        """
        selector = Selector(
            job=job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        request = _Request(
            Action.REPLAY, dry_run, allow_shrink, keep_rows, only, reason and safe_text(reason)
        )
        return self._carry_out(selector, request, cancel)

    def retract(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        instance: int | None = None,
        increment: int | Iterable[int] | None = None,
        start: object = None,
        end: object = None,
        dry_run: bool = False,
        cancel: bool = False,
        keep_rows: bool = False,
        reason: str | None = None,
    ) -> Touched:
        """Like `replay`, but the next run only clears the increments, which end as `skipped`."""
        selector = Selector(
            job=job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        request = _Request(
            Action.RETRACT, dry_run, True, keep_rows, True, reason and safe_text(reason)
        )
        return self._carry_out(selector, request, cancel)

    def skip(
        self,
        job: str,
        *,
        reason: str,
        source: str | None = None,
        work_item: object = None,
        instance: int | None = None,
        increment: int | Iterable[int] | None = None,
        start: object = None,
        end: object = None,
    ) -> list[IncrementRecord]:
        """Give up unfinished increments. What their checkpoints committed stays in the target."""
        selector = Selector(
            job=job,
            source=source,
            work_item=work_item,
            instance=instance,
            increment=increment,
            start=start,
            end=end,
        )
        if not reason.strip():
            raise UsageError("A skip needs a reason, for whoever reads the ledger later.")

        def work(connection: Connection) -> list[IncrementRecord]:
            found = selector.select(connection)
            _refuse_running(found)
            skipped = [
                one
                for one in found
                if one.is_open and recovery.skip(connection, one, safe_text(reason))
            ]
            if not skipped:
                raise NotFound(
                    "No selected increment is unfinished. To take finished ones back, use "
                    "etlmanage retract."
                )
            replays.note(connection, skipped, "skip", process.actor(), reason)
            return skipped

        self._see_deaths()
        return self._write(work)

    def _carry_out(self, selector: Selector, request: _Request, cancel: bool) -> Touched:
        self._see_deaths()
        step = _cancel if cancel else _queue
        transact = self._read if request.dry_run else self._write
        return transact(lambda db: step(db, selector, request))


@dataclass(frozen=True)
class _Request:
    action: Action
    dry_run: bool
    allow_shrink: bool
    keep_rows: bool
    only: bool
    reason: str | None


def _queue(connection: Connection, selector: Selector, request: _Request) -> Touched:
    replaying = request.action is Action.REPLAY
    found = selector.select(connection)
    selected = [one for one in found if not one.is_loading]
    if selector.ids and (loading := next((one for one in found if one.is_loading), None)):
        raise UsageError(
            f"Increment {loading.id} is not finished, so the job's next run loads it anyway. To "
            "give it up, use etlmanage skip."
        )
    if replaying:
        selected = _without_cursors(
            connection, _with_enclosing_runs(connection, selected), selector
        )
    chosen = selector.range(connection)
    backfill = list(_backfill(chosen, found)) if chosen and replaying else []
    if not selected and not backfill:
        raise NotFound(
            f"No finished increment is selected. etlmanage increments {selector.job} shows the "
            "ledger."
        )
    owners = {id: jobs.get(connection, id) for id in {one.job_id for one in (*selected, *backfill)}}
    if not request.keep_rows:
        for id in {one.job_id for one in selected}:
            _require_clearing(owners[id], request.action)
    upserted = [one for one in (*selected, *backfill) if owners[one.job_id].upserts]
    later = [] if request.only else replays.later_than(connection, upserted)
    _refuse_running([*selected, *later])
    consumers = list(_consumers(connection, [*selected, *later]))
    owners.update({id: jobs.get(connection, id) for id in {one.job_id for one in consumers}})
    if not request.dry_run:
        by, options = (
            process.actor(),
            {"allow_shrink": request.allow_shrink, "keep_rows": request.keep_rows},
        )
        for records, reason in ((selected, request.reason), (later, replays.FOLLOWS)):
            queued = replays.queue(
                connection, records, request.action, by, reason, upstream_seen=None, **options
            )
            if len(queued) < len(records):
                raise UsageError(
                    "A run has just claimed one of these increments, so nothing was queued. Try "
                    "again when it has ended."
                )
        if chosen and backfill:
            backfill = _add_backfill(connection, chosen, backfill, len(found), request)
    return Touched(
        selected=selected, backfill=backfill, later=later, consumers=consumers, jobs=owners
    )


def _cancel(connection: Connection, selector: Selector, request: _Request) -> Touched:
    found = selector.select(connection)
    _refuse_running([one for one in found if not one.is_loading])
    waiting = [one for one in found if one.is_open and one.action is request.action]
    if not waiting:
        raise NotFound(f"No {request.action} is waiting for the selected increments.")
    for one in waiting:
        if ledger.may_be_cleaned_up(connection, one):
            raise UsageError(
                f"The {one.action} of increment {one.id} was begun, and cleanup= may have taken "
                "its output away. Let the next run finish it, or give it up with etlmanage skip."
            )
    later: list[IncrementRecord] = []
    for job_id, source_id in {(one.job_id, one.source_id) for one in waiting}:
        open_now = ledger.claimable(connection, jobs.get(connection, job_id).family_id, source_id)
        left = [one for one in open_now if one not in waiting and not one.is_loading]
        if all(one.reason == replays.FOLLOWS for one in left):  # nothing is left for them to follow
            later += left
    if not request.dry_run:
        cancelled = [
            one for one in (*waiting, *later) if moves.put_back(connection, Move.CANCEL, one)
        ]
        replays.note(connection, cancelled, "cancel", process.actor(), request.reason)
    return Touched(selected=waiting, later=later)


def _refuse_running(records: Iterable[IncrementRecord]) -> None:
    for one in records:
        if one.status is IncrementStatus.RUNNING:
            raise UsageError(
                f"Instance {one.instance_id} is working on increment {one.id}. Wait for it, or "
                f"run: etlmanage stop {one.instance_id}"
            )


def _require_clearing(job: JobRecord, action: Action) -> None:
    if job.clearing is Clearing.NONE or (
        job.clearing is Clearing.UPSERTS and action is Action.RETRACT
    ):
        harm = (
            "load its rows a second time" if action is Action.REPLAY else "leave its rows in place"
        )
        raise CannotClear(
            f"{job.label} declares no way to take an increment's output back, so this would "
            f"{harm}. Run it once with tables= or cleanup= passed to job_instance. If keeping the "
            "rows is safe, add --keep-rows."
        )


def _with_enclosing_runs(
    connection: Connection, records: list[IncrementRecord]
) -> list[IncrementRecord]:
    """A step is reached only by running the job, and the steps, around it."""
    found = {one.id: one for one in records}
    for step in records:
        if step.piece.scope_id is not None:
            family = jobs.get(connection, step.job_id).family_id
            around = ledger.in_scope(connection, family, step.piece.scope_id)
            found.update(
                {
                    one.id: one
                    for one in around
                    if step.job.startswith(f"{one.job}/") and not one.is_loading
                }
            )
    return list(found.values())


def _without_cursors(
    connection: Connection, records: list[IncrementRecord], selector: Selector
) -> list[IncrementRecord]:
    ids = {one.source_id for one in records if one.source_id}
    cursors = {id for id in ids if sources.get(connection, id).kind is SourceKind.CURSOR}
    rest = [one for one in records if one.source_id not in cursors]
    if cursors and (selector.ids or not rest):
        raise UsageError(
            "A cursor's increment cannot be replayed: its sync token does not give the same data "
            "twice. To take its rows back, use etlmanage retract."
        )
    return rest


def _consumers(connection: Connection, records: list[IncrementRecord]) -> Iterator[IncrementRecord]:
    seen = {one.id for one in records}
    wave = list(seen)
    while wave:
        wave = sorted(
            {id for batch in batches(wave) for id in upstream.consumers_of(connection, batch)}
            - seen
        )
        seen.update(wave)
        yield from ledger.by_ids(connection, wave)


def cut(source: SourceRecord, start: Any, end: Any) -> Iterator[Piece]:
    """New windows over a stretch, of the size that the source last had."""
    cuts: Iterator[tuple[Any, Any]]
    if source.kind is SourceKind.OFFSET:
        cuts = windows.cut_offsets(start, end, int(source.size) if source.size else None)
    else:
        size = windows.parse_size(source.size) if source.size else None
        cuts = windows.cut_time(start, end, size, windows.parse_zone(source.timezone))
    return (Piece(start=start, end=end) for start, end in cuts)


def _backfill(chosen: Range, existing: list[IncrementRecord]) -> Iterator[IncrementRecord]:
    job, source = chosen.job, chosen.source
    if source.start is None:
        return
    covered = [(one.start, one.end) for one in existing]
    holes = windows.uncovered(chosen.start, min(chosen.end, source.start), covered)
    pieces = list(
        islice((piece for hole in holes for piece in cut(source, *hole)), MAX_BACKFILL + 1)
    )
    if len(pieces) > MAX_BACKFILL:
        raise UsageError(
            f"This backfill has more than {MAX_BACKFILL:,} windows. Queue a shorter range at a "
            "time."
        )
    for piece in pieces:
        yield IncrementRecord(
            id=0,
            epoch=0,
            job_id=job.id,
            job=job.name,
            work_item=job.work_item,
            source_id=source.id,
            source=source.name,
            piece=piece,
            status=IncrementStatus.QUEUED,
            attempts=0,
        )


def _add_backfill(
    connection: Connection,
    chosen: Range,
    records: list[IncrementRecord],
    seen: int,
    request: _Request,
) -> list[IncrementRecord]:
    sources.get(connection, chosen.source.id, lock=True)
    if len(ledger.overlapping(connection, chosen.source.id, chosen.start, chosen.end)) != seen:
        raise UsageError(
            "Windows were added to this range just now, so nothing was queued. Try again."
        )
    added = [
        replace(
            one,
            id=moves.add_backfill(
                connection, chosen.job, chosen.source.id, one.piece, request.reason
            ),
        )
        for one in records
    ]
    ids = [one.id for one in added]
    requests.add(
        connection, chosen.job.id, "backfill", process.actor(), request.reason, increment_ids=ids
    )
    return added
