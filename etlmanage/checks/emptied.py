"""`emptied`: none of the rows that a job has left in one of its tables is still there.

One increment with rows is remembered for each table, so that an ordinary run makes one probe.
"""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from sqlalchemy import Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import backfills, consumers, losses
from etlmanage.model.records import IncrementRecord, IncrementStatus, JobRecord, SourceKind
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source
from etlmanage.sources.windows import counts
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


class Emptied(Check):
    kind = Kind.EMPTIED
    _has_looked = False

    def before_loading(self, source: Source) -> None:
        """Once in a run, with the first source."""
        if self.run.output.tables and not self._has_looked and self.can_see_target:
            self._look()
            self._has_looked = True

    def _look(self) -> None:
        job, output = self.ledger.job, self.run.output
        if job.owner_id is not None:
            job = self.ledger.read(jobs.get, job.family_id)
        stored, watches = json.loads(job.watches or "{}"), {}
        for table in output.tables:
            name = str(table).lower()
            about = Finding(kind=self.kind, job_id=job.id, table_name=name)
            if table not in output.transient:
                watch = Watch(**stored.get(name, {}))
                with suppress(Unreadable):
                    watch = _Table(self.run, self.findings, job, table, about).check(watch)
                watches[name] = asdict(watch)
            self.findings.close(about)
        if watches != stored:
            self.ledger.write(jobs.change, job.id, watches=json.dumps(watches) if watches else None)


class _Table:
    def __init__(
        self, run: Run, findings: Findings, job: JobRecord, table: TableName, about: Finding
    ) -> None:
        self._findings = findings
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
        is_reloading = any(r.is_asked_for or r.source_id in resetting for r in records)
        if is_reloading and self._findings.get(self._about):
            # As the advice has said, what was written without a source does not come back.
            records = [record for record in records if record.source_id or record.is_open]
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
        job, known = self._job, self._findings.get(self._about)
        seen = replace(
            self._about,
            seen=known.seen if known else str(newest),  # a run that was stopped may have added one
            message=f"None of the rows that {job.label} has left in {self._table} is there: the "
            "table was emptied, dropped or made anew.",
            move=self._advice(),
        )
        self._findings.stop(seen, LedgerMismatch)

    def _advice(self) -> str:
        job, table = self._job, self._table
        accept = f"To go on without the old rows: {accepting(job, kind=Kind.EMPTIED)}"
        if advice.may_hold_copies(self._run.output, [table]):
            return f"{accept}. {advice.about_copies(table)}"
        reloads = self._me.read(_ways_to_reload, job, has_table=self._target.has_table(table))
        first = [text for text, is_lossless in reloads if is_lossless]
        last = [text for text, is_lossless in reloads if not is_lossless]
        staging = (
            f'If others delete from it, as from a staging table, pass transient=["{table}"] to '
            "job_instance."
        )
        return ". ".join([*first, accept, *last, staging])


class _Reload(NamedTuple):
    text: str
    is_lossless: bool
    """Whether it is known to lose nothing."""


def _ways_to_reload(connection: Connection, job: JobRecord, *, has_table: bool) -> list[_Reload]:
    """The commands that work for this job."""
    records = increments.where(connection, c.family_id == job.id, c.source_id.is_not(None))
    kinds = {sources.get(connection, id or 0).kind for id in {r.source_id for r in records}}
    has_cursor = SourceKind.CURSOR in kinds
    loaded = [record for record in records if record.may_have_output]
    ids = [record.id for record in loaded]
    has_lost_rows = any(losses.by_reset(job, record) for record in loaded)
    price = ", and drop from the job's output and its consumers' what it has lost"
    of_runs = (c.family_id == job.id, increments.NO_SOURCE, c.target_rows > 0, ~c.retracted)
    leaves_out_runs = records and increments.page(connection, *of_runs, after=0, size=1)

    def reload(when: str, command: str, *, is_lossless: bool, is_reset: bool = False) -> _Reload:
        text = f"{when}: {advice.with_consumers(connection, command, ids, is_reset=is_reset)}"
        if leaves_out_runs:
            text += ". That does not bring back what runs and steps without a source have written"
        return _Reload(text, is_lossless)

    ways = []
    if not has_cursor:
        first = "" if has_table else "Create the table. "
        replay = f"etlmanage replay {job.arguments} --all"
        if has_lost_rows and (job.clears_to_replay or consumers.has_followers(connection, ids)):
            when = f"{first}To load what the source still has{price}"
            ways.append(reload(when, f"{replay} --allow-shrink", is_lossless=False))
        else:
            when = f"{first}If the source still has all the rows"
            ways.append(reload(when, replay, is_lossless=True))
    can_reset = (
        kinds
        and SourceKind.UNMARKED not in kinds
        and not backfills.behind_mark(connection, records)
    )
    if can_reset and not (ways and has_table):
        when = "If the script makes the table, start over" if ways else "Start over"
        reset = f"etlmanage reset {job.arguments}"
        if has_lost_rows:
            when, reset = f"{when}{price}", f"{reset} --allow-shrink"
        else:
            when += ", if the source still has all the rows"
        is_lossless = not (has_lost_rows or has_cursor)
        ways.append(reload(when, reset, is_lossless=is_lossless, is_reset=True))
    return ways


def _stands(record: IncrementRecord) -> bool:
    """Whether its rows are meant to stay as they are."""
    return record.status is IncrementStatus.DONE or record.is_loading
