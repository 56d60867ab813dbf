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
    Order,
    Piece,
    SourceKind,
    SourceRecord,
    upstream_name,
)
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.upstream import offers
from etlmanage.sources.upstream.wait_for import Gate
from etlmanage.sources.windows.columns import ColumnSpec, named_column
from etlmanage.targets.removed import removed_rows, removed_since

log = logging.getLogger("etlmanage")


class _Taking(Reading):
    def __init__(self, run: Run, piece: Piece, removed: int) -> None:
        self._run, self._piece, self._removed = run, piece, removed
        self._id = piece.upstream_id or 0

    def upstream(self) -> IncrementRecord | None:
        found = self._run.output.target.uncommitted().get(self._id)
        return found or self._run.ledger.read(increments.get, self._id)

    def evidence(self) -> dict[str, Any]:
        return {"input_removed": self._removed}

    def rows_gone(self, last: IncrementRecord, evidence: Evidence) -> int:
        return removed_since(last, self._piece.upstream_generation, self._removed)

    def where(self, column: ColumnSpec) -> ColumnElement[bool]:
        return named_column(column) == self._id


class Upstream(Source):
    kind = SourceKind.UPSTREAM

    def __init__(
        self,
        job_name: str,
        source: str | None,
        work_item: str | None,
        start: int | None,
        follows: bool,
        wait_for: Iterable[str] | str,
    ) -> None:
        self._job = checked_name(job_name, "The upstream job's name")
        if source is not None:
            checked_name(source, "source=")
        super().__init__(upstream_name(job_name, work_item, source))
        if start is not None and (isinstance(start, bool) or not isinstance(start, int)):
            raise UsageError(
                f"start= of upstream() is the first increment id to take, not {start!r}."
            )
        self._source, self._work_item, self._start = source, work_item, start
        self.follows, self._gate = follows, Gate(wait_for)
        self._is_pass = False
        self._offered: list[int] = []
        self._ahead: set[int] = set()  # their receipts are checked together with the first's
        self._checked: set[int] = set()
        self._removed: dict[int, int] = {}
        self._scope: offers.Scope | None = None
        self.upserting_job_id: int | None = None
        """An upstream job that overwrites rows with its own SQL."""

    def look(self, run: Run) -> None:
        me = run.ledger.job
        if (
            self._job == me.name
            and self._source is None
            and self._work_item in (None, me.work_item)
        ):
            raise UsageError(
                f"{self._job} would consume its own increments for ever. Pass source=."
            )

    def former_keys(self, job_id: int) -> list[str]:
        item = (
            [] if self._work_item is None else [former_names.item_key(self._job, self._work_item)]
        )
        return [*super().former_keys(job_id), former_names.job_key(self._job), *item]

    def open(self, run: Run) -> None:
        record = self.record
        named: Any = {
            "upstream_job": self._job,
            "upstream_work_item": self._work_item,
            "upstream_source": self._source,
        }
        if record.start is None and self._start is None:
            self._refuse_overlap(run, replace(record, **named))
        if record.start is None or record.upstream_job is None:
            self.change(run, start=(self._start or 0) if record.start is None else None, **named)
        if self.record.ignores_replays == self.follows:
            self.change(run, ignores_replays=not self.follows, scan_from=0)
        self.record = self._gate.open(run, self.record)
        scope = self._look(run)
        if not scope.family_ids:
            log.warning("%s has never run, so it offers nothing. Check the names.", self.name)
        self.upserting_job_id = scope.upserting

    def same_input(self, run: Run, other: SourceRecord) -> list[int]:
        self._offered = self._offered or [offer.id for offer in self._offers(run)]
        found = (increments.c.upstream_id.in_(some) for some in batches(self._offered))
        return [id for some in found for id in run.ledger.read(increments.ids_of, other, some)]

    def begin_look(self) -> None:
        self._is_pass, self._scope = False, None

    def begin_pass(self, run: Run) -> None:
        """Move `scan_from` up, so that a run looks only at recent work."""
        me, scope, self._is_pass = run.ledger, self._look(run), True
        self._checked, self._removed = set(), {}
        if scope.has_recent:
            lowest = me.commit("scan", lambda db: offers.move_scan(db, scope, me.id))
            self._scope = scope._replace(consumer=replace(scope.consumer, scan_from=lowest))

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        new = [offer for offer in self._offers(run) if offer.taken_as is None]
        if new:
            self._refuse_cycle(run, [offer.id for offer in new])
            self._ahead = {offer.id for offer in new}
        stems = self._gate.passing(run, self.record, [offer.id for offer in new])
        if self._is_pass and self._gate.waits_for != self.record.waits_for:
            self.change(run, waits_for=self._gate.waits_for)
        for offer in (one for one in new if one.id in stems):
            key = str(offer.id)
            yield Piece(
                item_key=key,
                key_hash=encoding.digest(key),
                upstream_id=offer.id,
                upstream_generation=offer.generation,
                stem=stems[offer.id],
            )

    def complete(self, run: Run, piece: Piece) -> Piece:
        self._check_receipts(run, piece.upstream_id or 0)
        return piece

    def due(self, run: Run, waiting: list[IncrementRecord]) -> list[Due]:
        behind = {offer.taken_as: offer for offer in self._offers(run) if offer.taken_as}
        rest = [one for one in waiting if one.id not in behind and (self.follows or one.is_loading)]
        self._ahead = {offer.id for offer in behind.values()}

        def read(connection: Connection) -> list[Due]:
            found = [_due(one, behind[one.id]) for one in increments.by_ids(connection, behind)]
            return [*filter(None, found), *_left_without_input(connection, rest)]

        return run.ledger.read(read) if behind or rest else []

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        id, target = record.piece.upstream_id or 0, run.output.target
        self._check_receipts(run, id)
        theirs = target.uncommitted().get(id)
        theirs = theirs or run.ledger.read(offers.finished, id, target.sees_until())
        return replace(record.piece, upstream_generation=theirs.generation) if theirs else None

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.upstream_id}

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return _Taking(run, record.piece, self._removed.get(record.piece.upstream_id or 0, 0))

    def _look(self, run: Run) -> offers.Scope:
        self._scope = self._scope or run.ledger.read(offers.scope, self.record)
        return self._scope

    def _refuse_overlap(self, run: Run, new: SourceRecord) -> None:
        """Other arguments make another ledger, which would begin with the whole history again."""
        last = run.ledger.read(lambda db: offers.last_taken_elsewhere(db, offers.scope(db, new)))
        if last is not None:
            raise SourceError(
                f"{run.ledger.job.label} has already taken increments of {self.name}, up to "
                f"{last}, through upstream() with other arguments, and would now take them again. "
                f"Undo the change, or say where to begin: start={last + 1} to go on after them, "
                "start=0 for all."
            )

    def _refuse_cycle(self, run: Run, ids: list[int]) -> None:
        me = run.ledger
        if id := me.read(offers.stemming_from, ids, self.record.id):
            raise SourceError(
                f"Increment {id} of {self._job} was made from what {me.job.label} had taken from "
                "that job, so the two consume each other, and it would go round for ever. Remove "
                "one upstream() call, or narrow it with source=. Then run: etlmanage retract "
                f"{shlex.quote(self._job)} --increment {id}"
            )

    def _check_receipts(self, run: Run, id: int) -> None:
        """A restored target may lack upstream rows that the producer has yet to miss."""
        me, target = run.ledger, run.output.target
        if id in self._checked or not target.promises.receipts:
            return
        for batch in batches(ids := {id, *self._ahead} - self._checked):
            done = me.read(offers.finished_in, batch, str(target.name), target.sees_until())
            found = target.receipts(batch, run.lock_wait()) if done else {}
            for one in done:
                if compare(one, found.get(one.id), by_name=False) & {
                    Difference.FINISH_LOST,
                    Difference.OTHER_WORK,
                }:
                    raise me.read(_not_in_target, one, str(target.name))
        self._checked |= ids
        if self.follows:
            for id, rows in removed_rows(me, target, ids, run.lock_wait()).items():
                self._removed[id] = sum(rows.values())

    def _offers(self, run: Run) -> list[offers.Offer]:
        target = run.output.target
        finished = {id: record.generation for id, record in target.uncommitted().items()}
        before = target.sees_until()
        return run.ledger.read(offers.offers, self._look(run), finished, before)


def _not_in_target(connection: Connection, record: IncrementRecord, target: str) -> LedgerMismatch:
    job = jobs.get(connection, jobs.get(connection, record.job_id).family_id)
    return LedgerMismatch(
        f"The ledger has the upstream increment {record.id} as finished and the target does not, "
        "so the target was restored, emptied or swapped. It was not taken. Run: etlmanage "
        f"reconcile {job.arguments} --target {shlex.quote(target)}"
    )


def _due(record: IncrementRecord, offer: offers.Offer) -> Due | None:
    if record.status is IncrementStatus.RUNNING or (record.is_loading and not offer.retracted):
        return None
    what = "retracted" if offer.retracted else "replayed"
    order = Order(
        action=Action.RETRACT if offer.retracted else Action.REPLAY,
        reason=f"Upstream increment {offer.id} was {what}.",
        cause=None if record.is_asked_for else Cause.UPSTREAM,
        allow_shrink=offer.shrink_generation > (offer.seen or 0)
        or (record.is_open and record.allow_shrink),
        upstream_seen=offer.generation,
    )
    return Due(record, order)


def _left_without_input(connection: Connection, waiting: list[IncrementRecord]) -> Iterator[Due]:
    """An operator or a reconcile may have reopened what follows from a retracted increment."""
    mine = {one.piece.upstream_id or 0: one for one in waiting if one.action is not Action.RETRACT}
    for theirs in increments.by_ids(connection, mine):
        if theirs.status is IncrementStatus.SKIPPED and theirs.retracted:
            why = f"Upstream increment {theirs.id} was retracted."
            yield Due(mine[theirs.id], Order(action=Action.RETRACT, reason=why, allow_shrink=True))
