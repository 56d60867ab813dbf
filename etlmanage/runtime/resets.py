"""Carrying out `etlmanage reset`: retract all of a source, and retire it."""

from __future__ import annotations

import json

from sqlalchemy import Connection

from etlmanage.errors import AlreadyRunning, ReplayRefused, UsageError
from etlmanage.ledger import findings, increments, sources
from etlmanage.ledger.redo import consumers, losses, replays
from etlmanage.ledger.renames import rename_source
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_NAME
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    RedoRequest,
    SourceRecord,
    bound_text,
)
from etlmanage.model.wording import counted
from etlmanage.runtime import relabelling
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source


@frozen
class ResetOptions:
    """What a reset was asked to do. The source's row holds this as JSON until it is done."""

    keep_rows: bool
    allow_shrink: bool

    @classmethod
    def parse(cls, text: str) -> ResetOptions:
        stored = json.loads(text)
        return cls(keep_rows=stored["keep_rows"], allow_shrink=stored["allow_shrink"])


def carry_out(run: Run, source: Source, old: SourceRecord) -> None:
    """Carry out the reset that waits for `old`. Each part may be done again after a kill."""
    assert old.reset
    options = ResetOptions.parse(old.reset)
    ledger = run.ledger
    _refuse_if_atomic(run, old)
    records = ledger.read(increments.of_source, old)
    if not options.allow_shrink:
        _refuse_loss(run, source, old, records, keep_rows=options.keep_rows)
    request = RedoRequest(
        action=Action.RETRACT,
        cause=Cause.RESET,
        reason="Its source was reset.",
        allow_shrink=True,
        keep_rows=options.keep_rows,
    )
    for record in reversed(records):  # the newest first, since their rows may refer to older ones
        if record.may_have_output or record.is_open:
            run.free_target("a reset")
            ledger.write_if_alive(replays.queue, [record], request, f"instance {ledger.id}")
            run.retract(old, record)
    for record in ledger.read(increments.of_source, old):
        if record.status is not IncrementStatus.SKIPPED:
            raise AlreadyRunning(
                f"Instance {record.instance_id} is at work on the reset of {old.name!r}. Run again "
                "when it has ended."
            )
    ledger.write_if_alive(set_aside, old, ledger.id)
    relabelling.relabel(ledger, run.output.target, ledger.job.family_id, run.lock_wait())


def _refuse_loss(
    run: Run, source: Source, old: SourceRecord, records: list[IncrementRecord], *, keep_rows: bool
) -> None:
    """Raise ReplayRefused if the source cannot give again all that the reset would clear."""
    job = run.ledger.job
    loaded = [record for record in records if record.may_have_output]
    starts = [record.start for record in loaded if record.start is not None]
    command = f"etlmanage reset {job.arguments_with_source(old.name)}"
    if starts and source.kind is old.kind and source.start > min(starts):
        raise ReplayRefused(
            f"Source {old.name!r} of {job.label} was loaded from {bound_text(min(starts))} on, and "
            f"the script starts at {bound_text(source.start)}, so its reset would lose the rows "
            f"between. Nothing was cleared. Move start back, or run {command} with --allow-shrink "
            "or --cancel."
        )
    loaded_ids = [record.id for record in loaded]
    if keep_rows and not run.ledger.read(consumers.has_followers, loaded_ids):
        return
    rows_now = source.count_as_before(old, loaded)
    if lost := sum(losses.by_reset(job, record, rows_now.get(record.id)) for record in loaded):
        raise ReplayRefused(
            f"Source {old.name!r} of {job.label} has lost {counted(lost, 'row')} since it was "
            "loaded, which its reset would drop for good. Nothing was cleared. To keep them: "
            f"{command} --cancel. If they may go: {command} --allow-shrink"
        )


def former_sources(run: Run, new: SourceRecord) -> list[SourceRecord]:
    """The sources that had this one's name until they were reset."""
    c = sources.c
    return run.ledger.read(sources.where, c.job_id == new.job_id, c.was_named == new.name)


def repeat_retractions(run: Run, new: SourceRecord) -> None:
    """Carry out the retractions of an earlier reset again, if a restored target lacks them."""
    ledger = run.ledger
    for old in former_sources(run, new):
        for record in reversed(ledger.read(increments.open_and_idle, ledger.job.family_id, old.id)):
            if record.action is Action.RETRACT:
                _refuse_if_atomic(run, new)
                run.free_target("a reset")
                run.retract(old, record)


def _refuse_if_atomic(run: Run, source: SourceRecord) -> None:
    if run.unit.target:
        raise UsageError(
            f"Source {source.name!r} of {run.ledger.job.label} is to be reset, which commits as it "
            "goes, and this run is atomic. Run the job once with atomic=False."
        )


def set_aside(connection: Connection, source: SourceRecord, id: int) -> None:
    """Retire a source, and free its name. Its increments stay, so that consumers can follow.

    `id` is from the counter, so that the name is new also in a ledger that was rebuilt.
    """
    suffix = f" (until reset {id})"
    new_name = source.name[: MAX_NAME - len(suffix)] + suffix
    rename_source(
        connection,
        source,
        new_name,
        was_named=source.name,
        reset=None,
        verify=None,
        asked_by=None,
        held_by=None,
        held_since=None,
        wait_for=None,
    )
    findings.close(connection, findings.c.source_id == source.id)
