"""What a replay, a retraction or a reset will do to the rows, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from etlmanage.cli.shared.output import say
from etlmanage.control.replays.touched import Records, Touched
from etlmanage.ledger.redo import losses
from etlmanage.model.records import Clearing, IncrementRecord, JobRecord
from etlmanage.model.wording import counted

Effect = Callable[[JobRecord, Records], str]
"""Says what happens to a job's output of those increments, in words that follow the job's name."""

_EFFECT_WITHOUT_TABLES = {
    Clearing.CLEANUP: "clears with its cleanup function",
    Clearing.UPSERTS: "overwrites its rows",
    Clearing.NONE: "cannot clear its rows",
}


def retraction_effect(job: JobRecord, records: Records) -> str:
    if not job.table_names:
        return _EFFECT_WITHOUT_TABLES[job.clearing]
    return _deletion(job, records, job.table_names)


def replay_effect(job: JobRecord, records: Records, *, may_shrink: bool) -> str:
    effects = []
    if job.unkeyed_tables:
        effects.append(f"{_deletion(job, records, job.unkeyed_tables)} before it loads them again")
    if job.keyed_tables:
        update = f"updates its rows in {', '.join(job.keyed_tables)} in place"
        if may_shrink:
            lost = sum(losses.by_reset(job, record) for record in records)
            update += f", and deletes there what the source has lost: {lost:,} as far as is known"
        effects.append(update)
    if not effects:
        return _EFFECT_WITHOUT_TABLES[job.clearing]
    return ", and ".join(effects)


def amount(records: Records) -> str:
    """Say how many increments these are, and how many rows they wrote, if any."""
    increments = counted(len(records), "increment")
    rows = sum(record.count_output for record in records)
    return f"{increments} ({counted(rows, 'row')})" if rows else increments


def by_job(touched: Touched, records: Iterable[IncrementRecord]) -> list[tuple[JobRecord, Records]]:
    """Group increments by their job, in the order of the jobs' ids."""
    groups: dict[int, Records] = defaultdict(list)
    for record in records:
        groups[record.job_id].append(record)
    return [(touched.jobs[job_id], groups[job_id]) for job_id in sorted(groups)]


def say_who_follows(touched: Touched, effect: Effect, *, may_shrink: bool) -> None:
    warning = " It may shrink too." if may_shrink else ""
    for job, records in by_job(touched, touched.consumers):
        say(f"{job.label} follows with {amount(records)}, and {effect(job, records)}.{warning}")


def end_dry_run(touched: Touched) -> None:
    if touched.refusal:
        say(f"This would be refused. {touched.refusal}", style="bold red")
    say("Nothing was changed.")


def _deletion(job: JobRecord, records: Records, tables: list[str]) -> str:
    parts = " and ".join(f"{_rows_in(table, job, records)} from {table}" for table in tables)
    if job.clearing is Clearing.CLEANUP:
        return f"deletes {parts}, and calls its cleanup function"
    return f"deletes {parts}"


def _rows_in(table: str, job: JobRecord, records: Records) -> str:
    """Say how many rows the increments have in a table, as far as the ledger knows."""
    total = 0
    is_exact = True
    for record in records:
        if record.retracted:
            continue
        written = (record.progress.evidence.target_rows or {}).get(table.lower())
        if written is None:  # the ledger has no count for the table, so the output stands in
            total += record.count_output
            is_exact = False
        elif table not in job.keyed_tables:
            total += written
        elif len(job.keyed_tables) == 1:
            total += max(written - record.rows_taken, 0)
        else:
            total += written
            if record.rows_taken:  # they are on record only for all tables together
                is_exact = False
    if is_exact:
        return counted(total, "row")
    return f"about {counted(total, 'row')}" if total else "an unknown number of rows"
