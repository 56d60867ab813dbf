"""The columns that several commands show, and how values are shortened to fit 80 characters."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from pathlib import PurePath

from etlmanage.cli.shared.output import Column, coloured
from etlmanage.model.records import job_label
from etlmanage.model.wording import duration_text
from etlmanage.monitor.reports import Row


def label(row: Row) -> str:
    """Name a row's job with its work item."""
    return job_label(row["job"], row["work_item"])


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else duration_text(max(seconds, 0))


def exact_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def brief(message: str | None, limit: int = 140) -> str:
    """Shorten a message to one line of at most `limit` characters."""
    line = " ".join((message or "").split())
    return line if len(line) <= limit else f"{line[: limit - 2]}.."


def _piece(row: Row) -> str:
    """Say which part of its source an increment is."""
    if row["range_start"] is not None and row["range_end"] is not None:
        return _range(row["range_start"], row["range_end"])
    if row.get("upstream_id"):
        return f"increment {row['upstream_id']}"
    key = row["item_key"]
    if not key and row.get("file_path"):
        key = PurePath(row["file_path"]).name
    return brief(key, 200)


def _range(start: str, end: str) -> str:
    if "T" in start and "T" in end:
        with suppress(ValueError):  # a range of Talend's may be any text
            return _time_range(datetime.fromisoformat(start), datetime.fromisoformat(end))
    return f"{start} .. {end}"


def _time_range(start: datetime, end: datetime) -> str:
    """Write a range of times without the parts that are zero in both, or that the end repeats."""
    has_seconds = any(time.second or time.microsecond for time in (start, end))
    has_time_of_day = has_seconds or any(time.hour or time.minute for time in (start, end))
    if not has_time_of_day:
        return f"{start:%Y-%m-%d} .. {end:%Y-%m-%d}"
    clock = "%H:%M:%S" if has_seconds else "%H:%M"
    if start.date() == end.date():
        end_format = clock
    elif start.year == end.year:
        end_format = f"%m-%d {clock}"
    else:
        end_format = f"%Y-%m-%d {clock}"
    return f"{start:%Y-%m-%d {clock}} .. {end:{end_format}}"


def id_column(title: str, name: str) -> Column:
    """Make a column of ids, which have no separators, so that they can be copied."""
    return Column(
        title=title, cell=lambda row: None if row[name] is None else str(row[name]), right=True
    )


def count_column(title: str, name: str, *, optional: bool = False) -> Column:
    """Make a column of counts, in which zero is left blank."""
    return Column(title=title, cell=lambda row: row[name] or None, right=True, optional=optional)


def duration_column(title: str, name: str) -> Column:
    return Column(title=title, cell=lambda row: duration(row[name]), right=True)


def time_column(title: str, name: str) -> Column:
    return Column(title=title, cell=lambda row: row[name])


ID = id_column("id", "id")
JOB = Column(title="job", cell=label, wraps=True)
SOURCE = Column(title="source", cell=lambda row: row["source"], wraps=True)
STATUS = Column(title="status", cell=lambda row: coloured(row["status"]))
STARTED = time_column("started UTC", "started_at")
PIECE = Column(title="range (UTC) or key", cell=_piece, wraps=True, optional=True)
OUTPUT = count_column("output", "count_output")
MESSAGE = Column(title="message", cell=lambda row: brief(row["message"]), below=True)


def job_or_source(rows: list[Row]) -> list[Column]:
    """Choose the job's or the source's column, or neither: it is worth room only if it varies."""
    if len({label(row) for row in rows}) > 1:
        return [JOB]
    if len({row["source"] for row in rows}) > 1:
        return [SOURCE]
    return []


def for_instances(job: Column = JOB) -> list[Column]:
    return [ID, job, STATUS, STARTED, duration_column("took", "duration_seconds"), OUTPUT, MESSAGE]


def for_increments(rows: list[Row]) -> list[Column]:
    return [
        ID,
        *job_or_source(rows),
        PIECE,
        STATUS,
        count_column("tries", "attempts"),
        id_column("run", "instance_id"),
        OUTPUT,
        Column(title="why", cell=_reason_or_message, below=True),
    ]


def _reason_or_message(row: Row) -> str:
    was_asked_for = row["status"] in ("skipped", "queued")
    return brief(row["reason"] or row["message"] if was_asked_for else row["message"])
