"""The pages that `show` and `trace` print."""

from __future__ import annotations

from collections.abc import Mapping

from rich.table import Table
from rich.text import Text

from etlmanage.cli import columns, output
from etlmanage.cli.columns import label, took
from etlmanage.cli.output import Column, coloured, printable, say, text
from etlmanage.control.reports import Shown
from etlmanage.model.records import STANDARD_COUNTS
from etlmanage.model.wording import counted
from etlmanage.monitor.reports import Row

_SOME, _LOG_LINES = 10, 40


def instance(shown: Shown, *, whole: bool) -> None:
    """Unless `whole`, long lists are cut short, and keep what went wrong."""
    run = shown.instance
    say(text(f"Instance {run['id']} of {label(run)}: ", "bold"), coloured(run["status"]))
    _facts(_facts_of(shown))
    if shown.descendants:
        tree = _tree(run, shown.descendants)
        rows = _section("Steps and children", tree, None if whole else output.TABLE_ROWS)
        named = Column("job", lambda row: row["branch"], wraps=True)
        output.table(
            rows, [named if one is columns.JOB else one for one in columns.instances(rows)]
        )
    if sourced := [row for row in shown.increments if row["source"] is not None]:
        rows = _section("Increments", sourced, None if whole else _SOME)
        output.table(rows, columns.increments(rows))
    if shown.skipped_items:
        rows = _section("Skipped items", shown.skipped_items, None if whole else _SOME)
        output.table(rows, columns.skipped_items(rows))
    if run["log"]:
        lines = run["log"].split("\n")
        some = lines if whole else lines[-_LOG_LINES:]
        cut = f": its last {len(some)} of {len(lines)} lines, and --all shows them all"
        say()
        say(text("Log", "bold"), cut * (some != lines))
        output.draw(Text(printable("\n".join(some), "\n")), soft_wrap=True)
    if run["traceback"]:
        say()
        output.draw(Text(printable(run["traceback"].rstrip(), "\n")), soft_wrap=True)


def _facts_of(shown: Shown) -> dict[str, object]:
    run = shown.instance
    counts = {**{name: run[f"count_{name}"] for name in STANDARD_COUNTS}, **shown.counters}
    duration, memory = took(run["duration_seconds"]), run["peak_memory_bytes"]
    is_unresolved = run["is_open"] and run["status"] != "running"
    return {
        "message": run["message"] and Text(printable(run["message"], "\n")),
        "return code": run["return_code"] and str(run["return_code"]),
        "next": is_unresolved
        and f"Run the job again, or: etlmanage abandon {run['id']} (etlmanage check says more)",
        "resumed by": run["resumed_by"] and f"instance {run['resumed_by']}",
        "part of": " > ".join(f"{one['job']} ({one['id']})" for one in shown.ancestors),
        "started": _exact(run["started_at"]),
        "ended": run["ended_at"]
        and _exact(run["ended_at"]) + (f" ({duration})" if duration else ""),
        "counts": ", ".join(f"{name} {number:,}" for name, number in counts.items() if number),
        "params": run["params"],
        "version": run["version"],
        "external id": run["external_id"],
        "command": run["command"],
        "process": ", ".join(
            f"{name} {run[column]}"
            for name, column in {"host": "host", "pid": "pid", "user": "os_user"}.items()
            if run[column]
        ),
        "peak memory": memory and f"{memory / 2**20:,.0f} MiB",
        "guid": run["guid"],
        "requests": Text("\n").join(
            text(
                f"{one['action']} by {one['requested_by']} at {_exact(one['requested_at'])}"
                + (f": {one['reason']}" if one["reason"] else "")
            )
            for one in shown.requests
        ),
    }


def lineage(rows: list[Row]) -> None:
    shown = rows[: output.TABLE_ROWS]
    for before, row in zip([None, *shown], shown, strict=False):
        id = row["increment_id"]
        what = f"increment {id}" if id else f"instance {row['instance_id']}"
        made_from = before and id and before["upstream_id"] == id
        title = f"Made from {what}" if made_from else what.capitalize()
        if before:
            say()
        say(text(f"{title} of {label(row)}: ", "bold"), coloured(row["status"]))
        by = row["instance_id"] and id and f"instance {row['instance_id']}"
        _facts(
            {
                "source": row["source"] and f"{row['source']} ({row['source_kind']})",
                "range": row["range_start"] and f"{row['range_start']} .. {row['range_end']}",
                "file": row["file_path"],
                "key": None if row["file_path"] or row["upstream_id"] else row["item_key"],
                "output": row["count_output"],
                "run": by,
                "ended": row["ended_at"] and _exact(row["ended_at"]),
                "version": row["version"],
                "replays": (row["generation"] or 1) - 1,
                "stale": row["is_stale"] and "Its input has changed. The job's next run follows.",
            }
        )
    if len(shown) < len(rows):
        say("There are more. Pass --format csv or json for all.", style="dim")


def _exact(time: object) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _facts(facts: Mapping[str, object]) -> None:
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        if value:
            grid.add_row(f"  {name}", text(value))
    output.draw(grid)


def _section(title: str, rows: list[Row], limit: int | None) -> list[Row]:
    """Prints the heading, and returns the rows to show under it."""
    say()
    if limit is None or len(rows) <= limit:
        say(title, style="bold")
        return rows
    say(text(title, "bold"), f" ({limit} of {counted(len(rows), 'row')}; --all shows all)")
    fine = ("succeeded", "done")
    worst_first = sorted(range(len(rows)), key=lambda place: rows[place].get("status") in fine)
    return [rows[place] for place in sorted(worst_first[:limit])]


def _tree(root: Row, descendants: list[Row]) -> list[Row]:
    """Each instance after its parent, with its indented name as `branch`."""
    children: dict[int, list[Row]] = {}
    for row in descendants:
        children.setdefault(row["parent_id"], []).append(row)
    ordered, waiting = [], [(root, root, -1)]
    while waiting:
        row, parent, depth = waiting.pop()
        name = row["job"].removeprefix(f"{parent['job']}/") if row["is_step"] else label(row)
        ordered.append({**row, "branch": "  " * depth + name})
        waiting += [(child, row, depth + 1) for child in reversed(children.pop(row["id"], []))]
    return ordered[1:]
