"""Carrying out `etlmanage reset`: retract all of a source, and retire it."""

from __future__ import annotations

import json

from sqlalchemy import Connection

from etlmanage.errors import AlreadyRunning, ReplayRefused, UsageError
from etlmanage.ledger import findings, increments, sources
from etlmanage.ledger.redo import consumers, losses, replays
from etlmanage.ledger.renames import rename_source
from etlmanage.model.limits import MAX_NAME
from etlmanage.model.records import (
    Action,
    Cause,
    IncrementRecord,
    IncrementStatus,
    Order,
    SourceRecord,
    bound_text,
)
from etlmanage.model.wording import counted
from etlmanage.runtime import relabelling
from etlmanage.runtime.run import Run
from etlmanage.sources.base import Source


def start_over(run: Run, source: Source, old: SourceRecord) -> None:
    """Each part may be done again after a kill."""
    me, asked = run.ledger, json.loads(old.reset or "{}")
    _require_commits(run, old)
    records = me.read(increments.of_source, old)
    if not asked["allow_shrink"]:
        _refuse_loss(run, source, old, records, keep_rows=asked["keep_rows"])
    order = Order(
        action=Action.RETRACT,
        cause=Cause.RESET,
        reason="Its source was reset.",
        allow_shrink=True,
        keep_rows=asked["keep_rows"],
    )
    # The newest first, since their rows may refer to older ones.
    for record in reversed([one for one in records if one.may_have_output or one.is_open]):
        run.free_target("a reset")
        me.write_if_alive(replays.queue, [record], order, f"instance {me.id}")
        run.retract(old, record)
    if busy := [
        one
        for one in me.read(increments.of_source, old)
        if one.status is not IncrementStatus.SKIPPED
    ]:
        raise AlreadyRunning(
            f"Instance {busy[0].instance_id} is at work on the reset of {old.name!r}. Run again "
            "when it has ended."
        )
    me.write_if_alive(set_aside, old, me.id)
    relabelling.relabel(me, run.output.target, me.job.family_id, run.lock_wait())


def _refuse_loss(
    run: Run, source: Source, old: SourceRecord, records: list[IncrementRecord], *, keep_rows: bool
) -> None:
    """Raise ReplayRefused if the source cannot give again all that the reset would clear."""
    job, loaded = run.ledger.job, [record for record in records if record.may_have_output]
    starts = [record.start for record in loaded if record.start is not None]
    reset = f"etlmanage reset {job.with_source(old.name)}"
    if starts and source.kind is old.kind and source.start > min(starts):
        raise ReplayRefused(
            f"Source {old.name!r} of {job.label} was loaded from {bound_text(min(starts))} on, and "
            f"the script starts at {bound_text(source.start)}, so its reset would lose the rows "
            f"between. Nothing was cleared. Move start back, or run {reset} with --allow-shrink or "
            "--cancel."
        )
    if keep_rows and not run.ledger.read(consumers.has_followers, [r.id for r in loaded]):
        return
    rows_now = source.count_as_before(old, loaded)
    if lost := sum(losses.by_reset(job, record, rows_now.get(record.id)) for record in loaded):
        raise ReplayRefused(
            f"Source {old.name!r} of {job.label} has lost {counted(lost, 'row')} since they were "
            "loaded, which its reset would drop for good. Nothing was cleared. To keep them: "
            f"{reset} --cancel. If they may go: {reset} --allow-shrink"
        )


def before(run: Run, new: SourceRecord) -> list[SourceRecord]:
    """The sources that had this one's name until they were reset."""
    c = sources.c
    return run.ledger.read(sources.where, c.job_id == new.job_id, c.was_named == new.name)


def redo(run: Run, new: SourceRecord) -> None:
    """The retractions of an earlier reset, which a restored target lacks."""
    me = run.ledger
    for old in before(run, new):
        found = me.read(increments.open_ones, me.job.family_id, old.id)
        for record in reversed([one for one in found if one.action is Action.RETRACT]):
            _require_commits(run, new)
            run.free_target("a reset")
            run.retract(old, record)


def _require_commits(run: Run, source: SourceRecord) -> None:
    if run.unit.target:
        raise UsageError(
            f"Source {source.name!r} of {run.ledger.job.label} is to be reset, which commits as it "
            "goes, and this run is atomic. Run the job once with atomic=False."
        )


def set_aside(connection: Connection, one: SourceRecord, id: int) -> None:
    """Retire a source, and free its name. Its increments stay, so that consumers can follow.

    `id` is from the counter, so that the name is new also in a ledger that was rebuilt.
    """
    suffix = f" (until reset {id})"
    aside = one.name[: MAX_NAME - len(suffix)] + suffix
    idle = dict.fromkeys(("reset", "verify", "asked_by", "held_by", "held_since", "wait_for"))
    rename_source(connection, one, aside, was_named=one.name, **idle)
    findings.close(connection, findings.c.source_id == one.id)
