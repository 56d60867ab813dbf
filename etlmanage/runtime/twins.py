"""A source's first run: has another ledger loaded the same input into the same tables?"""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection

from etlmanage.errors import SourceError
from etlmanage.ledger import findings, instances, jobs, sources, steps, tables
from etlmanage.ledger.findings import Finding, Kind
from etlmanage.ledger.rows import batches
from etlmanage.records import JobRecord, SourceRecord
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source
from etlmanage.targets.base import TableName, Unreadable

log = logging.getLogger("etlmanage")

Twin = tuple[JobRecord, SourceRecord, TableName]


class Twins:
    """Making one raises SourceError, or finds that the source must wait for the run's end."""

    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        mine = source.record
        self._about = Finding(kind=Kind.ALREADY_LOADED, job_id=mine.job_id, source_id=mine.id)
        self._found = list(self._look()) if run.output.tables else []
        known = run.findings.get(self._about)
        if not self._found:
            run.findings.close(self._about)
        elif known and known.accepted_at and known.seen == self._seen:
            self._found = []
        elif known or any(job.id != mine.job_id for job, _, _ in self._found):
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
        run, target = self._run, self._run.output.target
        for job, other in run.ledger.read(self._others):
            ids = self._source.same_input(run, other)
            if ids and not self._is_used_beside(job, other):
                for table in run.output.tables:
                    with suppress(Unreadable):
                        if any(target.holder(table, some) for some in batches(ids, 10_000)):
                            yield job, other, table
                            break

    def _others(self, connection: Connection) -> list[tuple[JobRecord, SourceRecord]]:
        """Without those that are separate work by their names."""
        me, mine, j = self._run.ledger.job, self._source.record, tables.job.c
        alike: list[ColumnElement[bool]] = [
            j.work_item.is_(None) | (j.work_item == me.work_item)
        ] * (me.work_item is not None)
        for name in steps.partitioned(connection, self._run.scope_id):
            if me.name.startswith(f"{name}/"):
                is_sibling = j.name.startswith(f"{name}/", autoescape=True) & (j.id != me.id)
                alike.append(~is_sibling)
        same_kind = (sources.c.kind == mine.kind.value, sources.c.id != mine.id, sources.LIVE)
        found = sources.where(connection, sources.c.job_id == j.id, *same_kind, *alike)
        owners = (
            jobs.where(connection, j.id.in_(some))
            for some in batches({one.job_id for one in found})
        )
        by_id = {job.id: job for some in owners for job in some}
        return [(by_id[one.job_id], one) for one in found]

    def _is_used_beside(self, job: JobRecord, other: SourceRecord) -> bool:
        me, i = self._run.ledger, instances.c
        if job.id == me.job.id:
            return self._run.uses_source(other.name)
        together = (i.job_id == job.id, i.id >= me.link.root_id, i.root_id == me.link.root_id)
        return bool(me.read(instances.where, *together, limit=1))

    def _stop(self) -> None:
        (job, other, table), me, name = self._found[0], self._run.ledger.job, self._source.name
        if job.name != me.name:
            rename = ["job", job.shown, me.shown]
        elif job.work_item != me.work_item:
            rename = ["work-item", me.shown, job.work_item or "", me.work_item or ""]
        else:
            rename = ["source", me.shown, other.name, name]
        seen = replace(
            self._about,
            seen=self._seen,
            message=f"Source {other.name!r} of {job.label} has already loaded input of the new "
            f"source {name!r} into {table}, and those rows are still there.",
            move=f"If it was renamed: etlmanage rename {shlex.join(rename)}. If they are separate "
            f"work, give each a work_item, or: {findings.accepting(me, name)}",
        )
        self._run.findings.stop(seen, SourceError)
        self._found = []
