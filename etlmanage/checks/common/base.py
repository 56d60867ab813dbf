"""What every check is: a kind of finding, and what it does at some moments of a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from sqlalchemy import Connection

from etlmanage.checks.common.findings import Findings
from etlmanage.ledger import findings
from etlmanage.ledger.findings import Finding, Kind
from etlmanage.model.records import IncrementRecord, SourceKind, SourceRecord
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source

if TYPE_CHECKING:  # a kind of source is imported only by a script that uses it
    from etlmanage.sources.upstream.source import Upstream
    from etlmanage.sources.windows.base import Windows
    from etlmanage.sources.windows.by_offset import OffsetWindows


class Check(Moments):
    """Looks for one kind of finding, at those of a run's moments that it overrides.

    Each run has its own checks, so a check may remember what it saw at an earlier moment.
    It passes what it sees to `findings`: `report` goes on, `stop` raises, `close` ends a finding.
    """

    kind: ClassVar[Kind]

    def __init__(self, run: Run, findings: Findings) -> None:
        self.run = run
        self.ledger = run.ledger
        self.findings = findings

    def finding(self, source: SourceRecord | None = None, **facts: Any) -> Finding:
        """Make a finding of this kind, about a source or else about the job."""
        if source is None:
            return Finding(kind=self.kind, job_id=self.ledger.job.id, **facts)
        return Finding(kind=self.kind, job_id=source.job_id, source_id=source.id, **facts)

    def about(self, record: IncrementRecord, **facts: Any) -> Finding:
        """Make a finding of this kind, about an increment."""
        return Finding(
            kind=self.kind,
            job_id=record.job_id,
            source_id=record.source_id,
            increment_id=record.id,
            **facts,
        )

    def close_earlier_findings(self, connection: Connection) -> None:
        """End the open findings of this kind that this run of the whole job has not met again."""
        job = self.ledger.job
        is_step = job.owner_id is not None
        if is_step or not self.ledger.has_findings:
            return
        findings.close(
            connection,
            findings.c.kind == self.kind.value,
            findings.c.accepted_at.is_(None),
            findings.c.family_id == job.id,
            findings.c.instance_id < self.ledger.id,
        )

    @property
    def can_see_target(self) -> bool:
        """Whether the target can be queried. A file cannot while this run is writing to it."""
        run = self.run
        is_writing_to_file = run.output.target.file and run.own and run.own.write.is_dirty()
        return bool(run.unit.target or not is_writing_to_file)


def is_windows(source: Source) -> TypeGuard[Windows]:
    return source.kind in (SourceKind.TIME, SourceKind.OFFSET)


def is_counted(source: Source) -> TypeGuard[Windows]:
    return is_windows(source) and source.is_counted


def is_offsets(source: Source) -> TypeGuard[OffsetWindows]:
    return source.kind is SourceKind.OFFSET


def is_upstream(source: Source) -> TypeGuard[Upstream]:
    return source.kind is SourceKind.UPSTREAM
