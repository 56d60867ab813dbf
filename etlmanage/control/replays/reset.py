"""Starting a source over."""

from __future__ import annotations

import json
from dataclasses import replace

from sqlalchemy import Connection

from etlmanage.control.base import Base, find_job, find_sources, keep_from_starting
from etlmanage.control.replays import queueing
from etlmanage.control.replays.queueing import Touched
from etlmanage.errors import NotFound, ReplayRefused, UsageError
from etlmanage.ledger import findings, increments, jobs, requests, sources
from etlmanage.ledger.redo import consumers, losses
from etlmanage.model.records import Action, SourceKind, SourceRecord
from etlmanage.model.wording import counted
from etlmanage.system import process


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

        The script may then give another column, kind or database. Consumers follow. Unless
        `allow_shrink`, this or that run raises ReplayRefused if the source has lost rows that were
        loaded, or if the script's `start` is later than the first window.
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
            touched, refusal = queueing.touching(connection, going), None
            if not (cancel or allow_shrink) and (touched.consumers or not keep_rows):
                refusal = _loss(connection, chosen, touched)
            if refusal and not dry_run:
                raise ReplayRefused(refusal)
            order = {"keep_rows": keep_rows, "allow_shrink": allow_shrink}
            for one in [] if dry_run else chosen:
                sources.change(connection, one.id, reset=None if cancel else json.dumps(order))
                action, why = "cancel" if cancel else "reset", reason or f"Source {one.name}"
                requests.add(connection, one.job_id, action, process.actor(), why)
            names = {jobs.get(connection, one.job_id).name for one in chosen} | {found.name}
            takers = (
                one for one in consumers.live_sources(connection) if one.upstream_job in names
            )
            again = [jobs.get(connection, one.job_id) for one in takers if one.ignores_replays]
            return replace(touched, sources=chosen, repeaters=again, refusal=refusal)

        self._see_deaths()
        return self._read(work) if dry_run else self._write(work)


def _loss(connection: Connection, chosen: list[SourceRecord], touched: Touched) -> str | None:
    """What the reset would drop for good, as far as the ledger knows."""
    f, way_on = findings.c, "If they may go, add --allow-shrink."
    went_back = findings.where(
        connection,
        f.kind == findings.Kind.SOURCE_REWOUND.value,
        f.source_id.in_([source.id for source in chosen]),
    )
    if rows := sum(losses.by_reset(touched.jobs[r.job_id], r) for r in touched.selected):
        return (
            f"The source has lost {counted(rows, 'row')} since they were loaded, which this reset "
            f"would drop for good. {way_on}"
        )
    if went_back and touched.selected:
        return (
            "The source went back, so it has lost rows that were loaded, which this reset would "
            f"drop for good. {way_on}"
        )
    return None
