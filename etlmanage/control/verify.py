"""`etlmanage verify`: asking a job's next run to count its rows, and reading what it found."""

from __future__ import annotations

import json
from datetime import datetime

from sqlalchemy import Connection

from etlmanage.control.accept import open_findings
from etlmanage.control.base import Base
from etlmanage.control.lookup import (
    find_job,
    find_source,
    find_sources,
    find_with_steps,
    sources_of,
)
from etlmanage.control.replays.selection import Selector
from etlmanage.db.id_lists import among
from etlmanage.errors import NotFound
from etlmanage.ledger import ids, increments, jobs, requests, sources
from etlmanage.ledger.schema import views
from etlmanage.model.frozen import frozen
from etlmanage.model.records import Cause, JobRecord, SourceKind, SourceRecord, bound_text
from etlmanage.monitor import reports
from etlmanage.monitor.reports import Row
from etlmanage.secrets.masking import shown
from etlmanage.system import process


@frozen
class Verified:
    """What the runs since a `verify` have found."""

    increments: list[Row]
    """Rows of `etl_increments`."""
    findings: list[Row]
    """Rows of `etl_findings`: all that are open for the job."""
    waiting: list[str]
    """The sources that no run has checked yet, and late rows that none has loaded."""
    mirrors: list[str]
    """The sources that are mirrors, whose values are compared too."""


@frozen
class _Scope:
    """What one `verify` is to count."""

    job: JobRecord
    family: JobRecord
    """The job itself or, for a step, the job that it belongs to."""
    sources: list[SourceRecord]
    bounds: list[str]
    """The start and the end of a range. Empty for all increments."""
    includes_runs: bool
    """Whether it also counts the increments that runs and steps are themselves."""


class VerifyCommand(Base):
    def verify(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        start: object = None,
        end: object = None,
        cancel: bool = False,
    ) -> datetime:
        """Have the next run count each finished increment's rows in the source and the target.

        In a mirror it compares their values. `start` and `end` narrow it to the windows in that
        range. `cancel` withdraws a request that is waiting. Returns the time of the request, for
        `verified`.
        """

        def request_or_cancel(connection: Connection) -> datetime:
            scope = _find_scope(
                connection, job, source=source, work_item=work_item, start=start, end=end
            )
            if cancel:
                _cancel(connection, scope)
            else:
                _request(connection, scope)
            return ids.clock(connection)

        return self._write(request_or_cancel)

    def verified(self, job: str, since: datetime, *, work_item: object = None) -> Verified:
        """The increments of a job and its steps that were verified since then."""
        view = views.increments

        def read_results(connection: Connection) -> Verified:
            jobs_and_steps = find_with_steps(connection, job, work_item)
            of_jobs = reports.of_jobs(view, [member.id for member in jobs_and_steps])
            is_verified = view.c.verified_at >= since
            return Verified(
                increments=reports.rows(connection, view, of_jobs, is_verified, order=[view.c.id]),
                findings=open_findings(connection, job, work_item),
                waiting=_still_waiting(connection, jobs_and_steps),
                mirrors=[
                    source.name
                    for source in sources_of(connection, jobs_and_steps)
                    if source.kind is SourceKind.MIRROR
                ],
            )

        return self._read(read_results)


def _find_scope(
    connection: Connection,
    name: str,
    *,
    source: str | None,
    work_item: object,
    start: object,
    end: object,
) -> _Scope:
    job = find_job(connection, name, work_item)
    has_range = start is not None or end is not None
    if has_range:
        selector = Selector(name, source=source, work_item=work_item, start=start, end=end)
        window_range = selector.range(connection)
        assert window_range
        bounds = [bound_text(window_range.start), bound_text(window_range.end)]
        selected = [find_source(connection, job, source)]
    else:
        bounds = []
        selected = find_sources(connection, job, source, may_lack=True)
    return _Scope(
        job=job,
        family=jobs.get(connection, job.family_id),
        sources=selected,
        bounds=bounds,
        includes_runs=not has_range and not source,
    )


def _request(connection: Connection, scope: _Scope) -> None:
    if scope.includes_runs:
        jobs.change(connection, scope.family.id, verify=True, verify_begun=False)
    for source in scope.sources:
        sources.change(connection, source.id, verify=json.dumps(scope.bounds), verify_begun=False)
    range_text = " to ".join(scope.bounds) or None
    requests.add(connection, scope.job.id, "verify", process.actor(), range_text)


def _cancel(connection: Connection, scope: _Scope) -> None:
    waits_for_runs = scope.includes_runs and scope.family.verify
    waits_for_sources = any(source.verify for source in scope.sources)
    if not (waits_for_runs or waits_for_sources):
        raise NotFound(f"No verify of {scope.job.label} is waiting.")
    if scope.includes_runs:
        jobs.change(connection, scope.family.id, verify=False, verify_begun=False)
    for source in scope.sources:
        sources.change(connection, source.id, verify=None, verify_begun=False)
    requests.add(connection, scope.job.id, "cancel", process.actor(), "verify")


def _still_waiting(connection: Connection, jobs_and_steps: list[JobRecord]) -> list[str]:
    """Name the sources and jobs that no run has verified yet, and late rows yet to be loaded."""
    known_sources = sources_of(connection, jobs_and_steps)
    with_late_rows = increments.where(
        connection,
        among(increments.c.family_id, {job.family_id for job in jobs_and_steps}),
        increments.OPEN,
        increments.c.cause.in_([Cause.MEND.value, Cause.GROWN.value]),
    )
    waiting = [shown(source.name) for source in known_sources if source.verify]
    waiting += [job.label for job in jobs_and_steps if job.verify]
    waiting += [f"the late rows of {window.label}" for window in with_late_rows]
    return waiting
