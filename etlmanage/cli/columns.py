"""Which columns each table shows, and how their values are shortened to fit 80 characters."""

from __future__ import annotations

from datetime import datetime, timezone
from pathlib import PurePath
from typing import Any

from rich.text import Text

from etlmanage.cli.output import Column, coloured, text
from etlmanage.model.records import IncrementRecord, bound_text, job_label
from etlmanage.model.wording import counted, duration_text
from etlmanage.monitor.problems import HELD_BACK_AFTER
from etlmanage.monitor.reports import Row
from etlmanage.secrets.masking import shown


def label(row: Row) -> str:
    return job_label(row["job"], row["work_item"])


def took(seconds: float | None) -> str | None:
    return None if seconds is None else duration_text(max(seconds, 0))


def brief(message: str | None, limit: int = 140) -> str:
    line = " ".join((message or "").split())
    return line if len(line) <= limit else f"{line[: limit - 2]}.."


def piece(row: Row) -> str:
    """Which part of its source an increment is."""
    bounds = [row["range_start"], row["range_end"]]
    if None in bounds:
        if row.get("upstream_id"):
            return f"increment {row['upstream_id']}"
        key = row["item_key"] or (row.get("file_path") and PurePath(row["file_path"]).name)
        return brief(key, 200)
    try:
        times = [datetime.fromisoformat(bound) for bound in bounds if "T" in bound]
    except ValueError:  # a range of Talend's may be any text
        times = []
    if len(times) < 2:
        return " .. ".join(bounds)
    clock = "%H:%M:%S" if any(time.second or time.microsecond for time in times) else "%H:%M"
    start, end = times
    if not any(time.hour or time.minute for time in times) and clock == "%H:%M":
        return f"{start:%Y-%m-%d} .. {end:%Y-%m-%d}"
    day = "" if start.date() == end.date() else "%m-%d " if start.year == end.year else "%Y-%m-%d "
    return f"{start:%Y-%m-%d {clock}} .. {end:{day}{clock}}"


def row_of(record: IncrementRecord) -> Row:
    """A record under the names of etl_increments, as far as the tables show them."""
    start, end = (None if one is None else bound_text(one) for one in (record.start, record.end))
    return {
        **{name: getattr(record, name) for name in ("work_item", "status", "count_output")},
        "job": shown(record.job),
        "source": record.source and shown(record.source),
        "item_key": record.piece.item_key,
        "id": record.id or None,
        "range_start": start,
        "range_end": end,
        "upstream_id": record.piece.upstream_id,
    }


def _id(title: str, name: str, **options: Any) -> Column:
    return Column(
        title, lambda row: None if row[name] is None else str(row[name]), right=True, **options
    )


def _number(title: str, name: str, **options: Any) -> Column:
    return Column(title, lambda row: row[name] or None, right=True, **options)


def _seconds(title: str, name: str, **options: Any) -> Column:
    return Column(title, lambda row: took(row[name]), right=True, **options)


def _time(title: str, name: str) -> Column:
    return Column(title, lambda row: row[name])


def _where_it_differs(rows: list[Row]) -> list[Column]:
    """A job's or source's name is worth its room only where the rows have several."""
    jobs, sources = ({name(row) for row in rows} for name in (label, lambda row: row["source"]))
    if len(jobs) > 1:
        return [JOB]
    return [SOURCE] if len(sources) > 1 else []


JOB = Column("job", label, wraps=True)
SOURCE = Column("source", lambda row: row["source"], wraps=True)
STATUS = Column("status", lambda row: coloured(row["status"]))
PIECE = Column("range (UTC) or key", piece, wraps=True, optional=True)
OUTPUT = _number("output", "count_output")
MESSAGE = Column("message", lambda row: brief(row["message"]), below=True)


def _behind(row: Row) -> Text:
    notes = [text(took(row["behind_seconds"] or None))]
    if row["behind_offsets"]:
        notes.append(text(counted(row["behind_offsets"], "offset")))
    if row["waiting_increments"]:
        notes.append(text(f"{row['waiting_increments']:,} waiting"))
    since = row["held_since"]
    is_held_back = since and datetime.now(timezone.utc) - since >= HELD_BACK_AFTER
    flags = {"held back": is_held_back, "overdue": row["is_overdue"] and not row["retired_at"]}
    notes += [text(name, "bold red") for name, is_set in flags.items() if is_set]
    notes.append(text(row["retired_at"] and "retired", "dim"))
    return Text("\n").join(note for note in notes if note)


def _recount(row: Row) -> str | None:
    return None if row["recount_percent"] is None else f"{row['recount_percent']}%"


def _open(row: Row) -> Text:
    return text(row["open_increments"] or None, "bold red" if row["failed_increments"] else "")


def status(rows: list[Row]) -> list[Column]:
    return [
        JOB,
        _id("run", "last_instance_id"),
        STATUS,
        Column("last success UTC", lambda row: row["last_success_at"] or "never"),
        Column("open", _open, right=True),
        Column("behind", _behind),
        Column("recount", _recount, right=True, optional=True),
        Column(
            "waits", lambda row: row["waits_for"] and f"Waits for {row['waits_for']}.", below=True
        ),
        MESSAGE,
    ]


def instances(rows: list[Row]) -> list[Column]:
    return [
        _id("id", "id"),
        JOB,
        STATUS,
        _time("started UTC", "started_at"),
        _seconds("took", "duration_seconds"),
        OUTPUT,
        MESSAGE,
    ]


def _was_asked(row: Row) -> bool:
    return row["status"] in ("skipped", "queued")


def increments(rows: list[Row]) -> list[Column]:
    return [
        _id("id", "id"),
        *_where_it_differs(rows),
        PIECE,
        STATUS,
        _number("tries", "attempts"),
        _id("run", "instance_id"),
        OUTPUT,
        Column(
            "why",
            lambda row: brief(row["reason"] if _was_asked(row) else row["message"]),
            below=True,
        ),
    ]


def touched(rows: list[Row]) -> list[Column]:
    return [_id("id", "id"), *_where_it_differs(rows), PIECE, _number("rows", "count_output")]


def trend(rows: list[Row]) -> list[Column]:
    return [
        _time("day", "day"),
        JOB,
        _number("runs", "runs"),
        _number("failed", "failures"),
        _seconds("avg", "avg_seconds"),
        _seconds("max", "max_seconds"),
        OUTPUT,
    ]


def failures(rows: list[Row]) -> list[Column]:
    def after(row: Row) -> str | None:
        return "still open" if row["is_open"] else row["resumed_by"] and "resumed"

    return [
        _id("id", "id"),
        JOB,
        STATUS,
        _time("started UTC", "started_at"),
        Column("then", after),
        MESSAGE,
    ]


def slowest(rows: list[Row]) -> list[Column]:
    def drift(row: Row) -> str | None:
        recent, earlier = row["recent_seconds"], row["earlier_seconds"]
        return f"{recent / earlier - 1:+,.0%}" if earlier and recent is not None else None

    return [
        JOB,
        _number("runs", "runs"),
        _seconds("avg", "avg_seconds"),
        _seconds("max", "max_seconds"),
        _seconds("last 7 days", "recent_seconds"),
        Column("drift", drift, right=True, optional=True),
    ]


def gaps(rows: list[Row]) -> list[Column]:
    return [
        _id("id", "increment_id"),
        Column("job, source", lambda row: f"{label(row)}, {row['source']}", wraps=True),
        PIECE,
        STATUS,
        Column("reason", lambda row: brief(row["reason"]), below=True),
    ]


def skipped_items(rows: list[Row]) -> list[Column]:
    return [
        _id("run", "instance_id"),
        _id("place", "place"),
        Column("item", lambda row: brief(row["item"]), wraps=True),
        Column("error", lambda row: brief(row["error"]), wraps=True),
    ]


def verified(rows: list[Row]) -> list[Column]:
    def number(title: str, name: str) -> Column:
        return Column(title, lambda row: row[name], right=True, optional=True)

    sides = [(side, f"{side}_rows") for side in ("source", "target")]
    counts = (
        one for side, name in sides for one in (number(side, name), number("now", f"{name}_now"))
    )
    return [_id("id", "id"), PIECE, *counts, _number("taken", "rows_taken", optional=True)]
