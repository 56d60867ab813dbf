"""What is wrong right now, each with its next move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, TableClause, exists, select

from etlmanage.db.types import now
from etlmanage.ledger import commands, increments, jobs
from etlmanage.ledger.findings import Kind
from etlmanage.ledger.rows import among
from etlmanage.ledger.runs import instances
from etlmanage.ledger.schema import views
from etlmanage.ledger.schema.tables import finding, job, request
from etlmanage.model.frozen import frozen
from etlmanage.model.records import (
    UNKNOWN_WORK,
    Clearing,
    IncrementStatus,
    InstanceRecord,
    InstanceStatus,
)
from etlmanage.model.wording import duration_text
from etlmanage.monitor import reports
from etlmanage.monitor.missing_inputs import missing_inputs
from etlmanage.monitor.reports import Row

OF_RUNS = ("failed", "dead", "stopped", "rolled_back")
KINDS = (*OF_RUNS, "unknown", "increments", "held_back", "no_input", "overdue", *map(str, Kind))

HELD_BACK_AFTER = timedelta(minutes=15)
"""A source that has been held back for less than this is no problem yet."""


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
class Checked:
    """One look at some jobs."""

    statuses: list[Row]
    """Rows of `etl_job_status`."""
    topics: dict[int, list[tuple[str, Problem]]]
    """By job, each problem with a name that stays the same while it lasts."""

    @property
    def problems(self) -> list[Problem]:
        return [one for found in self.topics.values() for _, one in found]


@frozen
class _Left:
    """What an open run has left in the increments that it and its steps are themselves."""

    has_finished_steps: bool
    cannot_clear: bool
    """Whether some are half done, in a job that has no way to take their rows back."""


def check(connection: Connection, statuses: list[Row]) -> Checked:
    """Each kind of problem is read for all jobs at once, since thousands may fail together."""
    watched = [row for row in statuses if not row["retired_at"]]

    def by_family(view: TableClause, order: str, *wanted: Any) -> dict[int, list[Row]]:
        if len(statuses) == 1:
            wanted += (view.c.family_id == statuses[0]["job_id"],)
        found = defaultdict(list)
        for row in reports.rows(connection, view, *wanted, order=[view.c[order]]):
            found[row["family_id"]].append(row)
        return found

    c = views.sources.c
    is_held_long = c.held_since <= now(-HELD_BACK_AFTER.total_seconds())
    held = by_family(views.sources, "source_id", is_held_long)
    with_failures = by_family(views.sources, "source_id", c.failed_increments > 0)
    findings, lacking = by_family(views.findings, "id"), missing_inputs(connection)
    # A finding that has stopped a run is reported in place of that run and its increments.
    explained = {row["instance_id"] for rows in findings.values() for row in rows if row["is_stop"]}
    explained |= _runs_around(connection, explained)
    runs = _unresolved_runs(connection, watched)
    run_ids = [run["id"] for rows in runs.values() for run in rows]
    rebuilt, left = _rebuilt_runs(connection, run_ids), _left_by(connection, run_ids)
    failing = [row["job_id"] for row in watched if row["failed_increments"]]
    # Once a stop is accepted, the increment that it ended only waits for the next run.
    blameless = explained | _stopped_runs(connection, failing)
    failed = reports.first_failed(connection, failing, but_in=blameless)
    named = [
        row["job_id"] for row in watched if row["is_overdue"] or row["job_id"] in with_failures
    ]
    arguments = {one.id: one.arguments for one in jobs.where(connection, among(job.c.id, named))}

    def of_job(status: Row) -> Iterator[tuple[str, Problem]]:
        id = status["job_id"]
        for run in runs[id]:
            if run["id"] in rebuilt:
                if run["is_open"]:
                    yield "unknown", _unknown_outcome(run, rebuilt[run["id"]], left[run["id"]])
            elif run["id"] not in explained:
                topic = "stopped" if run["status"] == "stopped" else "failed"
                yield topic, _unsuccessful(run, left[run["id"]])
        yield from _of_findings(status, findings[id])
        for source in with_failures[id]:
            if first := failed.get(source["source_id"]):
                problem = _failed_increments(status, source, first, arguments[id])
                yield f"increments {source['source_id']}", problem
        for source in held[id]:
            yield f"held_back {source['source_id']}", _held_back(status, source)
        for missing in lacking.get(id, []):
            if missing.asked_by >= (status["last_success_id"] or 0):  # else the script was mended
                one = _problem(status, "no_input", missing.text, missing.move)
                yield f"{one.kind} {missing.source_id}", one
        if status["is_overdue"]:
            yield "overdue", _overdue(status, arguments[id])

    topics = {row["job_id"]: list(of_job(row)) for row in watched}
    names = commands.names_with_work_items(connection) if any(topics.values()) else set()
    for found in topics.values():
        for place, (topic, problem) in enumerate(found):
            found[place] = topic, replace(problem, move=commands.unambiguous(problem.move, names))
    return Checked(statuses=statuses, topics=topics)


def _problem(of: Row, kind: str, text: str, move: str, id: int | None = None) -> Problem:
    name, item = of["job"], of["work_item"]
    return Problem(job=name, work_item=item, kind=kind, instance_id=id, text=text, move=move)


def _runs_around(connection: Connection, ids: set[int]) -> set[int]:
    """For each step among these runs, the steps and the job that it is part of."""
    i, found = instances.c, set[int]()
    while ids := ids - {None}:
        parents = select(i.parent_id).where(among(i.id, ids), i.scope_id.is_not(None))
        ids = set(connection.scalars(parents)) - found
        found |= ids
    return found


def _stopped_runs(connection: Connection, family_ids: list[int]) -> set[int]:
    """Those that a finding has stopped, accepted or not."""
    stops = select(finding.c.instance_id).where(
        among(finding.c.family_id, family_ids), finding.c.stops
    )
    return set(connection.scalars(stops)) if family_ids else set()


def _unresolved_runs(connection: Connection, statuses: list[Row]) -> dict[int, list[Row]]:
    """By job and oldest first: the open runs, and the last one unless someone has abandoned it."""
    i, r = instances.c, request.c
    unresolved = among(i.job_id, (row["job_id"] for row in statuses if row["unresolved_runs"]))
    ids = set(connection.scalars(select(i.id).where(unresolved, instances.OPEN)))
    # One that failed before its work began was never open.
    last = {row["job_id"]: row["last_instance_id"] for row in statuses if row["status"] in OF_RUNS}
    abandoned = select(r.instance_id).where(among(r.job_id, last), r.action == "abandon")
    ids |= set(last.values()).difference(connection.scalars(abandoned))
    found = defaultdict(list)
    for run in reports.by_ids(connection, views.instances, sorted(ids)):
        if run["status"] in OF_RUNS:
            found[run["job_id"]].append(run)
    return found


def _left_by(connection: Connection, ids: list[int]) -> dict[int, _Left]:
    i, part = instances.c, increments.c

    def runs_with(*conditions: ColumnElement[bool]) -> set[int]:
        own = (part.scope_id == i.origin_id, part.family_id == i.job_id, part.job_id == job.c.id)
        query = select(i.id).where(among(i.id, ids), exists().where(*own, *conditions))
        return set(connection.scalars(query)) if ids else set()

    finished = runs_with(part.status == IncrementStatus.DONE.value, part.result.is_not(None))
    has_no_clearing = (job.c.clearing == Clearing.NONE.value, job.c.target.is_not(None))
    # After `reconcile`, whose runs had no process, the ledger does not know how the job clears.
    uncleared = runs_with(increments.OPEN, i.pid.is_not(None), *has_no_clearing)
    return {
        id: _Left(has_finished_steps=id in finished, cannot_clear=id in uncleared) for id in ids
    }


def _unsuccessful(run: Row, left: _Left) -> Problem:
    id, status = run["id"], run["status"]
    ended = {"dead": "was found dead", "failed": "failed"}.get(status, f"was {status}")
    why = _first_line(run["message"] or f"return code {run['return_code']}")
    text = f"Instance {id} {ended.replace('_', ' ')} at {_at(run['ended_at'])}: {why}"
    move = f"See etlmanage show {id}, then run it again"
    if run["params"]:
        move += " with the same params"
    elif run["is_open"] and left.has_finished_steps:  # or the next run would stop and ask
        move += f" after: etlmanage resume {id}"
    move += f". {_giving_up(id, left)}" if run["is_open"] else "."
    return _problem(run, status, text, move, id)


def _giving_up(id: int, left: _Left) -> str:
    abandon = f"etlmanage abandon {id}" + (" --keep-rows" if left.cannot_clear else "")
    if left.has_finished_steps or left.cannot_clear:
        price = "so that what it has finished stays, and the next run does that again"
        return f"To give it up, {price}: {abandon}"
    return f"To give it up: {abandon}"


def _rebuilt_runs(connection: Connection, ids: list[int]) -> dict[int, InstanceRecord]:
    """Those that `reconcile` has made. Each stands for an earlier run, and had no process."""
    i = instances.c
    found = instances.where(connection, among(i.id, ids), i.pid.is_(None), i.origin_id != i.id)
    return {run.id: run for run in found}


def _unknown_outcome(run: Row, record: InstanceRecord, left: _Left) -> Problem:
    id = record.id
    text = f"The outcome of run {record.origin_id} is unknown: the control database had lost it"
    resume = f"run the job with the same params after: etlmanage resume {id}"
    if record.tokens_hash == UNKNOWN_WORK:
        text += ", and the target shows only that steps of it finished."
        move = f"If it did not succeed, {resume}. If it did: etlmanage abandon {id}"
    else:
        text += ", and the target shows work of it that is unfinished."
        move = f"To finish it, {resume}. {_giving_up(id, left)}"
    return _problem(run, "unknown", text, move, id)


def _failed_increments(status: Row, source: Row, first: Row, arguments: str) -> Problem:
    """`first` is the oldest of them."""
    more = source["failed_increments"] - 1
    what = f"Increment {first['id']}" + (f" and {more:,} more" if more else "")
    why = _first_line(first["message"] or "")
    text = f"{what} of source {_source_name(status, source)} failed: {why}"
    skip = f"etlmanage skip {arguments} --increment {first['id']}"
    move = f"The next run tries again. To give up: {skip} --reason WHY"
    return _problem(status, "increments", text, move, first["instance_id"])


def _held_back(status: Row, source: Row) -> Problem:
    since, by = _at(source["held_since"]), _first_line(source["held_by"])
    text = f"Source {_source_name(status, source)} is held back since {since} by {by}"
    move = "End that transaction in the source, then run the job again."
    return _problem(status, "held_back", text, move)


def _source_name(status: Row, source: Row) -> str:
    name = repr(source["source"])
    return name if source["job"] == status["job"] else f"{name} of {source['job']}"


def _of_findings(status: Row, rows: list[Row]) -> Iterator[tuple[str, Problem]]:
    """One for all of a kind and source, of which there may be thousands."""
    alike = defaultdict(list)
    for row in rows:
        alike[f"{row['kind']} {row['source_id']} {row['table_name']}"].append(row)
    for topic, (first, *rest) in alike.items():
        more = f" The like holds for {len(rest):,} more, which the view etl_findings lists."
        text = f"{first['kind']}: {first['message']}{more * bool(rest)}"
        yield topic, _problem(status, first["kind"], text, first["move"], first["instance_id"])


def _overdue(status: Row, arguments: str) -> Problem:
    last, run = status["last_success_at"], status["last_instance_id"]
    text = f"Expected to succeed every {duration_text(status['expect_seconds'])}, and "
    text += f"last did at {_at(last)}." if last else "never has."
    move = f"Check its scheduler. If it is gone for good: etlmanage retire {arguments}"
    if status["status"] == InstanceStatus.RUNNING:
        move = f"It is running. See whether it hangs: etlmanage show {run}"
    return _problem(status, "overdue", text, move)


def _at(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def _first_line(message: str) -> str:
    line = (message.strip().splitlines() or [""])[0]
    if len(line) > 200:
        # A command that has lost its end could do something else.
        return line.partition(": etlmanage ")[0][:200] + "..."
    return line.removesuffix(".") + "."
