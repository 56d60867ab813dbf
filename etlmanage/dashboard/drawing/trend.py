"""The points of a job's charts, for charts.js.

No text of a user goes into them, because the chart library reads text as markup. Ids go only into
addresses, because JavaScript rounds numbers above 2^53.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from datetime import datetime, time
from functools import partial

from flask import url_for
from sqlalchemy import Connection

from etlmanage.dashboard import queries
from etlmanage.dashboard.drawing.outliers import usual_maximum
from etlmanage.dashboard.reader import Reader
from etlmanage.dashboard.wording import counted, duration, moment
from etlmanage.ledger.rows import Values
from etlmanage.model.frozen import frozen
from etlmanage.model.records import STANDARD_COUNTS

RUNS = 100
"""How many runs one page shows."""

MOST_RUNS = 1000
"""With more than this, the chart of all time shows GROUPS sums instead."""

GROUPS = 200

_COUNTS = [f"count_{name}" for name in STANDARD_COUNTS]


@frozen
class Trend:
    """A job's runs over time."""

    job_id: int
    runs: list[Values]
    """The runs that are drawn singly, newest first. Beside `groups`, only the unsuccessful ones."""
    groups: list[Values] = field(default_factory=list)
    """Sums of neighbouring runs, where there are too many to draw."""
    purged: list[Values] = field(default_factory=list)
    """The daily sums that purge has kept."""
    older: int | None = None
    """The `before` of the page behind this one, if there is one."""

    @property
    def purged_runs(self) -> int:
        return sum(day["runs"] for day in self.purged)

    @property
    def total(self) -> int:
        if self.groups:
            return sum(group["runs"] for group in self.groups) + self.purged_runs
        return len(self._ended) + self.purged_runs

    @property
    def failures(self) -> int:
        in_groups = sum(group["failures"] for group in self.groups)
        unsuccessful = [run for run in self._ended if run["status"] != "succeeded"]
        purged = sum(day["failures"] for day in self.purged)
        return (in_groups or len(unsuccessful)) + purged

    @property
    def _ended(self) -> list[Values]:
        return [run for run in self.runs if run["status"] != "running"]

    def points(self) -> Values:
        """The points of the lines `runs` and `purged`, and `marks` for what did not succeed.

        `most_seconds` and `most_rows` are the greatest values that the axes must reach.
        """
        ended = sorted(self._ended, key=lambda run: run["started_at"])
        marks = [_run_point(run) for run in ended if run["status"] != "succeeded"]
        runs = [] if self.groups else [_run_point(run) for run in ended]
        for group in self.groups:
            list_of_runs = url_for("job", id=self.job_id, runs_before=group["last_id"] + 1)
            point = _mean_point(group, group["started_at"], href=list_of_runs)
            runs.append(point)
            if group["failures"] and not self.runs:
                last_failure = url_for("instance", id=group["last_failed_id"])
                marks.append(_failure_mark(group, point, href=last_failure))
        purged = []
        for day in self.purged:
            noon = datetime.combine(day["day"], time(12))
            point = _mean_point(day, noon, href=None)
            purged.append(point)
            if day["failures"]:
                marks.append(_failure_mark(day, point, href=None))
        on_lines = runs + purged
        return {
            "runs": runs,
            "purged": purged,
            "marks": marks,
            "most_seconds": _most_seconds(on_lines),
            "most_rows": usual_maximum(max(point[name] for name in _COUNTS) for point in on_lines),
        }


def latest(reader: Reader, job_id: int, before: int | None) -> Trend:
    """One page of a job's runs: the last ones before the id `before`, or the newest."""
    runs = _read_runs(reader, partial(queries.runs, job_id=job_id, limit=RUNS + 1, before=before))
    older = runs[RUNS - 1]["id"] if len(runs) > RUNS else None
    return Trend(job_id=job_id, runs=runs[:RUNS], older=older)


def all_time(reader: Reader, job_id: int) -> Trend:
    """Every run or, of too many, sums. Failures are summed only if they alone are too many."""
    limit = MOST_RUNS + 1
    purged = reader.read(lambda connection, _: queries.purged_days(connection, job_id))
    runs = _read_runs(reader, partial(queries.runs, job_id=job_id, limit=limit))
    if len(runs) < limit:
        return Trend(job_id=job_id, runs=runs, purged=purged)
    runs = _read_runs(reader, partial(queries.other_than_succeeded, job_id=job_id, limit=limit))
    if len(runs) >= limit:
        runs = []
    groups = reader.read_history(partial(queries.summed_runs, job_id=job_id, groups=GROUPS))
    return Trend(job_id=job_id, runs=runs, groups=groups, purged=purged)


def _read_runs(reader: Reader, query: Callable[[Connection], list[Values]]) -> list[Values]:
    return reader.read(lambda connection, states: states.runs(query(connection)))


def _most_seconds(points: list[Values]) -> float | None:
    """The longest usual duration. However many runs fail at once, the successes stay in view."""
    successes = [point for point in points if point["status"] == "succeeded"]
    longest = [usual_maximum(point["seconds"] for point in some) for some in (points, successes)]
    return max(filter(None, longest), default=None)


def _run_point(run: Values) -> Values:
    took = "" if run["seconds"] is None else f", {duration(run['seconds'])}"
    return {
        "at": _chart_time(run["started_at"]),
        "title": f"Instance {run['id']}, {moment(run['started_at'])}",
        "text": run["status"].replace("_", " ") + took,
        "href": url_for("instance", id=run["id"]),
        **{name: run[name] for name in ("status", "seconds", *_COUNTS)},
    }


def _mean_point(sums: Values, when: datetime, href: str | None) -> Values:
    """The point for the mean of a group or a purged day. Its duration is that of the successes."""
    succeeded = sums["runs"] - sums["failures"]
    seconds = float(sums["total_seconds"]) / succeeded if succeeded else None
    stretch = f"purged, {sums['day']}" if "day" in sums else f"from {moment(when)}"
    return {
        "at": _chart_time(when),
        "title": f"{counted(sums['runs'], 'run')}, {stretch}",
        "text": f"mean {duration(seconds)}",
        "href": href,
        "status": "succeeded" if succeeded else "failed",
        "seconds": seconds,
        **{name: float(sums[name]) / sums["runs"] for name in _COUNTS},
    }


def _failure_mark(sums: Values, mean: Values, href: str | None) -> Values:
    return {**mean, "status": "failed", "text": f"{sums['failures']:,} unsuccessful", "href": href}


def _chart_time(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S.%f}"[:-3]  # to the millisecond
