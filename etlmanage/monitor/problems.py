"""What is wrong right now, each with its next move.

This is the one source for `etlmanage check`, the dashboard's overview and alerts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, TableClause, select

from etlmanage.db.id_lists import among
from etlmanage.db.types import now
from etlmanage.ledger import advised_commands, jobs
from etlmanage.ledger.findings import Kind
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import finding, increment, instance, job
from etlmanage.model.batches import batches
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    UNKNOWN_WORK,
    InstanceRecord,
    InstanceStatus,
    SourceKind,
    job_label,
)
from etlmanage.model.wording import duration_text
from etlmanage.monitor import reports, unresolved_runs
from etlmanage.monitor.missing_inputs import MissingInput, missing_inputs
from etlmanage.monitor.reports import Row
from etlmanage.monitor.unresolved_runs import UNSUCCESSFUL, UnresolvedRun

KINDS = (
    *UNSUCCESSFUL,
    "unknown",
    "increments",
    "held_back",
    "no_input",
    "overdue",
    *map(str, Kind),
)

HELD_BACK_AFTER = timedelta(minutes=15)
"""A source that has been held back for less than this is no problem yet."""

_LONGEST_LINE = 200
_MOST_NAMED = 10
"""How many of the jobs that a problem holds up are named."""
_HOW_IT_ENDED = {
    "failed": "failed",
    "dead": "was found dead",
    "stopped": "was stopped",
    "rolled_back": "was rolled back",
}


@frozen
class Problem:
    job: str
    work_item: str | None
    kind: str
    """A run's status, a finding's kind, or another of `KINDS`."""
    instance_id: int | None = None
    text: str
    move: str


@frozen
class CheckResult:
    """The result of checking some jobs."""

    statuses: list[Row]
    """Rows of `etl_job_status`."""
    topics: dict[int, list[tuple[str, Problem]]]
    """By job, each problem with its topic: a name that stays the same while the problem lasts."""

    @property
    def problems(self) -> list[Problem]:
        return [problem for of_job in self.topics.values() for _, problem in of_job]


@frozen
class _Facts:
    """All that problems are made from. The dicts are by job, unless they say otherwise."""

    held_sources: dict[int, list[Row]]
    failing_sources: dict[int, list[Row]]
    findings: dict[int, list[Row]]
    missing_inputs: dict[int, list[MissingInput]]
    runs: dict[int, list[UnresolvedRun]]
    explained_runs: set[int]
    """The runs that an open finding has stopped. It is reported in their place."""
    first_failed: dict[int, Row]
    """By source, its oldest failed increment."""
    arguments: dict[int, str]
    """How a command names the job."""
    held_up: dict[int, list[Row]]
    """The rows of `etl_blocked` that have the job as their root."""


def check(connection: Connection, statuses: list[Row]) -> CheckResult:
    """Find the problems of the jobs with these rows of `etl_job_status`. Retired jobs have none."""
    watched = [row for row in statuses if not row["retired_at"]]
    only_job_id = statuses[0]["job_id"] if len(statuses) == 1 else None
    facts = _read_facts(connection, watched, only_job_id)
    topics = {row["job_id"]: _with_held_up_jobs(row, facts) for row in watched}
    if any(topics.values()):
        names = advised_commands.names_with_work_items(connection)
        for job_id, of_job in topics.items():
            topics[job_id] = [
                (topic, replace(problem, move=advised_commands.unambiguous(problem.move, names)))
                for topic, problem in of_job
            ]
    return CheckResult(statuses=statuses, topics=topics)


def _read_facts(connection: Connection, watched: list[Row], only_job_id: int | None) -> _Facts:
    """Read each kind of fact for all jobs at once, since thousands may fail together."""

    def by_job(
        view: TableClause, *conditions: ColumnElement[bool], order: str
    ) -> dict[int, list[Row]]:
        if only_job_id is not None:
            conditions += (view.c.family_id == only_job_id,)
        rows = defaultdict(list)
        for row in reports.rows(connection, view, *conditions, order=[view.c[order]]):
            rows[row["family_id"]].append(row)
        return rows

    is_held_long = views.sources.c.held_since <= now(-HELD_BACK_AFTER.total_seconds())
    has_failures = views.sources.c.failed_increments > 0
    held_sources = by_job(views.sources, is_held_long, order="source_id")
    failing_sources = by_job(views.sources, has_failures, order="source_id")
    findings = by_job(views.findings, order="id")
    missing = missing_inputs(connection)

    stopped = {row["instance_id"] for rows in findings.values() for row in rows if row["is_stop"]}
    explained_runs = stopped | _enclosing_runs(connection, stopped)
    runs = unresolved_runs.by_job(connection, watched)

    failing_jobs = [row["job_id"] for row in watched if row["failed_increments"]]
    # Once a stop is accepted, the increment that it ended only waits for the next run.
    ignored_runs = explained_runs | _runs_ever_stopped(connection, failing_jobs)
    first_failed = _first_failed(connection, failing_jobs, ignored_runs)

    jobs_in_moves = [
        row["job_id"] for row in watched if row["is_overdue"] or row["job_id"] in failing_sources
    ]
    # A run with alerts checks its job at its end, and most runs have no problem.
    may_hold_up = runs or failing_sources or held_sources or findings or missing or jobs_in_moves
    records = jobs.where(connection, among(job.c.id, jobs_in_moves))
    return _Facts(
        held_sources=held_sources,
        failing_sources=failing_sources,
        findings=findings,
        missing_inputs=missing,
        runs=runs,
        explained_runs=explained_runs,
        first_failed=first_failed,
        arguments={record.id: record.arguments for record in records},
        held_up=_held_up(connection) if may_hold_up else {},
    )


def _held_up(connection: Connection) -> dict[int, list[Row]]:
    by_root = defaultdict(list)
    for row in reports.sorted_by_job(reports.rows(connection, views.blocked)):
        by_root[row["blocked_by_id"]].append(row)
    return by_root


def _enclosing_runs(connection: Connection, run_ids: set[int]) -> set[int]:
    """For each step among these runs, the runs of the steps and the job that it is part of."""
    enclosing: set[int] = set()
    level = run_ids - {None}
    while level:
        is_step = instance.c.scope_id.is_not(None)
        parents = select(instance.c.parent_id).where(among(instance.c.id, level), is_step)
        level = set(connection.scalars(parents)) - enclosing
        enclosing |= level
        level -= {None}
    return enclosing


def _runs_ever_stopped(connection: Connection, job_ids: list[int]) -> set[int]:
    """The runs of these jobs that a finding has stopped, whether or not it is accepted."""
    if not job_ids:
        return set()
    of_jobs = among(finding.c.family_id, job_ids)
    return set(connection.scalars(select(finding.c.instance_id).where(of_jobs, finding.c.stops)))


def _first_failed(
    connection: Connection, job_ids: list[int], ignored_runs: Collection[int]
) -> dict[int, Row]:
    """By source, the oldest failed increment of these jobs, found among the open ones."""
    c = increment.c
    candidates = select(c.id, c.source_id, c.instance_id).where(
        among(c.family_id, job_ids), c.open_since.is_not(None), c.status.in_(["failed", "running"])
    )
    first: dict[int, Row] = {}
    for batch in batches(sorted(connection.execute(candidates))):
        ids = [
            id
            for id, source_id, instance_id in batch
            if source_id and source_id not in first and instance_id not in ignored_runs
        ]
        for row in reports.by_ids(connection, views.increments, ids):
            if row["status"] == "failed":  # the view knows whether a running one has died
                first.setdefault(row["source_id"], row)
    return first


def _with_held_up_jobs(status: Row, facts: _Facts) -> list[tuple[str, Problem]]:
    """The job's problems. Those that stop it also say which other jobs it holds up."""
    job_id = status["job_id"]
    topics = list(_problems_of_job(status, facts))
    if job_id not in facts.held_up:
        return topics
    labels = [job_label(row["job"], row["work_item"]) for row in facts.held_up[job_id]]
    listed = ", ".join(labels[:_MOST_NAMED])
    if len(labels) > _MOST_NAMED:
        listed += f" and {len(labels) - _MOST_NAMED:,} more"
    findings = facts.findings.get(job_id, [])
    harmless = {_topic(row) for row in findings} - {
        _topic(row) for row in findings if row["is_stop"]
    }
    for place, (topic, problem) in enumerate(topics):
        if topic not in harmless:
            topics[place] = (topic, replace(problem, text=f"{problem.text} It holds up {listed}."))
    return topics


def _problems_of_job(status: Row, facts: _Facts) -> Iterator[tuple[str, Problem]]:
    """Each problem of a job, with its topic. Alerts store the topics."""
    job_id = status["job_id"]
    for run in facts.runs.get(job_id, []):
        if run.rebuilt:
            if run.row["is_open"]:
                yield "unknown", _unknown_outcome(run, run.rebuilt)
        elif run.row["id"] not in facts.explained_runs:
            topic = "stopped" if run.row["status"] == "stopped" else "failed"
            yield topic, _unsuccessful(run)
    yield from _of_findings(status, facts.findings.get(job_id, []))
    for source in facts.failing_sources.get(job_id, []):
        if first := facts.first_failed.get(source["source_id"]):
            problem = _failed_increments(status, source, first, facts.arguments[job_id])
            yield f"increments {source['source_id']}", problem
    for source in facts.held_sources.get(job_id, []):
        yield f"held_back {source['source_id']}", _held_back(status, source)
    for missing in facts.missing_inputs.get(job_id, []):
        is_still_wanted = missing.asked_by >= (status["last_success_id"] or 0)
        if is_still_wanted:  # else the script has been corrected
            problem = _problem(status, kind="no_input", text=missing.text, move=missing.move)
            yield f"no_input {missing.source_id}", problem
    if status["is_overdue"]:
        yield "overdue", _overdue(status, facts.arguments[job_id])


def _problem(
    row: Row, *, kind: str, text: str, move: str, instance_id: int | None = None
) -> Problem:
    """Make a problem of the job that a view's row names."""
    return Problem(
        job=row["job"],
        work_item=row["work_item"],
        kind=kind,
        instance_id=instance_id,
        text=text,
        move=move,
    )


def _unsuccessful(run: UnresolvedRun) -> Problem:
    row = run.row
    id = row["id"]
    why = _first_line(row["message"] or f"return code {row['return_code']}")
    text = f"Instance {id} {_HOW_IT_ENDED[row['status']]} at {_time_text(row['ended_at'])}: {why}"
    move = f"See etlmanage show {id}, then run it again"
    if row["params"]:
        move += " with the same params"
    elif row["is_open"] and run.has_finished_steps:  # or the next run would stop and ask
        move += f" after: etlmanage resume {id}"
    move += f". {_how_to_give_up(run)}" if row["is_open"] else "."
    return _problem(row, kind=row["status"], text=text, move=move, instance_id=id)


def _how_to_give_up(run: UnresolvedRun) -> str:
    command = f"etlmanage abandon {run.row['id']}"
    if run.cannot_clear:
        command += " --keep-rows"
    if run.has_finished_steps or run.cannot_clear:
        effect = "so that what it has finished stays, and the next run does that again"
        return f"To give it up, {effect}: {command}"
    return f"To give it up: {command}"


def _unknown_outcome(run: UnresolvedRun, record: InstanceRecord) -> Problem:
    text = f"The outcome of run {record.origin_id} is unknown: the control database had lost it"
    resume = f"run the job with the same params after: etlmanage resume {record.id}"
    if record.tokens_hash == UNKNOWN_WORK:
        text += ", and the target shows only that steps of it finished."
        move = f"If it did not succeed, {resume}. If it did: etlmanage abandon {record.id}"
    else:
        text += ", and the target shows work of it that is unfinished."
        move = f"To finish it, {resume}. {_how_to_give_up(run)}"
    return _problem(run.row, kind="unknown", text=text, move=move, instance_id=record.id)


def _failed_increments(status: Row, source: Row, first: Row, arguments: str) -> Problem:
    """One problem for all failed increments of a source, of which `first` is the oldest."""
    subject = f"Increment {first['id']}"
    if others := source["failed_increments"] - 1:
        subject += f" and {others:,} more"
    why = _first_line(first["message"] or "")
    move = "The next run tries again."
    if source["kind"] != SourceKind.MIRROR:  # which has nothing to skip
        move += f" To give up: etlmanage skip {arguments} --increment {first['id']} --reason WHY"
    return _problem(
        status,
        kind="increments",
        text=f"{subject} of source {_source_name(status, source)} failed: {why}",
        move=move,
        instance_id=first["instance_id"],
    )


def _held_back(status: Row, source: Row) -> Problem:
    since = _time_text(source["held_since"])
    transaction = _first_line(source["held_by"])
    text = f"Source {_source_name(status, source)} is held back since {since} by {transaction}"
    move = "End that transaction in the source, then run the job again."
    return _problem(status, kind="held_back", text=text, move=move)


def _source_name(status: Row, source: Row) -> str:
    """The source's name, with that of its step if it is not the job's own."""
    name = repr(source["source"])
    return name if source["job"] == status["job"] else f"{name} of {source['job']}"


def _of_findings(status: Row, findings: list[Row]) -> Iterator[tuple[str, Problem]]:
    """One problem for all findings of a kind, source and table, of which there may be thousands."""
    by_topic = defaultdict(list)
    for row in findings:
        by_topic[_topic(row)].append(row)
    for topic, (first, *others) in by_topic.items():
        text = f"{first['kind']}: {first['message']}"
        if others:
            text += f" The like holds for {len(others):,} more, which the view etl_findings lists."
        problem = _problem(
            status,
            kind=first["kind"],
            text=text,
            move=first["move"],
            instance_id=first["instance_id"],
        )
        yield topic, problem


def _topic(finding_row: Row) -> str:
    return f"{finding_row['kind']} {finding_row['source_id']} {finding_row['table_name']}"


def _overdue(status: Row, arguments: str) -> Problem:
    last_success = status["last_success_at"]
    text = f"Expected to succeed every {duration_text(status['expect_seconds'])}, and "
    text += f"last did at {_time_text(last_success)}." if last_success else "never has."
    if status["status"] == InstanceStatus.RUNNING:
        move = f"It is running. See whether it hangs: etlmanage show {status['last_instance_id']}"
    else:
        move = f"Check its scheduler. If it is gone for good: etlmanage retire {arguments}"
    return _problem(status, kind="overdue", text=text, move=move)


def _time_text(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def _first_line(message: str) -> str:
    """A message's first line, shortened, and ending in a full stop."""
    lines = message.strip().splitlines()
    line = lines[0] if lines else ""
    if len(line) > _LONGEST_LINE:
        # A command that has lost its end could do something else, so it is left out whole.
        return line.partition(": etlmanage ")[0][:_LONGEST_LINE] + "..."
    return line.removesuffix(".") + "."
