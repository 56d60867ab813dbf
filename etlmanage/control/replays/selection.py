"""Which increments `--instance`, `--increment` or `--from` and `--to` select."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from etlmanage.control.base import (
    find_instance,
    find_job,
    find_source,
    find_sources,
    find_with_steps,
)
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import increments
from etlmanage.ledger.redo.backfills import Range
from etlmanage.ledger.runs import instances
from etlmanage.model import times
from etlmanage.model.limits import MAX_INTEGER, positive
from etlmanage.model.records import (
    Bound,
    IncrementRecord,
    IncrementStatus,
    SourceKind,
    SourceRecord,
    bound_text,
)
from etlmanage.model.wording import nearest
from etlmanage.secrets.masking import shown


@dataclass(frozen=True)
class Selector:
    job: str
    source: str | None
    work_item: object
    instance: int | None
    increment: int | Iterable[int] | None
    start: object
    end: object
    all: bool = False

    def __post_init__(self) -> None:
        given = self.increment
        many = isinstance(given, Iterable) and not isinstance(given, (str, bytes))
        listed: Any = given if many else () if given is None else (given,)
        ids = tuple(positive(id, "An increment's id") for id in listed)
        object.__setattr__(self, "increment", ids)
        if self.instance is not None:
            object.__setattr__(self, "instance", positive(self.instance, "An instance's id"))
        ranged = self.start is not None or self.end is not None
        if (self.instance is not None) + bool(ids) + ranged + bool(self.all) != 1:
            raise UsageError(
                "Select the increments in one way: --instance ID, --increment ID, --from X "
                "--to Y, or --all."
            )
        if ranged and (self.start is None or self.end is None):
            raise UsageError("A range needs both --from and --to. The end is exclusive.")

    @property
    def ids(self) -> tuple[int, ...]:
        assert isinstance(self.increment, tuple)
        return self.increment

    def range(self, connection: Connection) -> Range | None:
        if self.start is None:
            return None
        job = find_job(connection, self.job, self.work_item)
        source = find_source(connection, job, self.source)
        start: Any = bound_of(source, self.start, "--from")
        end: Any = bound_of(source, self.end, "--to")
        if start >= end:
            raise UsageError(
                f"The range from {bound_text(start)} to {bound_text(end)} is empty: --to is "
                "exclusive, and must lie after --from."
            )
        return Range(job, source, start, end)

    def select(self, connection: Connection) -> list[IncrementRecord]:
        """Oldest first. Ids may belong to the job or to its steps."""
        if chosen := self.range(connection):
            return increments.overlapping(connection, chosen.source.id, chosen.start, chosen.end)
        if self.all:
            return self._everything(connection)
        mine = {job.id for job in find_with_steps(connection, self.job, self.work_item)}
        if self.instance is None:
            ids = [id for id in self.ids if id <= MAX_INTEGER]
            found = {record.id: record for record in increments.by_ids(connection, ids)}
            for id in self.ids:
                if id not in found or found[id].job_id not in mine:
                    whose = (
                        f"It belongs to {found[id].job}"
                        if id in found
                        else f"etlmanage increments {self.job} lists them"
                    )
                    raise NotFound(f"{self.job} has no increment {id}. {whose}.")
            records = list(found.values())
        else:
            run = find_instance(connection, self.instance)
            if run.job_id not in mine:
                raise NotFound(f"Instance {run.id} is a run of {run.job}, not of {self.job}.")
            steps = [
                one.id for one in instances.descendants(connection, run.id) if one.job_id in mine
            ]
            records = increments.worked_on_by(connection, [run.id, *steps])
            if run.scope_id is None:  # with the steps that it skipped, as finished by earlier tries
                seen = {one.id for one in records}
                parts = increments.in_scope(connection, run.job_id, run.origin_id)
                records += [
                    one for one in parts if one.id not in seen and (one.instance_id or 0) < run.id
                ]
        narrowed = [
            one for one in records if self.source in (None, one.source, shown(one.source or ""))
        ]
        if records and not narrowed:
            names = sorted({one.source for one in records if one.source})
            raise NotFound(
                f"None of these increments is of a source {self.source!r}."
                + (nearest(str(self.source), names) or " Leave out --source.")
            )
        return sorted(narrowed, key=increments.age)

    def _everything(self, connection: Connection) -> list[IncrementRecord]:
        """All that have committed something. What was skipped or retracted stays so."""
        job = find_job(connection, self.job, self.work_item)
        if chosen := find_sources(connection, job, self.source, may_lack=True):
            records = [one for each in chosen for one in increments.of_source(connection, each)]
        else:
            records = increments.where(connection, increments.c.family_id == job.family_id)
        loaded = (one for one in records if one.is_open or one.status is IncrementStatus.DONE)
        return [one for one in loaded if one.generation or one.progress.is_checkpoint]


def bound_of(source: SourceRecord, value: Any, what: str) -> Bound:
    """A time without a zone is read in the source's."""
    if source.kind is SourceKind.OFFSET:
        return times.parse_offset(value, what)
    if source.kind is SourceKind.TIME:
        found: datetime = times.parse_moment(value, times.parse_zone(source.timezone), what)
        return found
    raise UsageError(
        f"Source {source.name!r} is made of {source.kind}, not of windows, so it has no ranges "
        "and no mark. Select its increments with --increment or --instance."
    )
