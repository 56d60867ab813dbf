"""The points of a job's charts, for charts.js.

No text of a user goes into them, because the chart library reads text as markup. Ids go only into
addresses, because JavaScript rounds numbers above 2^53.
"""

from __future__ import annotations

from dataclasses import field
from datetime import datetime, time

from flask import url_for

from etlmanage.dashboard import queries
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.wording import counted, duration, moment
from etlmanage.ledger.rows import Values
from etlmanage.model.frozen import frozen
from etlmanage.model.records import STANDARD_COUNTS

RUNS = 100
"""How many one page shows."""

MOST_RUNS = 1000
"""With more than this, the chart of all time shows GROUPS sums instead."""

GROUPS = 200

_COUNTS = [f"count_{name}" for name in STANDARD_COUNTS]


@frozen
class Trend:
    job_id: int
    runs: list[Values]
    """Those that are drawn one by one, newest first. Beside `groups`, the unsuccessful ones."""
    groups: list[Values] = field(default_factory=list)
    purged: list[Values] = field(default_factory=list)
    older: int | None = None

    @property
    def purged_runs(self) -> int:
        return sum(day["runs"] for day in self.purged)

    @property
    def total(self) -> int:
        kept = sum(group["runs"] for group in self.groups) or len(self._ended)
        return kept + self.purged_runs

    @property
    def failures(self) -> int:
        singly = sum(run["status"] != "succeeded" for run in self._ended)
        kept = sum(group["failures"] for group in self.groups) or singly
        return kept + sum(day["failures"] for day in self.purged)

    @property
    def _ended(self) -> list[Values]:
        return [run for run in self.runs if run["status"] != "running"]

    def points(self) -> dict[str, list[Values]]:
        """`runs` and `purged` are the lines, and `marks` what did not succeed."""
        ended = sorted(self._ended, key=lambda run: run["started_at"])
        marks = [_of_run(run) for run in ended if run["status"] != "succeeded"]
        runs = [] if self.groups else [_of_run(run) for run in ended]
        for group in self.groups:
            listed = url_for("job", id=self.job_id, runs_before=group["last_id"] + 1)
            runs.append(_mean(group, group["started_at"], listed))
            if group["failures"] and not self.runs:
                last = url_for("instance", id=group["last_failed_id"])
                marks.append(_failures(group, runs[-1], last))
        purged = []
        for day in self.purged:
            purged.append(_mean(day, datetime.combine(day["day"], time(12)), None))
            if day["failures"]:
                marks.append(_failures(day, purged[-1], None))
        return {"runs": runs, "purged": purged, "marks": marks}


def latest(reader: Reader, job_id: int, before: int | None) -> Trend:
    runs = reader.read(lambda db, states: states.runs(queries.runs(db, job_id, RUNS + 1, before)))
    older = runs[RUNS - 1]["id"] if len(runs) > RUNS else None
    return Trend(job_id=job_id, runs=runs[:RUNS], older=older)


def all_time(reader: Reader, job_id: int) -> Trend:
    """Every run or, of too many, sums. Failures are summed only if they alone are too many."""
    limit = MOST_RUNS + 1
    purged = reader.read(lambda db, _: queries.purged_days(db, job_id))
    runs = reader.read(lambda db, states: states.runs(queries.runs(db, job_id, limit)))
    if len(runs) < limit:
        return Trend(job_id=job_id, runs=runs, purged=purged)
    runs = reader.read(
        lambda db, states: states.runs(queries.other_than_succeeded(db, job_id, limit))
    )
    groups = reader.read_history(lambda db: queries.summed_runs(db, job_id, GROUPS))
    return Trend(
        job_id=job_id, runs=runs if len(runs) < limit else [], groups=groups, purged=purged
    )


def _of_run(run: Values) -> Values:
    took = "" if run["seconds"] is None else f", {duration(run['seconds'])}"
    return {
        "at": _at(run["started_at"]),
        "title": f"Instance {run['id']}, {moment(run['started_at'])}",
        "text": run["status"].replace("_", " ") + took,
        "href": url_for("instance", id=run["id"]),
        **{name: run[name] for name in ("status", "seconds", *_COUNTS)},
    }


def _mean(sums: Values, when: datetime, href: str | None) -> Values:
    """The duration is that of the successful runs."""
    succeeded = sums["runs"] - sums["failures"]
    seconds = float(sums["total_seconds"]) / succeeded if succeeded else None
    stretch = f"purged, {sums['day']}" if "day" in sums else f"from {moment(when)}"
    return {
        "at": _at(when),
        "title": f"{counted(sums['runs'], 'run')}, {stretch}",
        "text": f"mean {duration(seconds)}",
        "href": href,
        "status": "succeeded" if succeeded else "failed",
        "seconds": seconds,
        **{name: sums[name] / sums["runs"] for name in _COUNTS},
    }


def _failures(sums: Values, mean: Values, href: str | None) -> Values:
    return {**mean, "status": "failed", "text": f"{sums['failures']:,} unsuccessful", "href": href}


def _at(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S.%f}"[:-3]
