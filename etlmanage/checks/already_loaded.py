"""`already_loaded`: a new source's input is in the job's tables already, under another name."""

from __future__ import annotations

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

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
from etlmanage.model.frozen import frozen
from etlmanage.model.masks import without_numbers
from etlmanage.model.records import JobRecord, SourceRecord, bound_text
from etlmanage.runtime.run import Run
from etlmanage.runtime.steps import partitions, stored
from etlmanage.secrets.masking import shown
from etlmanage.sources.base import Source
from etlmanage.targets.base import Unreadable
from etlmanage.targets.table_names import TableName

log = logging.getLogger("etlmanage")

# A step's name has a key in quotes if that has spaces around it, or a tab or a line's end in it.
_SPACES = re.compile(r"\s|'|\\[nrt]")


@frozen
class EarlierLoad:
    """Another source that has loaded the same input, and a table that still has its rows."""

    job: JobRecord
    source: SourceRecord
    table: TableName | None
    """None if the job declares no tables, so that nothing shows where the rows are."""


@frozen
class Names:
    """All names that the ledger and the target know."""

    jobs: dict[str, list[str]]
    """The names of jobs and steps, by each of their `_plain_forms`."""
    work_items: dict[str, list[str]]
    """The work items, by their `_plain` form."""
    only_in_target: dict[str, dict[str, list[int]]]
    """By the names of source and job, the increments of jobs that the ledger does not know."""


class AlreadyLoaded(Check):
    kind = Kind.ALREADY_LOADED

    def __init__(self, run: Run, findings: Findings) -> None:
        super().__init__(run, findings)
        self._undecided: dict[Source, list[EarlierLoad]] = {}
        """For each source that was checked, the loads about which the run's end decides."""

    def before_loading(self, source: Source) -> None:
        """Stop a new source, or have it wait, if its input has been loaded before."""
        record = source.record
        if record.has_loaded or source in self._undecided:
            return
        has_begun = self.ledger.read(increments.has_any, record, increments.c.attempts > 0)
        if has_begun and not self.ledger.read(backfills.waiting, record):
            source.change(self.run, has_loaded=True)
            return
        if not self.can_see_target:
            return
        if self.run.output.tables:
            loads = self._earlier_loads(source)
        else:
            loads = self._loads_under_other_password(source)
        known = self.findings.get(self.finding(record))
        # Another source of this job is the new one's old name, unless this run goes on to use it.
        are_all_of_this_job = all(load.job.id == record.job_id for load in loads)
        can_wait = are_all_of_this_job and not known and not has_begun
        if not loads:
            self.findings.close(self.finding(record))
        elif can_wait:
            source.must_wait = True
        else:
            self._stop_unless_accepted(source, loads)
        self._undecided[source] = loads if can_wait else []

    def before_end(self, source: Source) -> None:
        """Decide about a source that has waited: it is new if the run has used the others too."""
        loads = self._undecided.get(source)
        if not loads:
            return
        if all(self.run.uses_source(load.source.name) for load in loads):
            finding = self.finding(source.record, seen=_source_ids_text(loads))
            self.ledger.write_if_alive(findings.note_as_accepted, finding)
            log.warning(
                "The new source %r is no old one renamed, so the next run loads it.", source.name
            )
        else:
            self._stop_unless_accepted(source, loads)

    def with_success(self, connection: Connection) -> None:
        # A job that succeeds no longer asks for the source that an earlier run was stopped at.
        self.close_earlier_findings(connection)

    # The search for earlier loads.

    def _earlier_loads(self, source: Source) -> list[EarlierLoad]:
        names = self._names()
        self._refuse_load_of_unknown_job(source, names)
        loads = []
        for job, other in self.ledger.read(self._other_sources, source.record, names):
            ids = self._ids_with_same_input(source, other)
            if not ids or self._is_used_in_this_run(other):
                continue
            if table := self._table_holding(ids):
                loads.append(EarlierLoad(job=job, source=other, table=table))
        return loads

    def _loads_under_other_password(self, source: Source) -> list[EarlierLoad]:
        """Without tables to look into, only a name that is the same but for a secret is suspect."""
        own_job = self.ledger.job
        if own_job.shown_name is None:
            return []
        return [
            EarlierLoad(job=job, source=other, table=None)
            for job, other in self.ledger.read(self._other_sources, source.record, self._names())
            if _differs_in_secret(job, own_job) and self._ids_with_same_input(source, other)
        ]

    def _ids_with_same_input(self, source: Source, other: SourceRecord) -> list[int]:
        """The other source's increments that have loaded input of the new source."""
        if other.reset and other.job_id == source.record.job_id:  # whatever its column or kind
            return self.ledger.read(increments.ids_of, other)
        if other.kind is source.record.kind:
            return source.same_input(self.run, other)
        return []

    def _refuse_load_of_unknown_job(self, source: Source, names: Names) -> None:
        """Raise if a job that only the receipts know has loaded a source of this name.

        A job that was renamed just before the ledger was lost has its receipts as they were.
        """
        target = str(self.run.output.target.name)
        for job, ids in names.only_in_target.get(source.name, {}).items():
            # The ledger knows the ids of a job that has yet to relabel its receipts.
            if self.ledger.read(increments.get, ids[-1]):
                continue
            if table := self._table_holding(ids):
                raise LedgerMismatch(
                    f"{table} has rows from a source {source.name!r} of the job {job}, "
                    "which this control database does not know. Nothing was loaded. First: "
                    + shlex.join(["etlmanage", "reconcile", job, "--target", target])
                )

    def _table_holding(self, ids: list[int]) -> TableName | None:
        """The first of the job's tables that has rows of any of these increments."""
        output = self.run.output
        for table in output.tables:
            with suppress(Unreadable):
                if any(output.target.find_holder(table, batch) for batch in batches(ids, 10_000)):
                    return table
        return None

    def _other_sources(
        self, connection: Connection, new: SourceRecord, names: Names
    ) -> list[tuple[JobRecord, SourceRecord]]:
        """The sources that may have loaded the same input, each with its job."""
        job = tables.job.c
        source = sources.c
        is_alike = (source.kind == new.kind.value) | source.reset.is_not(None)
        others = sources.where(
            connection,
            source.job_id == job.id,
            source.id != new.id,
            sources.LIVE,
            is_alike,
            *self._not_separate_work(connection, names),
        )
        job_by_id = {}
        for job_ids in batches({other.job_id for other in others}):
            for record in jobs.where(connection, job.id.in_(job_ids)):
                job_by_id[record.id] = record
        return [(job_by_id[other.job_id], other) for other in others]

    def _not_separate_work(self, connection: Connection, names: Names) -> list[ColumnElement[bool]]:
        """Conditions that rule out other work items, other partitions and the rest of this run."""
        own_job = self.ledger.job
        job = tables.job.c
        instance = instances.c
        conditions: list[ColumnElement[bool]] = []
        if own_job.work_item is not None:
            alike = names.work_items.get(_plain(own_job.work_item), [])
            conditions.append(
                job.work_item.is_(None) | job.work_item.in_([own_job.work_item, *alike])
            )
        for step in stored.partitioned_steps(connection, self.run.scope_id):
            if own_job.name.startswith(f"{step}/"):
                is_partition = job.name.startswith(f"{step}/", autoescape=True)
                spellings = self._partition_spellings(connection, step, names)
                conditions.append(~is_partition | job.name.in_(spellings))
        root_id = self.ledger.link.root_id
        is_part_of_this_run = exists().where(
            instance.job_id == job.id, instance.id >= root_id, instance.root_id == root_id
        )
        conditions.append(job.id.in_(self._enclosing_runs()) | ~is_part_of_this_run)
        return conditions

    def _partition_spellings(self, connection: Connection, step: str, names: Names) -> list[str]:
        """This partition's name, and those like it that are no other partitions of this run."""
        own_name = self.ledger.job.name
        own_forms = _plain_forms(own_name, self.ledger.job.shown_name)
        alike = {name for form in own_forms for name in names.jobs.get(form, [])} - {own_name}
        if not alike:
            return [own_name]
        keys = map(encoding.decode, stored.partition_keys(connection, self.run.scope_id, step))
        other_partitions = [
            partition
            for partition in partitions.keys_by_step_name(step, keys)
            if not _is_within(own_name, partition)
        ]
        misspellings = [
            name
            for name in alike
            if not any(_is_within(name, partition) for partition in other_partitions)
        ]
        return [own_name, *misspellings]

    def _enclosing_runs(self) -> dict[int, Run]:
        """This run and those around it, by the id of their job."""
        by_job_id: dict[int, Run] = {}
        run: Run | None = self.run
        while run:
            by_job_id.setdefault(run.ledger.job.id, run)
            run = run.outer
        return by_job_id

    def _is_used_in_this_run(self, other: SourceRecord) -> bool:
        run = self._enclosing_runs().get(other.job_id)
        return bool(run and run.uses_source(other.name))

    def _names(self) -> Names:
        """All known names. That may read many receipts, so a run's steps in a process share it."""
        cache = self.run.spec.control.facts
        key = (self.ledger.link.root_guid, self.run.output.target.name)
        cached: tuple[object, Names] | None = cache.get(self.kind)
        if cached is not None:
            cached_key, names = cached
            if cached_key == key:
                return names
        names = self._read_names()
        cache[self.kind] = (key, names)
        return names

    def _read_names(self) -> Names:
        target = self.run.output.target
        query = select(jobs.c.name, jobs.c.work_item, jobs.c.shown_name)
        rows = self.ledger.read(lambda connection: connection.execute(query).all())
        by_plain_form = defaultdict(list)
        for name, shown_name in {(row.name, row.shown_name) for row in rows}:
            for form in _plain_forms(name, shown_name):
                by_plain_form[form].append(name)
        unknown_jobs = target.families() - {row.name for row in rows}
        only_in_target: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for job in sorted(unknown_jobs):
            for receipt in target.receipts_of(job):
                if receipt.label.source:
                    only_in_target[receipt.label.source.name][job].append(receipt.increment_id)
        return Names(
            jobs=by_plain_form,
            work_items=_by_plain_form(row.work_item for row in rows if row.work_item),
            only_in_target=only_in_target,
        )

    # The message.

    def _stop_unless_accepted(self, source: Source, loads: list[EarlierLoad]) -> None:
        load = loads[0]
        job = self.ledger.job
        message = (
            f"Source {load.source.name!r} of {load.job.label} has already loaded input of the new "
            f"source {source.name!r}"
        )
        message += f" into {load.table}, and those rows are still there." if load.table else "."
        move = self._advice_if_same_work(source, load)
        if load.job.id != job.id and _plain(load.job.label) == _plain(job.label):
            message += f" The name {job.label} differs only in case or spaces."
            if job.owner_id is None:
                retire = f"etlmanage retire {job.arguments}"
                move = f"If that is a slip, spell it as before, and run: {retire}. {move}"
        elif _differs_in_secret(load.job, job):
            message += f" The name {job.label} differs only in a password or the like."
        if (load.source.row_filter or "") != (source.record.row_filter or ""):
            message += " Their where= differs, and nothing shows whether a row can meet both."
        separate = "give each a work_item, or" if job.work_item is None else "load both"
        finding = self.finding(
            source.record,
            seen=_source_ids_text(loads),
            message=message,
            move=f"{move} If they are separate work and share no row, "
            f"{separate}: {findings.accept_command(job, source.name, kind=self.kind)}",
        )
        self.findings.stop(finding, SourceError)

    def _advice_if_same_work(self, source: Source, load: EarlierLoad) -> str:
        """What to do if the two sources are one: drop a backfill, move it back, or rename it."""
        job = self.ledger.job
        other = load.job
        if backfill := self.ledger.read(backfills.waiting, source.record):
            bounds: list[Any] = [
                bound for window in backfill for bound in (window.start, window.end)
            ]
            options = f"--from {bound_text(min(bounds))} --to {bound_text(max(bounds))} --cancel"
            arguments = job.arguments_with_source(source.name)
            return f"To drop this backfill: etlmanage replay {arguments} {options}."
        was_step = other.owner_id is not None
        is_step = job.owner_id is not None
        if was_step != is_step:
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


def _source_ids_text(loads: list[EarlierLoad]) -> str:
    """What the finding has seen, so that an `accept` covers just these sources."""
    return " ".join(str(load.source.id) for load in loads)


def _is_within(name: str, step: str) -> bool:
    """Whether it names that step, or one inside it."""
    return name == step or name.startswith(f"{step}/")


def _plain(name: str) -> str:
    """The name without case and spaces."""
    return _SPACES.sub("", name).casefold()


def _plain_forms(name: str, shown_name: str | None) -> set[str]:
    """The forms of a job's or step's name that stay the same when a password in it is renewed."""
    if shown_name is None:
        return {_plain(name)}
    # `reconcile` has only the whole name to mask, where a run masks each of its parts.
    return {_plain(without_numbers(shown_name)), _plain(shown(name))}


def _differs_in_secret(job: JobRecord, other: JobRecord) -> bool:
    if job.shown_name is None or job.name == other.name:
        return False
    forms = _plain_forms(job.name, job.shown_name)
    return not forms.isdisjoint(_plain_forms(other.name, other.shown_name))


def _by_plain_form(names: Iterable[str]) -> dict[str, list[str]]:
    by_plain_form = defaultdict(list)
    for name in set(names):
        by_plain_form[_plain(name)].append(name)
    return by_plain_form
