"""`etlmanage reset`: having all of a source retracted, and starting it over."""

from __future__ import annotations

import json
from dataclasses import asdict

from sqlalchemy import Connection

from etlmanage.control.base import Base
from etlmanage.control.locks import keep_family_from_starting
from etlmanage.control.lookup import find_job, find_sources
from etlmanage.control.replays import mirrors, refusals
from etlmanage.control.replays.selection import increments_of
from etlmanage.control.replays.touched import Touched, find_consumers, jobs_of
from etlmanage.errors import NotFound, ReplayRefused, UsageError
from etlmanage.ledger import findings, jobs, requests, sources
from etlmanage.ledger.redo import consumers, losses
from etlmanage.model.records import Action, IncrementRecord, JobRecord, SourceKind, SourceRecord
from etlmanage.model.wording import counted
from etlmanage.runtime.resets import ResetOptions
from etlmanage.system import process


class ResetCommand(Base):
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

        def request_or_cancel(connection: Connection) -> Touched:
            job_record = find_job(connection, job, work_item)
            selected = find_sources(connection, job_record, source)
            if not dry_run:
                keep_family_from_starting(connection, job_record)
            if cancel:
                selected = _waiting_for_reset(job_record, selected)
            _refuse_unmarked(selected)
            mirrored = [source for source in selected if source.kind is SourceKind.MIRROR]
            mirrors.refuse(connection, mirrored, "reset")

            records = increments_of(connection, selected)
            to_retract = [record for record in records if record.may_have_output]
            if not cancel and not keep_rows:
                refusals.refuse_behind_mark(connection, records)
                refusals.require_clearing(connection, to_retract, Action.RETRACT)
            following = find_consumers(connection, to_retract, is_replay=False)
            owners = jobs_of(connection, [*to_retract, *following])

            refusal = None
            drops_rows = not keep_rows or bool(following)  # consumers clear theirs in any case
            if drops_rows and not cancel and not allow_shrink:
                refusal = _describe_loss(connection, selected, to_retract, owners)
            if not dry_run:
                if refusal:
                    raise ReplayRefused(refusal)
                options = asdict(ResetOptions(keep_rows=keep_rows, allow_shrink=allow_shrink))
                _store_request(connection, selected, None if cancel else options, reason)
            return Touched(
                selected=to_retract,
                consumers=following,
                jobs=owners,
                sources=selected,
                repeaters=_consumers_that_repeat(connection, job_record, selected),
                refusal=refusal,
            )

        return self._refresh_and_write(request_or_cancel, dry_run=dry_run)


def _waiting_for_reset(job: JobRecord, selected: list[SourceRecord]) -> list[SourceRecord]:
    waiting = [source for source in selected if source.reset]
    if not waiting:
        raise NotFound(f"No reset of {job.label} is waiting.")
    return waiting


def _refuse_unmarked(selected: list[SourceRecord]) -> None:
    for source in selected:
        if source.kind is SourceKind.UNMARKED:
            raise UsageError(
                f"Source {source.name!r} stamps its input rows, and they would keep their stamps. "
                "Replay its increments instead, or name another source with --source."
            )


def _describe_loss(
    connection: Connection,
    selected: list[SourceRecord],
    to_retract: list[IncrementRecord],
    owners: dict[int, JobRecord],
) -> str | None:
    """Say what the reset would drop for good, as far as the ledger knows. None if nothing."""
    advice = "If they may go, add --allow-shrink."
    rewound_findings = findings.where(
        connection,
        findings.c.kind == findings.Kind.SOURCE_REWOUND.value,
        findings.c.source_id.in_([source.id for source in selected]),
    )
    lost_rows = sum(losses.by_reset(owners[record.job_id], record) for record in to_retract)
    if lost_rows:
        return (
            f"The source has lost {counted(lost_rows, 'row')} since it was loaded, which this "
            f"reset would drop for good. {advice}"
        )
    if rewound_findings and to_retract:
        return (
            "The source went back, so it has lost rows that were loaded, which this reset would "
            f"drop for good. {advice}"
        )
    return None


def _store_request(
    connection: Connection,
    selected: list[SourceRecord],
    options: dict[str, bool] | None,
    reason: str | None,
) -> None:
    """Leave the reset's options with each source, for the next run. None cancels the reset."""
    stored = None if options is None else json.dumps(options)
    action = "cancel" if options is None else "reset"
    for source in selected:
        sources.change(connection, source.id, reset=stored)
        requests.add(
            connection, source.job_id, action, process.actor(), reason or f"Source {source.name}"
        )


def _consumers_that_repeat(
    connection: Connection, job: JobRecord, selected: list[SourceRecord]
) -> list[JobRecord]:
    """Find the consumers that do not follow a reset, and so take all input a second time."""
    upstream_names = {jobs.get(connection, source.job_id).name for source in selected}
    upstream_names.add(job.name)
    return [
        jobs.get(connection, consumer.job_id)
        for consumer in consumers.live_sources(connection)
        if consumer.upstream_job in upstream_names and consumer.ignores_replays
    ]
