"""Carrying out `etlmanage verify` in the target."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from etlmanage.ledger import counts, increments, jobs
from etlmanage.ledger.compare import Difference, compare
from etlmanage.ledger.findings import Finding, Kind, accepting
from etlmanage.ledger.rows import evidence_text
from etlmanage.records import IncrementRecord, IncrementStatus, Receipt
from etlmanage.runtime.run import Run
from etlmanage.targets.base import Unreadable

log = logging.getLogger("etlmanage")


def audit_runs(run: Run) -> None:
    """The increments that the job's runs and steps are themselves."""
    me = run.ledger
    own = me.read(increments.where, increments.c.family_id == me.job.id, increments.NO_SOURCE)
    if audit(run, own):
        me.write(jobs.change, me.job.id, verify=False)


def audit(run: Run, records: list[IncrementRecord]) -> bool:
    """Count their rows with one query for each table, and note the time. False if it could not."""
    done, target = [one for one in records if one.status is IncrementStatus.DONE], run.output.target
    gone = [one for one in records if one.retracted and one.is_closed and not one.keep_rows]
    ids, both = [one.id for one in done], [one.id for one in (*done, *gone)]
    found: dict[int, dict[str, int]] = defaultdict(dict)
    for table in run.output.tables if both else ():
        try:
            rows = target.rows_by_increment(table, min(both), max(both))
        except Unreadable:
            log.warning("The audit waits for a run whose user may read %s.increment_id.", table)
            return False
        for id in both:
            found[id][str(table).lower()] = rows.get(id, 0)
    receipts = target.receipts(ids, run.lock_wait()) if target.promises.receipts else None
    done = _with_untold_takings(run, done) if run.output.keys else done
    changes = [_counts(run, one, found[one.id]) for one in done if found[one.id]]

    def note_audit(connection: Connection) -> None:
        counts.change(connection, changes)
        counts.note_verified(connection, ids)

    run.ledger.write_if_alive(note_audit)
    for one in (*done, *gone):
        of: Any = {"job_id": one.job_id, "source_id": one.source_id, "increment_id": one.id}
        about, job = Finding(kind=Kind.TARGET_CHANGED, **of), run.ledger.job
        if one.status is IncrementStatus.DONE:
            what = _lost_receipt(one, receipts) or _difference(run, one, found[one.id])
            move = f"To load it again: etlmanage replay {job.arguments} --increment {one.id}."
        else:
            back = ", ".join(f"{n:,} in {name}" for name, n in found[one.id].items() if n)
            what = back and f"was retracted, and has rows again: {back}"
            move = f"Delete the rows whose increment_id is {one.id}, and verify again."
        if what:
            move += f" If that is right: {accepting(job)}"
            message = f"In the target, {one.label} {what}."
            run.findings.report(replace(about, seen=what, message=message, move=move))
        else:
            run.findings.close(about)
    return True


def _with_untold_takings(run: Run, records: list[IncrementRecord]) -> list[IncrementRecord]:
    """The ledger may not have heard of a checkpoint yet, such as this run's `delete_missing`."""
    me, by_id = run.ledger, {one.id: one for one in records}
    takers = me.read(increments.where, increments.c.family_id == me.job.family_id, increments.OPEN)
    receipts = run.output.target.receipts([one.id for one in takers], run.lock_wait())
    for taker in (one for one in takers if one.id in receipts):
        for id, taking in receipts[taker.id].progress.evidence.taken.items():
            if (one := by_id.get(id)) and taking.generation == one.generation:
                rows = one.rows_taken + taking.since(taker.progress.evidence.taken.get(id)).rows
                by_id[id] = replace(one, rows_lost=rows, lost_generation=one.generation)
    return list(by_id.values())


def _counts(run: Run, record: IncrementRecord, now: dict[str, int]) -> dict[str, Any]:
    """A count that was not taken at the load is filled in, with the rows taken since."""
    evidence, then = record.progress.evidence, dict(now)
    for name in list(run.output.keys)[:1]:
        then[str(name).lower()] += record.rows_taken
    filled = replace(evidence, target_rows={**then, **(evidence.target_rows or {})})
    return {
        "id": record.id,
        "generation": record.generation,
        "evidence": evidence_text(filled),
        "target_rows": sum((filled.target_rows or {}).values()),
        "target_rows_now": sum(now.values()),
    }


def _difference(run: Run, record: IncrementRecord, now: dict[str, int]) -> str | None:
    output, left = run.output, record.progress.evidence.target_rows or {}
    # Others take rows from these, and nothing says how many.
    loose = {str(one).lower() for one in (output.tables if output.upserts else output.transient)}
    fewer = {name: left[name] - now[name] for name in now if name in left}
    fewer = {name: n for name, n in fewer.items() if n < 0 or (n and name not in loose)}
    keyed = {str(one).lower() for one in output.keys}
    unexplained = sum(fewer.values()) - record.rows_taken
    is_exact = keyed and not keyed & loose and keyed <= left.keys()
    if min(fewer.values(), default=0) >= 0 and unexplained <= 0 and not (unexplained and is_exact):
        return None
    taken = f", of which later increments took {record.rows_taken:,}" if record.rows_taken else ""
    return "; ".join(
        f"has {now[name]:,} rows in {name}, and left {left[name]:,}{taken}"
        for name in fewer or sorted(keyed)
    )


def _lost_receipt(record: IncrementRecord, receipts: dict[int, Receipt] | None) -> str | None:
    if receipts is None or not record.receipted_at:
        return None
    differences = compare(record, receipts.get(record.id))
    if differences & {Difference.FINISH_LOST, Difference.OTHER_WORK}:
        return "has no receipt of its last load, so the target may need etlmanage reconcile"
    return None
