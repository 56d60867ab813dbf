"""Upstream: one increment for each finished increment of another job."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage.errors import LedgerMismatch, SourceError, UsageError
from etlmanage.ledger import former_names, increments, jobs
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.redo.replays import Due
from etlmanage.model import encoding
from etlmanage.model.batches import batches
from etlmanage.model.evidence import Evidence
from etlmanage.model.limits import checked_name
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Piece,
    RedoRequest,
    SourceKind,
    SourceRecord,
    upstream_name,
)
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.columns import ColumnSpec, named_column
from etlmanage.sources.upstream import freshness, offers
from etlmanage.sources.upstream.offers import Offer, Producers
from etlmanage.sources.upstream.wait_for import AwaitedJobs
from etlmanage.targets.removed import removed_after_reading, removed_rows

log = logging.getLogger("etlmanage")

_NOT_IN_TARGET = {Difference.FINISH_LOST, Difference.OTHER_WORK}
"""The differences from its receipt which show that the target lacks a finished increment."""


class _UpstreamReading(Reading):
    """The rows of one upstream increment. Someone else has removed `removed_rows` of them."""

    def __init__(self, run: Run, piece: Piece, removed_rows: int) -> None:
        self._run = run
        self._piece = piece
        self._removed_rows = removed_rows
        self._upstream_id = _upstream_id(piece)

    def upstream(self) -> IncrementRecord | None:
        uncommitted = self._run.output.target.uncommitted().get(self._upstream_id)
        return uncommitted or self._run.ledger.read(increments.get, self._upstream_id)

    def evidence(self) -> dict[str, Any]:
        return {"input_removed": self._removed_rows}

    def rows_gone(self, last: IncrementRecord, evidence: Evidence) -> int:
        return removed_after_reading(last, self._piece.upstream_generation, self._removed_rows)

    def where(self, column: ColumnSpec) -> ColumnElement[bool]:
        return named_column(column) == self._upstream_id


class Upstream(Source):
    kind = SourceKind.UPSTREAM

    def __init__(
        self,
        job_name: str,
        *,
        source: str | None,
        work_item: str | None,
        start: int | None,
        follows: bool,
        wait_for: Iterable[str] | str,
    ) -> None:
        self._job_name = checked_name(job_name, "The upstream job's name")
        if source is not None:
            checked_name(source, "source=")
        super().__init__(upstream_name(job_name, work_item, source))
        if start is not None and (isinstance(start, bool) or not isinstance(start, int)):
            raise UsageError(
                f"start= of upstream() is the first increment id to take, not {start!r}."
            )
        self._source_name = source
        self._work_item = work_item
        self._start = start
        self.follows = follows
        self._awaited = AwaitedJobs(wait_for)
        self.upserting_job_id: int | None = None
        """An upstream job that overwrites rows with its own SQL."""

        self._is_pass = False
        """Whether increments are being handed out, and not only counted or shown."""
        self._cached_producers: Producers | None = None
        self._has_unready_offers = False
        self._offered_ids: list[int] = []
        """Kept for `same_input`, which is asked about several other sources."""
        self._upcoming_ids: set[int] = set()
        """The upstream increments to be taken next. Their receipts are checked together."""
        self._checked_ids: set[int] = set()
        """The upstream increments whose receipts this pass has checked."""
        self._removed_rows: dict[int, int] = {}
        """By upstream increment, how many of its rows someone else has removed from the target."""

    # Opening.

    def check_source(self, run: Run) -> None:
        job = run.ledger.job
        is_own_job = self._job_name == job.name and self._work_item in (None, job.work_item)
        if is_own_job and self._source_name is None:
            raise UsageError(
                f"{self._job_name} would consume its own increments for ever. Pass source=."
            )

    def former_keys(self, job_id: int) -> list[str]:
        keys = [*super().former_keys(job_id), former_names.job_key(self._job_name)]
        if self._work_item is not None:
            keys.append(former_names.item_key(self._job_name, self._work_item))
        return keys

    def open(self, run: Run) -> None:
        self._put_arguments_on_record(run)
        producers = self._producers(run)
        if not producers.family_ids:
            log.warning("%s has never run, so it offers nothing. Check the names.", self.name)
        self.upserting_job_id = producers.upserting_id
        self.limit_as_of(run, run.ledger.read(freshness.input_as_of, producers))

    def _put_arguments_on_record(self, run: Run) -> None:
        names: dict[str, Any] = {
            "upstream_job": self._job_name,
            "upstream_work_item": self._work_item,
            "upstream_source": self._source_name,
        }
        if self.record.start is None:
            if self._start is None:
                self._refuse_overlap(run, replace(self.record, **names))
            self.change(run, start=self._start or 0, **names)
        elif self.record.upstream_job is None:
            self.change(run, **names)
        ignores_replays = not self.follows
        if self.record.ignores_replays != ignores_replays:
            self.change(run, ignores_replays=ignores_replays, scan_from=0)
        self.record = self._awaited.put_on_record(run, self.record)

    def _refuse_overlap(self, run: Run, consumer: SourceRecord) -> None:
        """Raise SourceError if the job has taken these increments with other arguments before.

        Other arguments make another ledger, which would begin with the whole history again.
        """

        def last_taken(connection: Connection) -> int | None:
            return offers.last_taken_elsewhere(
                connection, offers.find_producers(connection, consumer)
            )

        last_id = run.ledger.read(last_taken)
        if last_id is not None:
            raise SourceError(
                f"{run.ledger.job.label} has already taken increments of {self.name}, up to "
                f"{last_id}, through upstream() with other arguments, and would now take them "
                f"again. Undo the change, or say where to begin: start={last_id + 1} to go on "
                "after them, start=0 for all."
            )

    # What is pending.

    def forget_pending(self) -> None:
        self._is_pass = False
        self._cached_producers = None
        self._has_unready_offers = False

    def begin_pass(self, run: Run) -> None:
        """Move `scan_from` up, so that a run looks only at recent work."""
        producers = self._producers(run)
        self._is_pass = True
        self._checked_ids = set()
        self._removed_rows = {}
        if not producers.has_recent:
            return

        def move_scan(connection: Connection) -> int:
            return offers.move_scan(connection, producers, ceiling=run.ledger.id)

        scan_from = run.ledger.commit("scan", move_scan)
        consumer = replace(producers.consumer, scan_from=scan_from)
        self._cached_producers = replace(producers, consumer=consumer)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        new_offers = [offer for offer in self._offers(run) if offer.taken_as is None]
        new_ids = [offer.id for offer in new_offers]
        if new_ids:
            self._refuse_cycle(run, new_ids)
            self._upcoming_ids = set(new_ids)
        ready = self._awaited.ready(run, self.record, new_ids)
        if self._is_pass:
            self.record = self._awaited.record_wait(run, self.record)
        for offer in new_offers:
            if offer.id in ready:
                key = str(offer.id)
                yield Piece(
                    item_key=key,
                    key_hash=encoding.digest(key),
                    upstream_id=offer.id,
                    upstream_generation=offer.generation,
                    stem=ready[offer.id],
                )

    def as_of_run(self, run: Run) -> int | None:
        return None if self._has_unready_offers else super().as_of_run(run)

    def due(self, run: Run, waiting: list[IncrementRecord]) -> list[Due]:
        # By the consumer's own increment, the upstream one that has changed since it was taken.
        changed = {offer.taken_as: offer for offer in self._offers(run) if offer.taken_as}
        other_open = [
            record
            for record in waiting
            if record.id not in changed and (self.follows or record.is_loading)
        ]
        self._upcoming_ids = {offer.id for offer in changed.values()}
        if not changed and not other_open:
            return []

        def find_due(connection: Connection) -> list[Due]:
            dues = []
            for record in increments.by_ids(connection, changed):
                if due := _due_after_change(record, changed[record.id]):
                    dues.append(due)
            return dues + _left_without_input(connection, other_open)

        return run.ledger.read(find_due)

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        if not self._offered_ids:
            self._offered_ids = [offer.id for offer in self._offers(run)]
        ids: list[int] = []
        for batch in batches(self._offered_ids):
            ids += run.ledger.read(increments.ids_of, other, increments.c.upstream_id.in_(batch))
        return ids

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.upstream_id}

    def _producers(self, run: Run) -> Producers:
        if self._cached_producers is None:
            self._cached_producers = run.ledger.read(offers.find_producers, self.record)
        return self._cached_producers

    def _offers(self, run: Run) -> list[Offer]:
        target = run.output.target
        generations = {
            increment_id: record.generation for increment_id, record in target.uncommitted().items()
        }
        before = target.snapshot_time()
        untaken = run.ledger.read(offers.open_offers, self._producers(run), generations, before)
        ready = [offer for offer in untaken if offer.is_ready]
        self._has_unready_offers |= len(ready) < len(untaken)
        return ready

    def _refuse_cycle(self, run: Run, upstream_ids: list[int]) -> None:
        """Raise SourceError if one of these was made from an increment of this very source."""
        if increment_id := run.ledger.read(offers.stemming_from, upstream_ids, self.record.id):
            raise SourceError(
                f"Increment {increment_id} of {self._job_name} was made from what "
                f"{run.ledger.job.label} had taken from that job, so the two consume each other, "
                "and it would go round for ever. Remove one upstream() call, or narrow it with "
                f"source=. Then run: etlmanage retract {shlex.quote(self._job_name)} "
                f"--increment {increment_id}"
            )

    # Claiming and reading an increment.

    def complete_piece(self, run: Run, piece: Piece) -> Piece:
        self._check_target(run, _upstream_id(piece))
        return piece

    def current_piece(self, run: Run, record: IncrementRecord) -> Piece | None:
        upstream_id = _upstream_id(record.piece)
        target = run.output.target
        self._check_target(run, upstream_id)
        upstream = target.uncommitted().get(upstream_id)
        if upstream is None:
            upstream = run.ledger.read(offers.finished, upstream_id, target.snapshot_time())
        if upstream is None:
            return None
        return replace(record.piece, upstream_generation=upstream.generation)

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        removed = self._removed_rows.get(_upstream_id(record.piece), 0)
        return _UpstreamReading(run, record.piece, removed)

    def _check_target(self, run: Run, upstream_id: int) -> None:
        """Check that the target has this upstream increment, and note the rows removed from it.

        A restored target may lack upstream rows, and their own job may not have noticed yet.
        """
        target = run.output.target
        if upstream_id in self._checked_ids or not target.promises.receipts:
            return
        ids = {upstream_id, *self._upcoming_ids} - self._checked_ids
        for batch in batches(ids):
            _require_receipts(run, batch)
        self._checked_ids |= ids
        if self.follows:
            removed = removed_rows(run.ledger, target, ids, run.lock_wait())
            for increment_id, rows_by_table in removed.items():
                self._removed_rows[increment_id] = sum(rows_by_table.values())


def _upstream_id(piece: Piece) -> int:
    return piece.upstream_id or 0  # every piece of a consumer has one


def _require_receipts(run: Run, upstream_ids: list[int]) -> None:
    """Raise LedgerMismatch if the ledger has one of these as done here, and its receipt has not."""
    target = run.output.target
    target_name = str(target.name)
    finished = run.ledger.read(
        offers.finished_in, upstream_ids, target_name, target.snapshot_time()
    )
    if not finished:
        return
    receipts = target.receipts(upstream_ids, run.lock_wait())
    for record in finished:
        if compare(record, receipts.get(record.id), by_name=False) & _NOT_IN_TARGET:
            raise run.ledger.read(_not_in_target, record, target_name)


def _not_in_target(connection: Connection, record: IncrementRecord, target: str) -> LedgerMismatch:
    job_or_step = jobs.get(connection, record.job_id)
    job = jobs.get(connection, job_or_step.family_id)
    return LedgerMismatch(
        f"The ledger has the upstream increment {record.id} as finished and the target does not, "
        "so the target was restored, emptied or swapped. It was not taken. Run: etlmanage "
        f"reconcile {job.arguments} --target {shlex.quote(target)}"
    )


def _due_after_change(record: IncrementRecord, offer: Offer) -> Due | None:
    """The replay or retraction, if any, for an increment whose upstream one has changed."""
    if record.status is IncrementStatus.RUNNING:
        return None
    if record.is_loading and not offer.retracted:
        return None  # its next attempt reads the new generation anyway
    what_happened = "retracted" if offer.retracted else "replayed"
    upstream_has_shrunk = offer.shrink_generation > (offer.seen_generation or 0)
    request = RedoRequest(
        action=Action.RETRACT if offer.retracted else Action.REPLAY,
        reason=f"Upstream increment {offer.id} was {what_happened}.",
        cause=None if record.is_asked_for else Cause.UPSTREAM,
        allow_shrink=upstream_has_shrunk or (record.is_open and record.allow_shrink),
        upstream_seen=offer.generation,
    )
    return Due(record=record, request=request)


def _left_without_input(connection: Connection, open_records: list[IncrementRecord]) -> list[Due]:
    """The retractions for those of these open increments whose upstream one was retracted.

    An operator or a reconcile may have reopened such an increment.
    """
    by_upstream_id = {
        _upstream_id(record.piece): record
        for record in open_records
        if record.action is not Action.RETRACT
    }
    dues = []
    for upstream in increments.by_ids(connection, by_upstream_id):
        if upstream.status is IncrementStatus.SKIPPED and upstream.retracted:
            reason = f"Upstream increment {upstream.id} was retracted."
            request = RedoRequest(action=Action.RETRACT, reason=reason, allow_shrink=True)
            dues.append(Due(record=by_upstream_id[upstream.id], request=request))
    return dues
