"""Which increments `--instance`, `--increment`, `--from` and `--to`, or `--all` select."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.lookup import (
    find_instance,
    find_job,
    find_source,
    find_sources,
    find_with_steps,
    selects_source,
)
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo.backfills import Range
from etlmanage.ledger.runs import instances
from etlmanage.model import times
from etlmanage.model.limits import MAX_INTEGER, checked_positive
from etlmanage.model.records import (
    Bound,
    IncrementRecord,
    IncrementStatus,
    SourceKind,
    SourceRecord,
    bound_text,
)
from etlmanage.model.wording import did_you_mean


class Selector:
    """An operator's choice among the increments of a job. It must be made in exactly one way."""

    def __init__(
        self,
        job: str,
        *,
        source: str | None,
        work_item: object,
        instance: int | None = None,
        increment: int | Iterable[int] | None = None,
        start: object = None,
        end: object = None,
        all: bool = False,
    ) -> None:
        self.job = job
        self.increment_ids = _checked_ids(increment)
        self.all = all
        self._source = source
        self._work_item = work_item
        self._instance_id = (
            None if instance is None else checked_positive(instance, "An instance's id")
        )
        self._start = start
        self._end = end
        has_range = start is not None or end is not None
        ways = [instance is not None, bool(self.increment_ids), has_range, bool(all)]
        if ways.count(True) != 1:
            raise UsageError(
                "Select the increments in one way: --instance ID, --increment ID, --from X "
                "--to Y, or --all."
            )
        if has_range and (start is None or end is None):
            raise UsageError("A range needs both --from and --to. The end is exclusive.")

    def range(self, connection: Connection) -> Range | None:
        """Return the range that `--from` and `--to` give. None if the choice is made otherwise."""
        if self._start is None:
            return None
        job = find_job(connection, self.job, self._work_item)
        source = find_source(connection, job, self._source)
        start: Any = parse_bound(source, self._start, "--from")
        end: Any = parse_bound(source, self._end, "--to")
        if start >= end:
            raise UsageError(
                f"The range from {bound_text(start)} to {bound_text(end)} is empty: --to is "
                "exclusive, and must lie after --from."
            )
        return Range(job=job, source=source, start=start, end=end)

    def select(self, connection: Connection) -> list[IncrementRecord]:
        """Read the selected increments, oldest first. Ids may belong to the job or to its steps."""
        if window_range := self.range(connection):
            return increments.overlapping(
                connection, window_range.source.id, window_range.start, window_range.end
            )
        if self.all:
            return self._select_all(connection)
        job_ids = {job.id for job in find_with_steps(connection, self.job, self._work_item)}
        if self._instance_id is None:
            records = self._select_by_ids(connection, job_ids)
        else:
            records = self._select_by_instance(connection, self._instance_id, job_ids)
        return sorted(self._narrow_to_source(records), key=increments.age)

    def _select_all(self, connection: Connection) -> list[IncrementRecord]:
        """Select all that have committed something. What was skipped or retracted stays so."""
        job = find_job(connection, self.job, self._work_item)
        if selected_sources := find_sources(connection, job, self._source, may_lack=True):
            records = increments_of(connection, selected_sources)
        else:
            records = increments.where(connection, increments.c.family_id == job.family_id)
        return [record for record in records if _has_committed(record)]

    def _select_by_ids(self, connection: Connection, job_ids: set[int]) -> list[IncrementRecord]:
        possible_ids = [id for id in self.increment_ids if id <= MAX_INTEGER]
        by_id = {record.id: record for record in increments.by_ids(connection, possible_ids)}
        for id in self.increment_ids:
            problem = f"{self.job} has no increment {id}."
            if id not in by_id:
                raise NotFound(f"{problem} etlmanage increments {self.job} lists them.")
            if by_id[id].job_id not in job_ids:
                raise NotFound(f"{problem} It belongs to {by_id[id].job}.")
        return list(by_id.values())

    def _select_by_instance(
        self, connection: Connection, instance_id: int, job_ids: set[int]
    ) -> list[IncrementRecord]:
        run = find_instance(connection, instance_id)
        if run.job_id not in job_ids:
            raise NotFound(f"Instance {run.id} is a run of {run.job}, not of {self.job}.")
        descendants = instances.descendants(connection, run.id)
        step_ids = [child.id for child in descendants if child.job_id in job_ids]
        worked_on = increments.worked_on_by(connection, [run.id, *step_ids])
        if run.scope_id is not None:
            return worked_on
        # A job's run also stands for the steps that it skipped, as finished by earlier tries.
        worked_on_ids = {record.id for record in worked_on}
        of_earlier_tries = [
            part
            for part in increments.in_scope(connection, run.job_id, run.origin_id)
            if part.id not in worked_on_ids and (part.instance_id or 0) < run.id
        ]
        return worked_on + of_earlier_tries

    def _narrow_to_source(self, records: list[IncrementRecord]) -> list[IncrementRecord]:
        of_source = [
            record for record in records if selects_source(self._source, record.source or "")
        ]
        if records and not of_source:
            names = sorted({record.source for record in records if record.source})
            hint = did_you_mean(str(self._source), names) or " Leave out --source."
            raise NotFound(f"None of these increments is of a source {self._source!r}.{hint}")
        return of_source


def increments_of(connection: Connection, sources: list[SourceRecord]) -> list[IncrementRecord]:
    return [record for source in sources for record in increments.of_source(connection, source)]


def parse_bound(source: SourceRecord, value: Any, what: str) -> Bound:
    """Parse an offset or a time, as the source has. A time without a zone is in the source's."""
    if source.kind is SourceKind.OFFSET:
        return times.parse_offset(value, what)
    if source.kind is SourceKind.TIME:
        return times.parse_moment(value, times.parse_zone(source.timezone), what)
    raise UsageError(
        f"Source {source.name!r} is made of {source.kind}, not of windows, so it has no ranges "
        "and no mark. Select its increments with --increment or --instance."
    )


def _checked_ids(given: int | Iterable[int] | None) -> list[int]:
    """Turn no id, one id or several into a list. A text counts as one id, and is refused."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, (str, bytes)):
        return [checked_positive(id, "An increment's id") for id in given]
    return [checked_positive(given, "An increment's id")]


def _has_committed(record: IncrementRecord) -> bool:
    """Whether it has finished or made a checkpoint, and is now done or open."""
    is_done_or_open = record.is_open or record.status is IncrementStatus.DONE
    return is_done_or_open and (record.generation > 0 or record.progress.is_checkpoint)
