"""`already_loaded`: another ledger has loaded a new source's input into the same tables."""

from __future__ import annotations

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists

from etlmanage.checks.base import Check
from etlmanage.errors import LedgerMismatch, SourceError
from etlmanage.ledger import (
    backfills,
    findings,
    increments,
    instances,
    jobs,
    sources,
    steps,
    tables,
)
from etlmanage.ledger.findings import Finding, Kind
from etlmanage.ledger.rows import batches
from etlmanage.records import JobRecord, SourceRecord, bound_text
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source
from etlmanage.targets.base import TableName, Unreadable

log = logging.getLogger("etlmanage")

Twin = tuple[JobRecord, SourceRecord, TableName]
Strangers = dict[str, dict[str, list[int]]]
"""By source and job, the increments of jobs that the target knows and the ledger does not."""

_last_strangers: tuple[object, Strangers] = (None, {})


class AlreadyLoaded(Check):
    kind = Kind.ALREADY_LOADED

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._twins: dict[Source, Twins] = {}

    def before_loading(self, source: Source) -> None:
        record = source.record
        if record.has_loaded or source in self._twins:
            return
        has_begun = self.ledger.read(increments.has_any, record, increments.c.attempts > 0)
        if has_begun and not self.ledger.read(backfills.waiting, record):
            source.change(self.run, has_loaded=True)
        elif self.can_see_target:
            self._twins[source] = twins = Twins(self.run, source, can_wait=not has_begun)
            source.must_wait = twins.must_wait

    def before_end(self, source: Source) -> None:
        if twins := self._twins.get(source):
            twins.settle()


class Twins:
    """Making one raises SourceError, or finds that the source must wait for the run's end."""

    def __init__(self, run: Run, source: Source, *, can_wait: bool) -> None:
        self._run, self._source = run, source
        mine = source.record
        self._about = Finding(kind=Kind.ALREADY_LOADED, job_id=mine.job_id, source_id=mine.id)
        self._found: list[Twin] = []
        if run.output.tables:
            self._refuse_lost_twin()
            self._found = list(self._look())
        known = run.findings.get(self._about)
        if not self._found:
            run.findings.close(self._about)
        elif known and known.accepted_at and known.seen == self._seen:
            self._found = []
        elif known or not can_wait or any(job.id != mine.job_id for job, _, _ in self._found):
            self._stop()

    @property
    def must_wait(self) -> bool:
        """The job's other source may be this one's old name, or be used later in this run."""
        return bool(self._found)

    def settle(self) -> None:
        """At the end of the run."""
        if not all(self._run.uses_source(other.name) for _, other, _ in self._found):
            self._stop()
        elif self._found:
            me, seen = self._run.ledger, replace(self._about, seen=self._seen)
            me.write_if_alive(findings.note_as_accepted, seen)
            log.warning(
                "The new source %r is no old one renamed, so the next run loads it.",
                self._source.name,
            )

    @property
    def _seen(self) -> str:
        return " ".join(str(other.id) for _, other, _ in self._found)

    def _look(self) -> Iterator[Twin]:
        run, mine = self._run, self._source.record
        for job, other in run.ledger.read(self._others):
            if other.reset and other.job_id == mine.job_id:  # whatever its column or kind
                ids = [one.id for one in run.ledger.read(increments.of_source, other)]
            else:
                ids = self._source.same_input(run, other) if other.kind is mine.kind else []
            if ids and not self._is_used_beside(other) and (table := self._holding(ids)):
                yield job, other, table

    def _holding(self, ids: list[int]) -> TableName | None:
        output = self._run.output
        for table in output.tables:
            with suppress(Unreadable):
                if any(output.target.holder(table, some) for some in batches(ids, 10_000)):
                    return table
        return None

    def _refuse_lost_twin(self) -> None:
        """A job that was renamed just before the ledger was lost has its receipts as they were."""
        me, target = self._run.ledger, self._run.output.target
        for name, ids in _strangers(self._run).get(self._source.name, {}).items():
            # The ledger knows the ids of a job that has yet to relabel its receipts.
            if not me.read(increments.get, ids[-1]) and (table := self._holding(ids)):
                raise LedgerMismatch(
                    f"{table} has rows from a source {self._source.name!r} of the job {name}, "
                    "which this control database does not know. Nothing was loaded. First: "
                    + shlex.join(["etlmanage", "reconcile", name, "--target", str(target.name)])
                )

    def _others(self, connection: Connection) -> list[tuple[JobRecord, SourceRecord]]:
        """Without those that are separate work: by their names, or as other parts of this run."""
        me, mine = self._run.ledger.job, self._source.record
        j, i, root_id = tables.job.c, instances.c, self._run.ledger.link.root_id
        alike: list[ColumnElement[bool]] = []
        if me.work_item is not None:
            alike.append(j.work_item.is_(None) | (j.work_item == me.work_item))
        for name in steps.partitioned(connection, self._run.scope_id):
            if me.name.startswith(f"{name}/"):
                is_sibling = j.name.startswith(f"{name}/", autoescape=True) & (j.id != me.id)
                alike.append(~is_sibling)
        has_run_beside = exists().where(i.job_id == j.id, i.id >= root_id, i.root_id == root_id)
        alike.append(j.id.in_(self._enclosing()) | ~has_run_beside)
        s = sources.c
        alike += [(s.kind == mine.kind.value) | s.reset.is_not(None), s.id != mine.id, sources.LIVE]
        found = sources.where(connection, s.job_id == j.id, *alike)
        owners = (
            jobs.where(connection, j.id.in_(some))
            for some in batches({one.job_id for one in found})
        )
        by_id = {job.id: job for some in owners for job in some}
        return [(by_id[one.job_id], one) for one in found]

    def _enclosing(self) -> dict[int, Run]:
        """By job, this run and those around it."""
        found: dict[int, Run] = {}
        run: Run | None = self._run
        while run:
            found.setdefault(run.ledger.job.id, run)
            run = run.outer
        return found

    def _is_used_beside(self, other: SourceRecord) -> bool:
        run = self._enclosing().get(other.job_id)
        return bool(run and run.uses_source(other.name))

    def _stop(self) -> None:
        (job, other, table), me, name = self._found[0], self._run.ledger.job, self._source.name
        theirs, mine = (self._run.ledger.read(jobs.get, one.family_id) for one in (job, me))
        if theirs.name != mine.name:
            rename = ["job", theirs.shown, mine.shown]
        elif job.name != me.name:
            rename = ["job", job.shown, me.shown]
        elif job.work_item != me.work_item:
            rename = ["work-item", me.shown, job.work_item or "", me.work_item or ""]
        else:
            rename = ["source", me.shown, other.name, name]
        move = f"If it was renamed: etlmanage rename {shlex.join(rename)}."
        if added := self._run.ledger.read(backfills.waiting, self._source.record):
            ends: Any = [one for each in added for one in (each.start, each.end)]
            stretch = f"--from {bound_text(min(ends))} --to {bound_text(max(ends))} --cancel"
            move = f"To drop this backfill: etlmanage replay {me.with_source(name)} {stretch}."
        elif (job.owner_id is None) != (me.owner_id is None):
            move = "A source cannot move between a job and a step with its ledger. Move it back."
        seen = replace(
            self._about,
            seen=self._seen,
            message=f"Source {other.name!r} of {job.label} has already loaded input of the new "
            f"source {name!r} into {table}, and those rows are still there.",
            move=f"{move} If they are separate work, give each a work_item, or: "
            + findings.accepting(me, name),
        )
        self._run.findings.stop(seen, SourceError)
        self._found = []


def _strangers(run: Run) -> Strangers:
    """It reads every receipt, so the steps of one run share the answer."""
    global _last_strangers
    me, target = run.ledger, run.output.target
    key = (me.control_guid, me.link.root_guid, target.name)
    asked_for, found = _last_strangers
    if asked_for != key:
        found = defaultdict(lambda: defaultdict(list))
        for name in sorted(target.families() - set(me.read(jobs.names))):
            for one in target.receipts_of(name):
                if one.label.source:
                    found[one.label.source.name][name].append(one.increment_id)
        _last_strangers = key, found
    return found
