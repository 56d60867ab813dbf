"""`emptied`: none of the rows that a job has left in one of its tables is still there.

One increment with rows is remembered for each table, so that an ordinary run makes one probe.
"""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.checks.common import advice
from etlmanage.checks.common.base import Check
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import LedgerMismatch
from etlmanage.ledger import increments, jobs, sources
from etlmanage.ledger.findings import Finding, Kind, accept_command
from etlmanage.ledger.increments import c
from etlmanage.ledger.redo import backfills, consumers, losses
from etlmanage.model.frozen import frozen
from etlmanage.model.records import IncrementRecord, IncrementStatus, JobRecord, SourceKind
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source
from etlmanage.sources.windows import counts
from etlmanage.targets.base import Unreadable
from etlmanage.targets.base_write import NotToBeCreated
from etlmanage.targets.table_names import TableName

log = logging.getLogger("etlmanage")

_FIRST_BATCH = 50
_LATER_BATCHES = 5000
"""How many increments one query tries. The rows of a recent one are most likely there."""

_failed_searches: deque[tuple[str, TableName]] = deque(maxlen=100)
"""Runs, each with a table in which a step has tried many increments and found no row.

The run's further steps try only the first batch.
"""


@frozen
class Watch:
    """What a job remembers about one of its tables from run to run."""

    holder_id: int | None = None
    """An increment whose rows were there. Without an index, the newest when any row was."""
    is_indexed: bool | None = None
    """Whether an index serves `increment_id`. None if that is not known."""
    floor: int = 0
    """No increment up to this one is expected to have rows."""
    was_seen: bool = False
    """Whether a run has ever found the rows of an earlier one."""
    is_made: bool = False
    """Whether a plain copy had made the table that was first found. The target may forget that."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Watch:
        values = dict(stored)
        return cls(holder_id=values.pop("witness", None), **values)

    def as_json(self) -> dict[str, Any]:
        return {
            "witness": self.holder_id,
            "is_indexed": self.is_indexed,
            "floor": self.floor,
            "was_seen": self.was_seen,
            "is_made": self.is_made,
        }


class Emptied(Check):
    kind = Kind.EMPTIED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._has_checked = False

    def before_loading(self, source: Source) -> None:
        """Check the job's tables, once in a run, before its first source."""
        if self.run.output.tables and not self._has_checked and self.can_see_target:
            self._check_tables()
            self._has_checked = True

    def before_creating(self, source_id: int, table: TableName, was_made: bool) -> None:
        """Let no new table hide that rows are missing, nor take the place of a user's."""
        job = self.ledger.read(jobs.get, self.ledger.job.family_id)
        watch = Watch.from_json(json.loads(job.watches or "{}").get(str(table).lower(), {}))
        if was_made or watch.is_made:
            if table not in self.run.output.transient:  # it may be gone since the run began
                self._table_check(job, table).check(watch)
            return
        if watch.is_indexed is not None:
            raise NotToBeCreated("It has been there, and was not etlmanage's. Restore it.")
        source = self.ledger.read(sources.get, source_id)
        has_rows = (c.status == IncrementStatus.DONE.value, c.target_rows > 0)
        if self.ledger.read(increments.has_any, source, *has_rows):
            arguments = self.ledger.job.arguments_with_source(source.name)
            raise NotToBeCreated(
                f"A new one would lack the rows that source {source.name!r} has loaded so far. "
                f"Correct the name, or to load them all again: etlmanage reset {arguments}."
            )

    def _table_check(self, job: JobRecord, table: TableName) -> _TableCheck:
        return _TableCheck(
            self.run, self.findings, job=job, table=table, about=self._about(job, table)
        )

    def _about(self, job: JobRecord, table: TableName) -> Finding:
        return Finding(kind=self.kind, job_id=job.id, table_name=str(table).lower())

    def _check_tables(self) -> None:
        output = self.run.output
        job = self.ledger.job
        if job.owner_id is not None:  # a step's tables are watched by its job
            job = self.ledger.read(jobs.get, job.family_id)
        old_watches = json.loads(job.watches or "{}")
        new_watches = {}
        for table in output.tables:
            name = str(table).lower()
            if table not in output.transient:
                watch = Watch.from_json(old_watches.get(name, {}))
                with suppress(Unreadable):
                    watch = self._table_check(job, table).check(watch)
                new_watches[name] = watch.as_json()
            self.findings.close(self._about(job, table))
        if new_watches != old_watches:
            stored = json.dumps(new_watches) if new_watches else None
            self.ledger.write(jobs.change, job.id, watches=stored)


class _TableCheck:
    """Searches one table for rows of the job."""

    def __init__(
        self, run: Run, findings: Findings, *, job: JobRecord, table: TableName, about: Finding
    ) -> None:
        self._run = run
        self._ledger = run.ledger
        self._target = run.output.target
        self._findings = findings
        self._job = job
        self._table = table
        self._about = about

    def check(self, watch: Watch) -> Watch:
        """Stop the run if the table was emptied. Else return what to remember for the next run."""
        if not watch.is_indexed:
            watch = self._with_index_checked(watch)
        if watch.holder_id and self._holder_among([watch.holder_id], watch):
            return watch

        search_key = self._search_key()
        newest_id = None
        is_long_search = False
        for ids in self._id_batches(watch.floor):
            if newest_id is None:
                newest_id = ids[0]
            elif search_key in _failed_searches:
                return watch
            else:
                is_long_search = True
            if holder_id := self._holder_among(ids, watch):
                return replace(watch, holder_id=holder_id, was_seen=True)
        if newest_id is None:  # there is no increment to look for
            return watch

        if self._expects_rows(watch) and not self._has_rows_after_all(watch):
            self._stop_unless_accepted(newest_id)
        elif self._ledger.read(increments.where, c.family_id == self._job.id, increments.OPEN):
            if is_long_search and search_key:
                _failed_searches.append(search_key)
            return watch  # what is open may yet leave rows
        return replace(watch, holder_id=None, floor=newest_id)

    def _with_index_checked(self, watch: Watch) -> Watch:
        """Ask whether the table has an index, and warn the first time that it has none."""
        table = self._table
        is_indexed = self._target.is_indexed(table)
        if is_indexed is None:
            return watch
        if watch.is_indexed is None:
            watch = replace(watch, is_made=self._target.has_made(table))
        if is_indexed is False and watch.is_indexed is None:
            log.warning(
                "No index serves %s.increment_id, so a replay reads the whole table. Run: "
                "CREATE INDEX %s_increment_id ON %s (increment_id)",
                table,
                table.name,
                table,
            )
        return replace(watch, is_indexed=is_indexed)

    def _search_key(self) -> tuple[str, TableName] | None:
        """For a step, what it has in common with the other steps of its run. Else None."""
        parent = self._run.spec.start.parent
        if parent and self._ledger.job.owner_id:
            return parent.guid, self._table
        return None

    def _holder_among(self, ids: list[int], watch: Watch) -> int | None:
        """One of these increments that has rows. Without an index, any row counts for the first."""
        if watch.is_indexed:
            return self._target.find_holder(self._table, ids)
        return ids[0] if self._target.has_rows(self._table) else None

    def _id_batches(self, floor: int) -> Iterator[list[int]]:
        """The ids of the job's increments above the floor that were ever tried, newest first."""
        conditions = (c.family_id == self._job.id, c.id > floor, c.attempts > 0)
        below = None
        size = _FIRST_BATCH
        while ids := self._ledger.read(counts.newest_first, *conditions, below=below, limit=size):
            yield ids
            if len(ids) < size:
                return
            below = ids[-1]
            size = _LATER_BATCHES

    def _expects_rows(self, watch: Watch) -> bool:
        """Whether the ledger knows of rows that the job itself has not taken away."""
        name = str(self._about.table_name)
        is_trusted = watch.was_seen or not self._job.is_from_release
        resetting = self._ledger.read(sources.where, sources.c.reset.is_not(None))
        resetting_ids = {source.id for source in resetting}
        # Once a later load may have removed rows, only an exact count shows that some are left.
        needs_count = False
        for record in self._latest_loads_first(watch, resetting_ids):
            if record.source_id in resetting_ids or not _keeps_its_rows(record):
                if record.retracted or record.is_open:
                    needs_count = True
                continue
            evidence = record.progress.evidence
            rows = (evidence.target_rows or {}).get(name)
            if is_trusted and (rows or 0) > record.rows_taken:
                return True
            if evidence.target_rows is None:  # version 0.1.0 took no counts
                was_filled = _was_found_in_table(record, watch)
            else:
                was_filled = is_trusted and rows is None and name in evidence.filled
            if was_filled and not needs_count:
                return True
            if evidence.by_hand and not rows and name not in evidence.filled:
                return False  # the script had emptied it
            if record.shrink_generation or evidence.only_deletes:
                needs_count = True
        return False

    def _latest_loads_first(self, watch: Watch, resetting_ids: set[int]) -> list[IncrementRecord]:
        """The job's increments above the floor that may speak for rows in the table."""
        records = self._ledger.read(
            increments.where, c.family_id == self._job.id, c.id > watch.floor
        )
        is_reloading = any(
            record.is_asked_for or record.source_id in resetting_ids for record in records
        )
        if is_reloading and self._findings.get(self._about):
            # As the advice has said, what was written without a source does not come back.
            records = [record for record in records if record.source_id or record.is_open]
        return sorted(records, key=lambda record: -record.epoch)

    def _has_rows_after_all(self, watch: Watch) -> bool:
        """Whether the job has rows where the search did not look."""
        # Increments below the floor may have been replayed.
        if watch.floor and watch.is_indexed:
            for ids in self._id_batches(floor=0):
                if self._holder_among(ids, watch):
                    return True
        # The script may set a search path, and so write to another table of that name.
        return self._target.is_elsewhere(self._table, next(self._id_batches(watch.floor)))

    def _stop_unless_accepted(self, newest_id: int) -> None:
        known = self._findings.get(self._about)
        finding = replace(
            self._about,
            # A run that was stopped may have added an increment.
            seen=known.seen if known else str(newest_id),
            message=f"None of the rows that {self._job.label} has left in {self._table} is there: "
            "the table was emptied, dropped or made anew.",
            move=self._advice(),
        )
        self._findings.stop(finding, LedgerMismatch)

    def _advice(self) -> str:
        """The ways to go on, with those first that lose nothing."""
        table = self._table
        accept = f"To go on without the old rows: {accept_command(self._job, kind=Kind.EMPTIED)}"
        if advice.table_with_rows_without_id(self._run.output, [table]):
            return f"{accept}. {advice.about_rows_without_id(table)}"
        has_table = self._target.has_table(table)
        is_made_anew = not has_table and self._target.has_made(table)
        reloads = self._ledger.read(
            _ways_to_reload, self._job, has_table=has_table, is_made_anew=is_made_anew
        )
        lossless = [reload.text for reload in reloads if reload.is_lossless]
        lossy = [reload.text for reload in reloads if not reload.is_lossless]
        staging = (
            f'If others delete from it, as from a staging table, pass transient=["{table}"] to '
            "job_instance."
        )
        return ". ".join([*lossless, accept, *lossy, staging])


def _keeps_its_rows(record: IncrementRecord) -> bool:
    """Whether its rows are meant to stay as they are."""
    return record.status is IncrementStatus.DONE or record.is_loading


def _was_found_in_table(record: IncrementRecord, watch: Watch) -> bool:
    """Whether an earlier run has found its rows, and no replay has shrunk it."""
    was_found = record.id == watch.holder_id or (watch.was_seen and not watch.is_indexed)
    return was_found and record.is_closed and not record.shrink_generation


@frozen
class _Reload:
    """One way to fill the table again."""

    text: str
    is_lossless: bool
    """Whether it is known to lose nothing."""


def _ways_to_reload(
    connection: Connection, job: JobRecord, *, has_table: bool, is_made_anew: bool
) -> list[_Reload]:
    """Advise a replay, a reset, both or neither: whichever work for this job.

    `is_made_anew` says that the table is gone, and that a plain copy would make it after a reset.
    """
    records = increments.where(connection, c.family_id == job.id, c.source_id.is_not(None))
    source_ids = {record.source_id for record in records}
    kinds = {sources.get(connection, id or 0).kind for id in source_ids}
    has_cursor = SourceKind.CURSOR in kinds
    loaded = [record for record in records if record.may_have_output]
    ids = [record.id for record in loaded]
    has_lost_rows = any(losses.by_reset(job, record) for record in loaded)
    leaves_rows_out = bool(records) and _has_rows_without_source(connection, job)
    and_drop = ", and drop from the job's output and its consumers' what it has lost"

    def reload(when: str, command: str, *, is_lossless: bool, is_reset: bool = False) -> _Reload:
        text = f"{when}: {advice.with_consumers(connection, command, ids, is_reset=is_reset)}"
        if leaves_rows_out:
            text += ". That does not bring back what runs and steps without a source have written"
        return _Reload(text=text, is_lossless=is_lossless)

    ways = []
    can_replay = not has_cursor
    if can_replay:
        create = "" if has_table else "Create the table. "
        replay = f"etlmanage replay {job.arguments} --all"
        if has_lost_rows and (job.clears_to_replay or consumers.has_followers(connection, ids)):
            when = f"{create}To load what the source still has{and_drop}"
            ways.append(reload(when, f"{replay} --allow-shrink", is_lossless=False))
        else:
            when = f"{create}If the source still has all the rows"
            ways.append(reload(when, replay, is_lossless=True))

    can_reset = (
        bool(kinds)
        and SourceKind.UNMARKED not in kinds
        and not backfills.warning_if_behind_mark(connection, records)
    )
    replay_is_enough = can_replay and has_table
    if can_reset and not replay_is_enough:
        when = "Start over"
        if is_made_anew:
            when = "Start over with a new table"
        elif can_replay:
            when = "If the script makes the table, start over"
        reset = f"etlmanage reset {job.arguments}"
        if has_lost_rows:
            when += and_drop
            reset += " --allow-shrink"
        else:
            when += ", if the source still has all the rows"
        is_lossless = not (has_lost_rows or has_cursor)
        ways.append(reload(when, reset, is_lossless=is_lossless, is_reset=True))
    return ways[::-1] if is_made_anew else ways  # the way without DDL first


def _has_rows_without_source(connection: Connection, job: JobRecord) -> bool:
    """Whether the job's runs or steps have left rows outside any source's increments."""
    conditions = (c.family_id == job.id, increments.NO_SOURCE, c.target_rows > 0, ~c.retracted)
    return bool(increments.page(connection, *conditions, after=0, size=1))
