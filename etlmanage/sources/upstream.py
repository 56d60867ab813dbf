"""Upstream: one increment for each finished increment of another job."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage import values
from etlmanage.errors import LedgerMismatch, SourceError, UsageError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, IncrementStatus, Piece, SourceKind
from etlmanage.sources.base import Due, Source
from etlmanage.sources.columns import ColumnSpec, named_column
from etlmanage.store import jobs, ledger, sources, upstream
from etlmanage.store.rows import batches
from etlmanage.target import receipts

log = logging.getLogger("etlmanage")


class Consumption(Increment):
    """The taking of one upstream increment."""

    @property
    def key(self) -> int:
        """The upstream increment's id, which its rows carry in `increment_id`."""
        assert self._record.piece.upstream_id is not None
        return self._record.piece.upstream_id

    @property
    def upstream(self) -> IncrementRecord:
        """Its record: `job`, `source`, `start`, `end`, `item_key`, `counts` and more."""
        found = _uncommitted(self._run).get(self.key)
        found = found or self._run.instance.read(lambda db: ledger.get(db, self.key))
        assert found
        return found

    def where(self, column: ColumnSpec = "increment_id") -> ColumnElement[bool]:
        """The condition for the upstream increment's rows."""
        return named_column(column) == self.key


def _uncommitted(run: Run) -> dict[int, IncrementRecord]:
    """In an atomic job, a consumer sees what was finished in the transaction that it shares."""
    return {record.id: record for record in run.atomic.finished} if run.atomic else {}


def _seen_until(run: Run) -> datetime | None:
    """An atomic job may read from a snapshot, which lacks the rows of what has finished since."""
    return run.atomic.sees_until() if run.atomic else None


class Upstream(Source[Consumption]):
    kind = SourceKind.UPSTREAM

    def __init__(
        self, job_name: str, source: str | None, work_item: str | None, start: int | None
    ) -> None:
        self._job = values.checked_name(job_name, "The upstream job's name")
        item = "" if work_item is None else f" [{work_item}]"
        named = "" if source is None else f" ({values.checked_name(source, 'source=')})"
        super().__init__(job_name + item + named)
        if start is not None and (isinstance(start, bool) or not isinstance(start, int)):
            raise UsageError(
                f"start= of upstream() is the first increment id to take, not {start!r}."
            )
        self._source, self._work_item, self._start = source, work_item, start

    def open(self, run: Run) -> None:
        me = run.instance.job
        if (
            self._job == me.name
            and self._source is None
            and self._work_item in (None, me.work_item)
        ):
            raise UsageError(
                f"{self._job} would consume its own increments for ever. Pass source=."
            )
        super().open(run)
        if self.record.start is None and self._start is None:
            self._refuse_overlap(run)
        if self.record.start is None or self.record.upstream_job is None:
            self.change(
                run,
                start=(self._start or 0) if self.record.start is None else None,
                upstream_job=self._job,
                upstream_work_item=self._work_item,
                upstream_source=self._source,
            )
        if not run.instance.read(self._has_run):
            log.warning("%s has never run, so it offers nothing. Check the names.", self.name)

    def begin_pass(self, run: Run) -> None:
        """Move `scan_from` up, so that a run looks only at recent work."""
        me = run.instance
        lowest = me.write(lambda db: upstream.move_scan(db, self._scope(db), me.id))
        self.record = replace(self.record, scan_from=lowest)
        if run.output.target:
            self._check_receipts(run, run.output.target.name)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        new = [offer for offer in self._offers(run) if offer.taken_as is None]
        if new:
            self._refuse_cycle(run, [offer.id for offer in new])
        for offer in new:
            key = str(offer.id)
            yield Piece(
                item_key=key,
                key_hash=values.digest(key),
                upstream_id=offer.id,
                upstream_generation=offer.generation,
            )

    def due(self, run: Run) -> list[Due]:
        behind = {offer.taken_as: offer for offer in self._offers(run) if offer.taken_as}

        def read(connection: Connection) -> list[Due]:
            found = [_due(one, behind[one.id]) for one in ledger.by_ids(connection, behind)]
            waiting = ledger.claimable(connection, run.instance.job.family_id, self.record.id)
            rest = [one for one in waiting if one.id not in behind]
            return [*filter(None, found), *_left_without_input(connection, rest)]

        return run.instance.read(read)

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        id = record.piece.upstream_id or 0
        finished = partial(upstream.finished, id=id, before=_seen_until(run))
        theirs = _uncommitted(run).get(id) or run.instance.read(finished)
        return replace(record.piece, upstream_generation=theirs.generation) if theirs else None

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.upstream_id}

    def increment(self, run: Run, claim: Claim) -> Consumption:
        return Consumption(run, claim)

    def _scope(self, connection: Connection) -> upstream.Scope:
        ids = [
            one.id
            for one in jobs.with_steps(connection, self._job)
            if self._work_item in (None, one.work_item)
            # A step that consumes its own job must not be offered what it has loaded itself.
            and (one.id != self.record.job_id or self._source)
        ]
        return upstream.Scope(self.record, ids, self._source)

    def _has_run(self, connection: Connection) -> bool:
        ids = self._scope(connection).job_ids
        if self._source is None:
            return bool(ids)
        named = (sources.c.job_id.in_(ids), sources.c.name == self._source)
        return bool(sources.where(connection, *named))

    def _refuse_overlap(self, run: Run) -> None:
        """Other arguments make another ledger, which would begin with the whole history again."""
        last = run.instance.read(lambda db: upstream.last_taken_elsewhere(db, self._scope(db)))
        if last is not None:
            raise SourceError(
                f"{run.instance.job.label} has already taken increments of {self.name}, up to "
                f"{last}, through upstream() with other arguments, and would now take them again. "
                f"Undo the change, or say where to begin: start={last + 1} to go on after them, "
                "start=0 for all."
            )

    def _refuse_cycle(self, run: Run, ids: list[int]) -> None:
        me = run.instance
        if id := me.read(lambda db: upstream.stemming_from(db, ids, self.record.id)):
            raise SourceError(
                f"Increment {id} of {self._job} was made from what {me.job.label} had taken from "
                "that job, so the two consume each other, and it would go round for ever. Remove "
                "one upstream() call, or narrow it with source=. Then run: etlmanage retract "
                f"{shlex.quote(self._job)} --increment {id}"
            )

    def _check_receipts(self, run: Run, target: str) -> None:
        """A restored target may lack upstream rows that the producer has yet to miss."""
        me = run.instance
        waiting = me.read(lambda db: ledger.claimable(db, me.job.family_id, self.record.id))
        ids = {offer.id for offer in self._offers(run)}
        for batch in batches(ids.union(one.piece.upstream_id or 0 for one in waiting)):
            done = me.read(
                partial(upstream.finished_in, ids=batch, target=target, before=_seen_until(run))
            )
            found = run.read_target(partial(receipts.read, ids=batch)) if done else {}
            for one in done:
                if one.id not in found or found[one.id].generation < one.generation:
                    raise me.read(partial(_not_in_target, one, target))

    def _offers(self, run: Run) -> list[upstream.Offer]:
        finished = {id: record.generation for id, record in _uncommitted(run).items()}
        before = _seen_until(run)
        return run.instance.read(lambda db: upstream.offers(db, self._scope(db), finished, before))


def _not_in_target(record: IncrementRecord, target: str, connection: Connection) -> LedgerMismatch:
    job = jobs.get(connection, jobs.get(connection, record.job_id).family_id)
    return LedgerMismatch(
        f"The ledger has the upstream increment {record.id} as finished and the target does not, "
        "so the target was restored, emptied or swapped. Nothing was loaded. Run: etlmanage "
        f"reconcile {job.arguments} --target {shlex.quote(target)}"
    )


def _due(record: IncrementRecord, offer: upstream.Offer) -> Due | None:
    if record.status is IncrementStatus.RUNNING or (record.is_loading and not offer.retracted):
        return None
    what = "retracted" if offer.retracted else "replayed"
    return Due(
        record=record,
        action=Action.RETRACT if offer.retracted else Action.REPLAY,
        reason=f"Upstream increment {offer.id} was {what}.",
        allow_shrink=offer.shrink_generation > (offer.seen or 0)
        or (record.is_open and record.allow_shrink),
        upstream_seen=offer.generation,
    )


def _left_without_input(connection: Connection, waiting: list[IncrementRecord]) -> Iterator[Due]:
    """An operator or a reconcile may have reopened what follows from a retracted increment."""
    mine = {one.piece.upstream_id or 0: one for one in waiting if one.action is not Action.RETRACT}
    for theirs in ledger.by_ids(connection, mine):
        if theirs.status is IncrementStatus.SKIPPED and theirs.retracted:
            yield Due(
                record=mine[theirs.id],
                action=Action.RETRACT,
                reason=f"Upstream increment {theirs.id} was retracted.",
                allow_shrink=True,
            )
