"""Accepting findings, and asking for an audit."""

from __future__ import annotations

import json
from datetime import datetime

from sqlalchemy import Connection

from etlmanage.control.base import Base, find_job, find_source, find_sources, find_with_steps
from etlmanage.control.replays.selection import Selector
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import findings, ids, increments, jobs, requests, sources
from etlmanage.ledger.rows import among
from etlmanage.ledger.schema import views
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import checked_reason
from etlmanage.model.records import Cause, bound_text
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


class Findings(Base):
    def findings(self, job: str | None = None, *, work_item: object = None) -> list[Row]:
        """Rows of `etl_findings`, of a job with its steps or of all."""
        return self._read(_open, job, work_item)

    def accept(
        self,
        job: str | None = None,
        *,
        reason: str,
        source: str | None = None,
        work_item: object = None,
        kind: str | None = None,
        all: bool = False,
    ) -> list[Row]:
        """Say that the open findings of a job, or `all`, are right. Returns them.

        What the run saw becomes the baseline, and a further change is a new finding. `kind`, such
        as "volume", leaves the findings of other kinds open.
        """
        if (job is None) != bool(all) or (all and (source, work_item) != (None, None)):
            raise UsageError("Name a job, or pass --all alone for the findings of every job.")
        checked_reason(reason, "Accepting")

        def work(connection: Connection) -> list[Row]:
            if job is not None:
                find_job(connection, job, work_item)
            found = _open(connection, job, work_item)
            found = [one for one in found if source is None or one["source"] == shown(source)]
            found = [row for row in found if kind in (None, row["kind"])]
            if not found:
                raise NotFound("No such finding is open. etlmanage check lists those that are.")
            for one in found:
                findings.accept(connection, [one["id"]])
                why, about = f"{one['kind']}: {reason}", [one["increment_id"]]
                by = process.actor()
                requests.add(connection, one["job_id"], "accept", by, why, increment_ids=about)
            return found

        return self._write(work)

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

        `start` and `end` narrow it to the windows in that range. `cancel` withdraws a request that
        is waiting. Returns the time of the request, for `verified`.
        """
        is_ranged = start is not None or end is not None

        def work(connection: Connection) -> datetime:
            found, bounds = find_job(connection, job, work_item), []
            if is_ranged:
                chosen = Selector(job, source, work_item, None, None, start, end).range(connection)
                assert chosen
                bounds = [bound_text(chosen.start), bound_text(chosen.end)]
                asked = [find_source(connection, found, source)]
            else:
                asked = find_sources(connection, found, source, may_lack=True)
            family, has_runs = jobs.get(connection, found.family_id), not is_ranged and not source
            if cancel and not (has_runs and family.verify) and not any(s.verify for s in asked):
                raise NotFound(f"No verify of {found.label} is waiting.")
            if has_runs:  # also the increments that runs and steps are themselves
                jobs.change(connection, family.id, verify=not cancel, verify_begun=False)
            request = None if cancel else json.dumps(bounds)
            for one in asked:
                sources.change(connection, one.id, verify=request, verify_begun=False)
            action, what = "cancel" if cancel else "verify", " to ".join(bounds) or None
            requests.add(
                connection, found.id, action, process.actor(), "verify" if cancel else what
            )
            return ids.clock(connection)

        return self._write(work)

    def verified(self, job: str, since: datetime, *, work_item: object = None) -> Verified:
        """The increments of a job and its steps that were verified since then."""

        def work(connection: Connection) -> Verified:
            mine, view = find_with_steps(connection, job, work_item), views.increments
            checked = (reports.of_jobs(view, [one.id for one in mine]), view.c.verified_at >= since)
            known = (one for each in mine for one in sources.of_job(connection, each.id))
            i = increments.c
            families = among(i.family_id, {one.family_id for one in mine})
            late = (families, increments.OPEN, i.cause.in_([Cause.MEND.value, Cause.GROWN.value]))
            return Verified(
                increments=reports.rows(connection, view, *checked, order=[view.c.id]),
                findings=_open(connection, job, work_item),
                waiting=[shown(one.name) for one in known if one.verify]
                + [one.label for one in mine if one.verify]
                + [f"the late rows of {one.label}" for one in increments.where(connection, *late)],
            )

        return self._read(work)


def _open(connection: Connection, job: str | None, work_item: object) -> list[Row]:
    view, wanted = views.findings, []
    if job is not None:
        mine = find_with_steps(connection, job, work_item)
        wanted = [reports.of_jobs(view, [one.id for one in mine])]
    return reports.rows(connection, view, *wanted, order=[view.c.id])
