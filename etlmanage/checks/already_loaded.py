"""`already_loaded`: a new source's input is in the job's tables already, under another name."""

from __future__ import annotations

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, select

from etlmanage.checks.common.base import Check
from etlmanage.checks.common.findings import Findings
from etlmanage.errors import LedgerMismatch, SourceError
from etlmanage.ledger import findings, increments, jobs, sources
from etlmanage.ledger.findings import Kind
from etlmanage.ledger.redo import backfills
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import tables
from etlmanage.model import encoding
from etlmanage.model.batches import batches
from etlmanage.model.records import JobRecord, SourceRecord, bound_text
from etlmanage.runtime.run import Run
from etlmanage.runtime.steps import partitions, stored
from etlmanage.sources.base import Source
from etlmanage.targets.base import TableName, Unreadable

log = logging.getLogger("etlmanage")

# A step's name has a key in quotes if that has spaces around it, or a tab or a line's end in it.
_SPACES = re.compile(r"\s|'|\\[nrt]")


class EarlierLoad(NamedTuple):
    """Another source that has loaded the same input, and a table that still has its rows."""

    job: JobRecord
    source: SourceRecord
    table: TableName


class Names(NamedTuple):
    """All that the ledger and the target know."""

    jobs: dict[str, list[str]]
    """The names of jobs and steps, by their `_plain` form."""
    work_items: dict[str, list[str]]
    only_in_target: dict[str, dict[str, list[int]]]
    """By the names of source and job, the increments of jobs that the ledger does not know."""


class AlreadyLoaded(Check):
    kind = Kind.ALREADY_LOADED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._undecided: dict[Source, list[EarlierLoad]] = {}
        """For each source that was looked at, the loads about which the run's end decides."""

    def before_loading(self, source: Source) -> None:
        record = source.record
        if record.has_loaded or source in self._undecided:
            return
        has_begun = self.ledger.read(increments.has_any, record, increments.c.attempts > 0)
        if has_begun and not self.ledger.read(backfills.waiting, record):
            source.change(self.run, has_loaded=True)
            return
        if not self.can_see_target:
            return
        loads = self._earlier_loads(source) if self.run.output.tables else []
        known = self.findings.get(self.finding(record))
        # Another source of this job is the new one's old name, unless this run goes on to use it.
        can_wait = not (known or has_begun) and all(load.job.id == record.job_id for load in loads)
        if not loads:
            self.findings.close(self.finding(record))
        elif can_wait:
            source.must_wait = True
        else:
            self._stop_unless_accepted(source, loads)
        self._undecided[source] = loads if can_wait else []

    def before_end(self, source: Source) -> None:
        loads = self._undecided.get(source)
        if not loads:
            return
        if all(self.run.uses_source(load.source.name) for load in loads):
            seen = self.finding(source.record, seen=_seen(loads))
            self.ledger.write_if_alive(findings.note_as_accepted, seen)
            log.warning(
                "The new source %r is no old one renamed, so the next run loads it.", source.name
            )
        else:
            self._stop_unless_accepted(source, loads)

    def with_success(self, connection: Connection) -> None:
        """A job that succeeds no longer asks for the source that an earlier run was stopped at."""
        self.close_earlier_stops(connection)

    # The look.

    def _earlier_loads(self, source: Source) -> list[EarlierLoad]:
        names, new, found = self._names(), source.record, []
        self._refuse_load_of_unknown_job(source, names)
        for job, other in self.ledger.read(self._other_sources, new, names):
            if other.reset and other.job_id == new.job_id:  # whatever its column or kind
                ids = self.ledger.read(increments.ids_of, other)
            else:
                ids = source.same_input(self.run, other) if other.kind is new.kind else []
            if ids and not self._is_used_beside(other) and (table := self._table_holding(ids)):
                found.append(EarlierLoad(job, other, table))
        return found

    def _refuse_load_of_unknown_job(self, source: Source, names: Names) -> None:
        """A job that was renamed just before the ledger was lost has its receipts as they were."""
        target = str(self.run.output.target.name)
        for job, ids in names.only_in_target.get(source.name, {}).items():
            # The ledger knows the ids of a job that has yet to relabel its receipts.
            is_known = self.ledger.read(increments.get, ids[-1])
            if not is_known and (table := self._table_holding(ids)):
                raise LedgerMismatch(
                    f"{table} has rows from a source {source.name!r} of the job {job}, "
                    "which this control database does not know. Nothing was loaded. First: "
                    + shlex.join(["etlmanage", "reconcile", job, "--target", target])
                )

    def _table_holding(self, ids: list[int]) -> TableName | None:
        output = self.run.output
        for table in output.tables:
            with suppress(Unreadable):
                if any(output.target.holder(table, some) for some in batches(ids, 10_000)):
                    return table
        return None

    def _other_sources(
        self, connection: Connection, new: SourceRecord, names: Names
    ) -> list[tuple[JobRecord, SourceRecord]]:
        """Those that may have loaded the same input, with their jobs."""
        j, s = tables.job.c, sources.c
        is_alike = (s.kind == new.kind.value) | s.reset.is_not(None)
        not_separate = self._not_separate_work(connection, names)
        found = sources.where(
            connection, s.job_id == j.id, s.id != new.id, sources.LIVE, is_alike, *not_separate
        )
        by_id = {
            job.id: job
            for some in batches({other.job_id for other in found})
            for job in jobs.where(connection, j.id.in_(some))
        }
        return [(by_id[other.job_id], other) for other in found]

    def _not_separate_work(
        self, connection: Connection, names: Names
    ) -> Iterator[ColumnElement[bool]]:
        """Conditions that rule out other work items, other partitions and the rest of this run."""
        job, j, i = self.ledger.job, tables.job.c, instances.c
        if job.work_item is not None:
            spellings = [job.work_item, *names.work_items.get(_plain(job.work_item), [])]
            yield j.work_item.is_(None) | j.work_item.in_(spellings)
        for step in stored.partitioned(connection, self.run.scope_id):
            if job.name.startswith(f"{step}/"):
                is_partition = j.name.startswith(f"{step}/", autoescape=True)
                yield ~is_partition | j.name.in_(self._spellings(connection, step, names))
        root_id = self.ledger.link.root_id
        has_run_beside = exists().where(i.job_id == j.id, i.id >= root_id, i.root_id == root_id)
        yield j.id.in_(self._enclosing()) | ~has_run_beside

    def _spellings(self, connection: Connection, step: str, names: Names) -> list[str]:
        """This partition's name, and those like it that are no other partitions of this run."""
        own = self.ledger.job.name
        alike = [name for name in names.jobs.get(_plain(own), []) if name != own]
        if alike:
            keys = map(encoding.decode, stored.partitions(connection, self.run.scope_id, step))
            listed = (f"{name}/" for name in partitions.names(step, keys))
            others = tuple(name for name in listed if not f"{own}/".startswith(name))
            alike = [name for name in alike if not f"{name}/".startswith(others)]
        return [own, *alike]

    def _enclosing(self) -> dict[int, Run]:
        """By job, this run and those around it."""
        found: dict[int, Run] = {}
        run: Run | None = self.run
        while run:
            found.setdefault(run.ledger.job.id, run)
            run = run.outer
        return found

    def _is_used_beside(self, other: SourceRecord) -> bool:
        run = self._enclosing().get(other.job_id)
        return bool(run and run.uses_source(other.name))

    def _names(self) -> Names:
        """That may read many receipts, so a run's steps share the answer within each process."""
        shared = self.run.spec.control.facts
        wanted = (self.ledger.link.root_guid, self.run.output.target.name)
        last: tuple[object, Names] | None = shared.get(self.kind)
        if last is None or last[0] != wanted:
            last = shared[self.kind] = wanted, self._read_names()
        return last[1]

    def _read_names(self) -> Names:
        j, target = tables.job.c, self.run.output.target
        query = select(j.name, j.work_item, jobs.SHOWN_NAME.label("shown"))
        known = self.ledger.read(lambda connection: connection.execute(query).all())
        only_in_target: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for job in sorted(target.families() - {row.shown for row in known}):
            for receipt in target.receipts_of(job):
                if receipt.label.source:
                    only_in_target[receipt.label.source.name][job].append(receipt.increment_id)
        return Names(
            jobs=_by_plain_form(row.name for row in known),
            work_items=_by_plain_form(row.work_item for row in known if row.work_item),
            only_in_target=only_in_target,
        )

    # The message.

    def _stop_unless_accepted(self, source: Source, loads: list[EarlierLoad]) -> None:
        load, job = loads[0], self.ledger.job
        message = (
            f"Source {load.source.name!r} of {load.job.label} has already loaded input of the new "
            f"source {source.name!r} into {load.table}, and those rows are still there."
        )
        move = self._if_same_work(source, load)
        if load.job.id != job.id and _plain(load.job.label) == _plain(job.label):
            message += f" The name {job.label} differs only in case or spaces."
            if job.owner_id is None:
                retire = f"etlmanage retire {job.arguments}"
                move = f"If that is a slip, spell it as before, and run: {retire}. {move}"
        if (load.source.row_filter or "") != (source.record.row_filter or ""):
            message += " Their where= differs, and nothing shows whether a row can meet both."
        separate = "give each a work_item, or" if job.work_item is None else "load both"
        seen = self.finding(
            source.record,
            seen=_seen(loads),
            message=message,
            move=f"{move} If they are separate work and share no row, "
            f"{separate}: {findings.accepting(job, source.name, kind=self.kind)}",
        )
        self.findings.stop(seen, SourceError)

    def _if_same_work(self, source: Source, load: EarlierLoad) -> str:
        job, other = self.ledger.job, load.job
        if added := self.ledger.read(backfills.waiting, source.record):
            ends: Any = [end for window in added for end in (window.start, window.end)]
            stretch = f"--from {bound_text(min(ends))} --to {bound_text(max(ends))} --cancel"
            return (
                f"To drop this backfill: etlmanage replay {job.with_source(source.name)} {stretch}."
            )
        if (other.owner_id is None) != (job.owner_id is None):
            return "A source cannot move between a job and a step with its ledger. Move it back."
        old_family = self.ledger.read(jobs.get, other.family_id)
        new_family = self.ledger.read(jobs.get, job.family_id)
        if old_family.name != new_family.name:
            rename = ["job", old_family.shown, new_family.shown]
        elif other.name != job.name:
            rename = ["job", other.shown, job.shown]
        elif other.work_item != job.work_item:
            rename = ["work-item", new_family.shown, other.work_item or "", job.work_item or ""]
        else:
            rename = ["source", job.shown, load.source.name, source.name]
        return f"If it was renamed: etlmanage rename {shlex.join(rename)}."


def _seen(loads: list[EarlierLoad]) -> str:
    return " ".join(str(load.source.id) for load in loads)


def _plain(name: str) -> str:
    """Without case and spaces."""
    return _SPACES.sub("", name).casefold()


def _by_plain_form(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in set(names):
        found[_plain(name)].append(name)
    return found
