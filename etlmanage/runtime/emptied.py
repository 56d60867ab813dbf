"""Before a job loads more: are the rows that it has left in its tables still there?

One increment with rows is remembered for each table, so that an ordinary run makes one probe.
"""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import counts, increments, jobs, sources
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.ledger.increments import c
from etlmanage.records import IncrementRecord, IncrementStatus, JobRecord
from etlmanage.runtime.run import Run
from etlmanage.targets.base import TableName, Unreadable

log = logging.getLogger("etlmanage")

_in_vain = deque[tuple[str, TableName]](maxlen=100)
"""Runs, each with a table that has no rows of many increments. Their steps try only the newest."""


@dataclass(frozen=True)
class Watch:
    witness: int | None = None
    """An increment whose rows were there. Without an index, the newest when any row was."""
    is_indexed: bool | None = None
    floor: int = 0
    """No increment up to this one is expected to have rows."""
    was_seen: bool = False
    """Whether a run has ever found the rows of an earlier one."""


def check_tables(run: Run) -> None:
    """Raises LedgerMismatch if one has been emptied."""
    me, output = run.ledger, run.output
    job = me.job if me.job.owner_id is None else me.read(jobs.get, me.job.family_id)
    stored, watches = json.loads(job.watches or "{}"), {}
    for table in output.tables:
        name = str(table).lower()
        about = Finding(kind=Kind.EMPTIED, job_id=job.id, table_name=name)
        if table not in output.transient:
            watch = Watch(**stored.get(name, {}))
            with suppress(Unreadable):
                watch = _Table(run, job, table, about).check(watch)
            watches[name] = asdict(watch)
        run.findings.close(about)
    if watches != stored:
        me.write(jobs.change, job.id, watches=json.dumps(watches) if watches else None)


class _Table:
    def __init__(self, run: Run, job: JobRecord, table: TableName, about: Finding) -> None:
        self._run, self._me, self._job = run, run.ledger, job
        self._target, self._table, self._about = run.output.target, table, about

    def check(self, watch: Watch) -> Watch:
        if not watch.is_indexed:
            is_indexed = self._target.is_indexed(self._table)
            if is_indexed is False and watch.is_indexed is None:
                log.warning(
                    "No index serves %s.increment_id, so a replay reads the whole table. Run: "
                    "CREATE INDEX %s_increment_id ON %s (increment_id)",
                    *(self._table, self._table.name, self._table),
                )
            watch = replace(
                watch, is_indexed=watch.is_indexed if is_indexed is None else is_indexed
            )
        if watch.witness and self._holder([watch.witness], watch):
            return watch
        parent = self._run.spec.start.parent
        here = (parent.guid, self._table) if parent and self._me.job.owner_id else None
        newest, is_long = None, False
        for ids in self._batches(watch.floor):
            if (is_long := newest is not None) and here in _in_vain:
                return watch
            newest = newest or ids[0]
            if found := self._holder(ids, watch):
                return replace(watch, witness=found, was_seen=True)
        if newest is None:
            return watch
        if self._is_expected(watch) and not self._is_anywhere(watch):
            self._stop(newest)
        elif self._me.read(increments.where, c.family_id == self._job.id, increments.OPEN):
            if is_long and here:
                _in_vain.append(here)
            return watch  # what is open may yet leave rows
        return replace(watch, witness=None, floor=newest)

    def _holder(self, ids: list[int], watch: Watch) -> int | None:
        if watch.is_indexed:
            return self._target.holder(self._table, ids)
        return ids[0] if self._target.has_rows(self._table) else None

    def _batches(self, floor: int) -> Iterator[list[int]]:
        """The job's increments, newest first."""
        mine = (c.family_id == self._job.id, c.id > floor, c.attempts > 0)
        below, size = None, 50
        while ids := self._me.read(counts.newest_first, *mine, below=below, limit=size):
            yield ids
            below, size = ids[-1] if len(ids) == size else None, 5000
            if below is None:
                return

    def _is_expected(self, watch: Watch) -> bool:
        """Whether the ledger knows of rows that the job itself has not taken away."""
        name, is_exact_only = self._about.table_name, False
        is_trusted = watch.was_seen or not self._job.is_from_release
        resetting = {one.id for one in self._me.read(sources.where, sources.c.reset.is_not(None))}
        mine = (c.family_id == self._job.id, c.id > watch.floor)
        records = self._me.read(increments.where, *mine)
        for one in sorted(records, key=lambda one: -one.epoch):
            evidence = one.progress.evidence
            counted = (evidence.target_rows or {}).get(str(name))
            if one.source_id in resetting or not _stands(one):
                is_exact_only = is_exact_only or one.retracted or one.is_open
                continue
            if is_trusted and (counted or 0) > one.rows_taken:
                return True
            if evidence.target_rows is None:  # the release took no counts
                was_there = one.id == watch.witness or (watch.was_seen and not watch.is_indexed)
                is_filled = was_there and one.is_closed and not one.shrink_generation
            else:
                is_filled = is_trusted and counted is None and name in evidence.filled
            if is_filled and not is_exact_only:
                return True
            if evidence.by_hand and not counted and name not in evidence.filled:
                return False  # the script had emptied it
            is_exact_only = is_exact_only or bool(one.shrink_generation or evidence.only_deletes)
        return False

    def _is_anywhere(self, watch: Watch) -> bool:
        """Older increments may have been replayed, or the script may set a search path."""
        older = (ids for ids in self._batches(0) if watch.floor and watch.is_indexed)
        if any(self._holder(ids, watch) for ids in older):
            return True
        return self._target.is_elsewhere(self._table, next(self._batches(watch.floor)))

    def _stop(self, newest: int) -> None:
        job, known = self._job, self._run.findings.get(self._about)
        seen = replace(
            self._about,
            seen=known.seen if known else str(newest),  # a run that was stopped may have added one
            message=f"None of the rows that {job.label} has left in {self._table} is there: the "
            "table was emptied, dropped or made anew.",
            move=f"To load what the source still has: etlmanage replay {job.arguments} --all, or "
            f"etlmanage reset {job.arguments}. If others delete from it, as from a staging table, "
            f'pass transient=["{self._table}"] to job_instance. To go on without the old rows: '
            f"{accepting(job)}",
        )
        self._run.findings.stop(seen, LedgerMismatch)


def _stands(record: IncrementRecord) -> bool:
    """Whether its rows are meant to stay as they are."""
    return record.status is IncrementStatus.DONE or record.is_loading
