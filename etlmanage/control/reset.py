"""Starting a source over."""

from __future__ import annotations

import json
from dataclasses import replace

from sqlalchemy import Connection

from etlmanage import process
from etlmanage.control import queueing
from etlmanage.control.base import Base, find_job, find_sources, keep_from_starting
from etlmanage.control.queueing import Touched
from etlmanage.errors import NotFound, UsageError
from etlmanage.ledger import increments, jobs, renames, requests, sources
from etlmanage.records import Action, SourceKind


class Resets(Base):
    def reset(
        self,
        job: str,
        *,
        source: str | None = None,
        work_item: object = None,
        dry_run: bool = False,
        cancel: bool = False,
        keep_rows: bool = False,
        allow_shrink: bool = False,
        reason: str | None = None,
    ) -> Touched:
        """Have the next run retract all of a source, or of each, and begin anew at its `start`.

        The script may then give another column, kind or database. Consumers follow. That run
        refuses a `start` later than the first window, unless `allow_shrink`.
        """

        def work(connection: Connection) -> Touched:
            found = find_job(connection, job, work_item)
            chosen = find_sources(connection, found, source)
            if not dry_run:
                keep_from_starting(connection, jobs.get(connection, found.family_id))
            if cancel and not (chosen := [one for one in chosen if one.reset]):
                raise NotFound(f"No reset of {found.label} is waiting.")
            for one in (one for one in chosen if one.kind is SourceKind.UNMARKED):
                raise UsageError(
                    f"Source {one.name!r} stamps its input rows, and they would keep their stamps. "
                    "Replay its increments instead, or name another source with --source."
                )
            records = [one for each in chosen for one in increments.of_source(connection, each)]
            going = [one for one in records if one.may_have_output]
            if not cancel and not keep_rows:
                queueing.refuse_behind_mark(connection, records)
                queueing.require_clearing(connection, going, Action.RETRACT)
            order = {"keep_rows": keep_rows, "allow_shrink": allow_shrink}
            for one in [] if dry_run else chosen:
                sources.change(connection, one.id, reset=None if cancel else json.dumps(order))
                action, why = "cancel" if cancel else "reset", reason or f"Source {one.name}"
                requests.add(connection, one.job_id, action, process.actor(), why)
            names = {jobs.get(connection, one.job_id).name for one in chosen} | {found.name}
            takers = (one for one in renames.consumers(connection) if one.upstream_job in names)
            again = [jobs.get(connection, one.job_id) for one in takers if one.ignores_replays]
            return replace(queueing.touching(connection, going), sources=chosen, repeaters=again)

        self._see_deaths()
        return self._read(work) if dry_run else self._write(work)
