"""Noting what an attempt's input is, before the script reads it."""

from __future__ import annotations

from etlmanage.model.records import Action
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.moments import Checked, Moments
from etlmanage.sources.base import Reading
from etlmanage.writing.writer import Writer


def note_input(run: Checked, claim: Claim, reading: Reading, writer: Writer) -> int:
    """Add the input's evidence to the writer's.

    For a replay, returns how many rows of the last load the input is known to have lost.
    """
    record = claim.record
    if record.action is Action.RETRACT or record.progress.is_checkpoint:
        return 0
    writer.note(**reading.evidence())
    if record.action is Action.LOAD or claim.last_load is None:
        return 0
    if record.keep_rows:
        writer.note_kept(claim.last_load)
    run.run_checks(Moments.before_replay, claim.last_load, writer.evidence.source_rows)
    return reading.rows_gone(claim.last_load, writer.evidence)
