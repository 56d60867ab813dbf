"""What is wrong right now, each with its next move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, TableClause

from etlmanage.ledger import instances, jobs, reports, views
from etlmanage.ledger.findings import Kind
from etlmanage.ledger.inputs import missing_inputs
from etlmanage.ledger.reports import Row
from etlmanage.records import InstanceRecord, InstanceStatus

OF_RUNS = ("failed", "dead", "stopped", "rolled_back")
KINDS = (*OF_RUNS, "increments", "held_back", "no_input", "overdue", *map(str, Kind))


@dataclass(frozen=True, kw_only=True)
class Problem:
    job: str
    work_item: str | None
    kind: str
    """A run's status, a finding's kind, "increments", "held_back", "no_input" or "overdue"."""
    instance_id: int | None = None
    text: str
    move: str


def of_jobs(connection: Connection, statuses: list[Row]) -> list[Problem]:
    """`statuses` are rows of `etl_job_status`."""
    return [one for _, _, one in _all(connection, statuses)]


def by_job(connection: Connection, statuses: list[Row]) -> dict[int, dict[str, Problem]]:
    """By a topic that stays the same while a problem lasts. Of runs it is the newest."""
    found: dict[int, dict[str, Problem]] = defaultdict(dict)
    for job_id, topic, one in _all(connection, statuses):
        found[job_id][topic] = one
    return found


def _all(connection: Connection, statuses: list[Row]) -> Iterator[tuple[int, str, Problem]]:
    def by_family(view: TableClause, order: str, *wanted: Any) -> dict[int, list[Row]]:
        if len(statuses) == 1:
            wanted += (view.c.family_id == statuses[0]["job_id"],)
        found = defaultdict(list)
        for row in reports.rows(connection, view, *wanted, order=[view.c[order]]):
            found[row["family_id"]].append(row)
        return found

    c = views.sources.c
    wrong = (c.failed_increments > 0) | c.held_since.is_not(None)
    troubled = by_family(views.sources, "source_id", wrong)
    seen, lacking = by_family(views.findings, "id"), missing_inputs(connection)
    for status in (row for row in statuses if not row["retired_at"]):
        id = status["job_id"]
        stopped = {one["instance_id"] for one in seen[id] if one["is_stop"]}
        runs = _of_runs(connection, status)
        yield from (
            (id, one.kind if one.kind == "stopped" else "failed", one)
            for one in runs
            if one.instance_id not in stopped
        )
        yield from ((id, topic, one) for topic, one in _of_findings(status, seen[id]))
        for source in troubled[id]:
            for one in _of_source(connection, status, source):
                yield id, f"{one.kind} {source['source_id']}", one
        for missing in lacking.get(id, []):
            if missing.asked_by >= (status["last_success_id"] or 0):  # else the script was mended
                one = _problem(status, "no_input", missing.text, missing.move)
                yield id, f"{one.kind} {missing.source_id}", one
        yield from ((id, one.kind, one) for one in _of_schedule(connection, status))


def _problem(of: Row, kind: str, text: str, move: str, id: int | None = None) -> Problem:
    job, item = of["job"], of["work_item"]
    return Problem(job=job, work_item=item, kind=kind, instance_id=id, text=text, move=move)


def _of_runs(connection: Connection, status: Row) -> Iterator[Problem]:
    runs: list[InstanceRecord] = []
    if status["unresolved_runs"]:
        runs = instances.where(connection, instances.c.job_id == status["job_id"], instances.OPEN)
    ids = {run.id for run in runs}
    last = status["last_instance_id"]
    if status["status"] not in (None, "running", "succeeded") and last not in ids:
        c = views.requests.c  # it failed before its work began, or someone has dealt with it
        mine = (c.job_id == status["job_id"], c.instance_id == last, c.action == "abandon")
        if not reports.rows(connection, views.requests, *mine):
            ids.add(last)
    for id in sorted(ids):
        for run in reports.by_ids(connection, views.instances, [id]):
            if run["status"] in OF_RUNS:
                yield _unsuccessful(run)


def _unsuccessful(run: Row) -> Problem:
    id, status = run["id"], run["status"]
    ended = {"dead": "was found dead", "failed": "failed"}.get(status, f"was {status}")
    again = "run it again with the same params" if run["params"] else "run it again"
    give_up = f", or: etlmanage abandon {id}" if run["is_open"] else "."
    why = _first_line(run["message"] or f"return code {run['return_code']}")
    text = f"Instance {id} {ended.replace('_', ' ')} at {_at(run['ended_at'])}: {why}"
    return _problem(run, status, text, f"See etlmanage show {id}, then {again}{give_up}", id)


def _of_source(connection: Connection, status: Row, source: Row) -> Iterator[Problem]:
    name = repr(source["source"]) + f" of {source['job']}" * (source["job"] != status["job"])
    if source["failed_increments"] and (first := reports.first_failed(connection, source)):
        more = source["failed_increments"] - 1
        what = f"Increment {first['id']}" + (f" and {more:,} more" if more else "")
        text = f"{what} of source {name} failed: {_first_line(first['message'] or '')}"
        skip = f"etlmanage skip {_arguments(connection, status)} --increment {first['id']}"
        move = f"The next run tries again. To give up: {skip} --reason WHY"
        yield _problem(status, "increments", text, move, first["instance_id"])
    if since := source["held_since"]:
        text = f"Source {name} is held back since {_at(since)} by {_first_line(source['held_by'])}"
        move = "End that transaction in the source, then run the job again."
        yield _problem(status, "held_back", text, move)


def _of_findings(status: Row, rows: list[Row]) -> Iterator[tuple[str, Problem]]:
    """One for all of a kind and source, of which there may be thousands."""
    alike = defaultdict(list)
    for row in rows:
        alike[f"{row['kind']} {row['source_id']} {row['table_name']}"].append(row)
    for topic, (first, *rest) in alike.items():
        more = f" The like holds for {len(rest):,} more, which the view etl_findings lists."
        text = f"{first['kind']}: {first['message']}{more * bool(rest)}"
        yield topic, _problem(status, first["kind"], text, first["move"], first["instance_id"])


def _of_schedule(connection: Connection, status: Row) -> Iterator[Problem]:
    if status["is_overdue"]:
        last, run = status["last_success_at"], status["last_instance_id"]
        text = f"Expected to succeed every {duration_text(status['expect_seconds'])}, and "
        text += f"last did at {_at(last)}." if last else "never has."
        move = "Check its scheduler. If it is gone for good: etlmanage retire "
        move += _arguments(connection, status)
        if status["status"] == InstanceStatus.RUNNING:
            move = f"It is running. See whether it hangs: etlmanage show {run}"
        yield _problem(status, "overdue", text, move)


def _arguments(connection: Connection, status: Row) -> str:
    return jobs.get(connection, status["job_id"]).arguments


def _at(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def _first_line(message: str) -> str:
    line = (message.strip().splitlines() or [""])[0]
    return (line if len(line) <= 200 else f"{line[:200]}..").removesuffix(".") + "."


def duration_text(seconds: float) -> str:
    """The two largest units, as a duration is written in a job: "45s", "3m 20s", "2d 4h"."""
    if seconds < 10:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = list(zip((*divmod(hours, 24), minutes, rest), "dhms", strict=True))
    largest = next(place for place, (number, _) in enumerate(parts) if number)
    return " ".join(f"{number}{unit}" for number, unit in parts[largest : largest + 2] if number)
