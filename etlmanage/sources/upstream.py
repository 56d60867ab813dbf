"""Upstream: one increment for each finished increment of another job."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection

from etlmanage import values
from etlmanage.errors import UsageError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Action, IncrementRecord, IncrementStatus, JobRecord, Piece, SourceKind
from etlmanage.sources.base import Due, Source
from etlmanage.sources.columns import ColumnSpec, named_column
from etlmanage.store import jobs, ledger, upstream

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


class Upstream(Source[Consumption]):
    kind = SourceKind.UPSTREAM

    def __init__(
        self, job_name: str, source: str | None, work_item: str | None, start: int | None
    ) -> None:
        self._job = values.checked_name(job_name, "The upstream job's name")
        narrowed = [f"[{work_item}]"] * (work_item is not None) + [f"({source})"] * (
            source is not None
        )
        super().__init__(" ".join([job_name, *narrowed]))
        if start is not None and (isinstance(start, bool) or not isinstance(start, int)):
            raise UsageError(
                f"start= of upstream() is the first increment id to take, not {start!r}."
            )
        self._source, self._work_item, self._start = source, work_item, start or 0

    def open(self, run: Run) -> None:
        if self._job == run.instance.job.name and self._source is None and self._work_item is None:
            raise UsageError(
                f"{self._job} would consume its own increments for ever. Pass source=."
            )
        super().open(run)
        if self.record.start is None:
            self.change(run, start=self._start)
        if not run.instance.read(self._producers):
            log.warning("The upstream job %s has never run, so it offers nothing.", self.name)

    def begin_pass(self, run: Run) -> None:
        """Move `scan_from` up, so that a run looks only at recent work."""
        me = run.instance

        def live_from(connection: Connection) -> int:
            return upstream.lowest_live_epoch(connection, self._producers(connection), me.id)

        lowest = min([me.write(live_from), *(offer.epoch for offer in self._offers(run))])
        if lowest > self.record.scan_from:
            self.change(run, scan_from=lowest)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        for offer in self._offers(run):
            if offer.taken_as is None:
                key = str(offer.id)
                yield Piece(
                    item_key=key,
                    key_hash=values.digest(key),
                    upstream_id=offer.id,
                    upstream_generation=offer.generation,
                )

    def due(self, run: Run) -> list[Due]:
        behind = {offer.taken_as: offer for offer in self._offers(run) if offer.taken_as}
        if not behind:
            return []
        found = []
        for record in run.instance.read(lambda db: list(ledger.by_ids(db, behind))):
            offer = behind[record.id]
            action = Action.RETRACT if offer.retracted else Action.REPLAY
            loading = record.is_loading and not offer.retracted
            if record.status is not IncrementStatus.RUNNING and not loading:
                what = "retracted" if offer.retracted else "replayed"
                found.append(
                    Due(
                        record=record,
                        action=action,
                        reason=f"Upstream increment {offer.id} was {what}.",
                        allow_shrink=offer.shrink_generation > (offer.seen or 0)
                        or (record.is_open and record.allow_shrink),
                        upstream_seen=offer.generation,
                    )
                )
        return found

    def current(self, run: Run, record: IncrementRecord) -> Piece | None:
        id = record.piece.upstream_id or 0
        theirs = _uncommitted(run).get(id)
        if theirs is None:
            theirs = run.instance.read(lambda db: ledger.get(db, id))
            if theirs is None or theirs.status is not IncrementStatus.DONE:
                return None
        return replace(record.piece, upstream_generation=theirs.generation)

    def describe(self, piece: Piece) -> dict[str, Any]:
        return {"key": piece.upstream_id}

    def increment(self, run: Run, claim: Claim) -> Consumption:
        return Consumption(run, claim)

    def _producers(self, connection: Connection) -> list[JobRecord]:
        found = jobs.with_steps(connection, self._job)
        # A step that consumes its own job must not be offered what it has loaded itself.
        others = [one for one in found if one.id != self.record.job_id or self._source]
        return [one for one in others if self._work_item in (None, one.work_item)]

    def _offers(self, run: Run) -> list[upstream.Offer]:
        def read(connection: Connection) -> list[upstream.Offer]:
            return upstream.offers(
                connection,
                self.record,
                [one.id for one in self._producers(connection)],
                self._source,
                {id: record.generation for id, record in _uncommitted(run).items()},
            )

        return run.instance.read(read)
