"""What a replay, a retraction or a reset will do to the rows, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from etlmanage.cli.output import say
from etlmanage.control.replays.queueing import Touched
from etlmanage.ledger.redo import losses
from etlmanage.model.records import Clearing, IncrementRecord, JobRecord
from etlmanage.model.wording import counted

Records = list[IncrementRecord]
Effect = Callable[[JobRecord, Records], str]
"""What happens to a job's output of those increments. It follows the job's name in a sentence."""

_WITHOUT_TABLES = {
    Clearing.CLEANUP: "clears with its cleanup function",
    Clearing.UPSERTS: "overwrites its rows",
    Clearing.NONE: "cannot clear its rows",
}


def retraction(job: JobRecord, records: Records) -> str:
    return _deleting(job, records, job.table_names) or _WITHOUT_TABLES[job.clearing]


def replay(job: JobRecord, records: Records, *, may_shrink: bool) -> str:
    effects = []
    if deleting := _deleting(job, records, job.unkeyed_tables):
        effects.append(f"{deleting} before it loads them again")
    if job.keyed_tables:
        updating = f"updates its rows in {', '.join(job.keyed_tables)} in place"
        if may_shrink:
            lost = sum(losses.by_reset(job, record) for record in records)
            updating += f", and deletes there what the source has lost: {lost:,} as far as is known"
        effects.append(updating)
    return ", and ".join(effects) or _WITHOUT_TABLES[job.clearing]


def amount(records: Records) -> str:
    rows = sum(record.count_output for record in records)
    return counted(len(records), "increment") + (f" ({counted(rows, 'row')})" if rows else "")


def by_job(touched: Touched, records: Iterable[IncrementRecord]) -> list[tuple[JobRecord, Records]]:
    found: dict[int, Records] = defaultdict(list)
    for record in records:
        found[record.job_id].append(record)
    return [(touched.jobs[id], found[id]) for id in sorted(found)]


def say_who_follows(touched: Touched, effect: Effect, *, may_shrink: bool) -> None:
    for job, taken in by_job(touched, touched.consumers):
        shrinks = " It may shrink too." if may_shrink else ""
        say(f"{job.label} follows with {amount(taken)}, and {effect(job, taken)}.{shrinks}")


def end_dry_run(touched: Touched) -> None:
    if touched.refusal:
        say(f"This would be refused. {touched.refusal}", style="bold red")
    say("Nothing was changed.")


def _deleting(job: JobRecord, records: Records, tables: list[str]) -> str:
    """Empty without tables."""
    if not tables:
        return ""
    parts = " and ".join(f"{_rows(job, records, table)} from {table}" for table in tables)
    also = ", and calls its cleanup function" if job.clearing is Clearing.CLEANUP else ""
    return f"deletes {parts}{also}"


def _rows(job: JobRecord, records: Records, table: str) -> str:
    """By the ledger. Where that has no count for the table, the counted output stands in."""
    total, is_exact = 0, True
    for record in records:
        if record.retracted:
            continue
        left = (record.progress.evidence.target_rows or {}).get(table.lower())
        if left is None:
            total, is_exact = total + record.count_output, False
        elif table not in job.keyed_tables:
            total += left
        elif len(job.keyed_tables) == 1:
            total += max(left - record.rows_taken, 0)
        else:  # the takings are on record for all tables together
            total, is_exact = total + left, is_exact and not record.rows_taken
    if is_exact:
        return counted(total, "row")
    return f"about {counted(total, 'row')}" if total else "an unknown number of rows"
