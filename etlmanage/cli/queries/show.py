"""`etlmanage show`."""

from __future__ import annotations

import click
from rich.text import Text

from etlmanage.cli.shared import columns, options, output
from etlmanage.cli.shared.columns import brief, exact_time, label
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import Column, coloured, printable, say, text
from etlmanage.control.queries.show import Shown
from etlmanage.ledger.schema import views
from etlmanage.model.records import STANDARD_COUNTS
from etlmanage.model.wording import counted
from etlmanage.monitor.reports import Row

_SECTION_ROWS = 10
_LOG_LINES = 40

_JOB_IN_TREE = Column(title="job", cell=lambda row: row["indented_name"], wraps=True)
_SKIPPED_ITEM_COLUMNS = [
    columns.id_column("run", "instance_id"),
    columns.id_column("place", "place"),
    Column(title="item", cell=lambda row: brief(row["item"]), wraps=True),
    Column(title="error", cell=lambda row: brief(row["error"]), wraps=True),
]


@command("show", example="etlmanage show 812")
@options.instance_id
@click.option("--all", "whole", is_flag=True, help="Do not cut long lists short.")
@options.formats()
def show(id: int, whole: bool, form: str) -> None:
    """Show one instance, with its tree, counters and traceback.

    CSV and JSON hold the instance, and then its descendants.
    """
    shown = control().show(id)
    if form == "table":
        _say_instance(shown, whole=whole)
    else:
        output.export(form, [shown.instance, *shown.descendants], views.names(views.instances))


def _say_instance(shown: Shown, *, whole: bool) -> None:
    """Print the whole page. Unless `whole`, long lists are cut short, and keep what went wrong."""
    run = shown.instance
    say(text(f"Instance {run['id']} of {label(run)}: ", "bold"), coloured(run["status"]))
    output.facts(_facts(shown))
    if shown.descendants:
        tree = _tree(run, shown.descendants)
        rows = _begin_section("Steps and children", tree, None if whole else output.TABLE_ROWS)
        output.table(rows, columns.for_instances(job=_JOB_IN_TREE))
    if of_sources := [row for row in shown.increments if row["source"] is not None]:
        rows = _begin_section("Increments", of_sources, None if whole else _SECTION_ROWS)
        output.table(rows, columns.for_increments(rows))
    if shown.skipped_items:
        limit = None if whole else _SECTION_ROWS
        rows = _begin_section("Skipped items", shown.skipped_items, limit)
        output.table(rows, _SKIPPED_ITEM_COLUMNS)
    if run["log"]:
        _say_log(run["log"], whole=whole)
    if run["traceback"]:
        say()
        output.say_lines(run["traceback"].rstrip())


def _facts(shown: Shown) -> dict[str, object]:
    """Collect the facts at the head of the page. Those that are empty are not printed."""
    run = shown.instance
    memory = run["peak_memory_bytes"]
    return {
        "message": Text(printable(run["message"] or "", keep="\n")),
        "return code": str(run["return_code"]) if run["return_code"] else None,
        "next": _next_move(run),
        "resumed by": f"instance {run['resumed_by']}" if run["resumed_by"] else None,
        "part of": " > ".join(f"{row['job']} ({row['id']})" for row in shown.ancestors),
        "started": exact_time(run["started_at"]),
        "ended": _ended(run),
        "counts": _counts(shown),
        "params": run["params"],
        "version": run["version"],
        "external id": run["external_id"],
        "command": run["command"],
        "process": _process(run),
        "peak memory": f"{memory / 2**20:,.0f} MiB" if memory else None,
        "guid": run["guid"],
        "requests": Text("\n").join(_request(row) for row in shown.requests),
    }


def _next_move(run: Row) -> str | None:
    if run["is_open"] and run["status"] != "running":
        return f"Run the job again, or: etlmanage abandon {run['id']} (etlmanage check says more)"
    return None


def _ended(run: Row) -> str | None:
    if not run["ended_at"]:
        return None
    time = exact_time(run["ended_at"])
    duration = columns.duration(run["duration_seconds"])
    return f"{time} ({duration})" if duration else time


def _counts(shown: Shown) -> str:
    counts = {name: shown.instance[f"count_{name}"] for name in STANDARD_COUNTS}
    counts.update(shown.counters)
    return ", ".join(f"{name} {number:,}" for name, number in counts.items() if number)


def _process(run: Row) -> str:
    parts = {"host": run["host"], "pid": run["pid"], "user": run["os_user"]}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value)


def _request(row: Row) -> Text:
    line = f"{row['action']} by {row['requested_by']} at {exact_time(row['requested_at'])}"
    return text(f"{line}: {row['reason']}" if row["reason"] else line)


def _say_log(log: str, *, whole: bool) -> None:
    lines = log.split("\n")
    say()
    if whole or len(lines) <= _LOG_LINES:
        say(text("Log", "bold"))
        output.say_lines(log)
    else:
        note = f": its last {_LOG_LINES} of {len(lines)} lines, and --all shows them all"
        say(text("Log", "bold"), note)
        output.say_lines("\n".join(lines[-_LOG_LINES:]))


def _begin_section(title: str, rows: list[Row], limit: int | None) -> list[Row]:
    """Print a heading, and return the rows to show under it, in their order.

    If there are more than `limit`, those that went wrong are preferred.
    """
    say()
    if limit is None or len(rows) <= limit:
        say(title, style="bold")
        return rows
    say(text(title, "bold"), f" ({limit} of {counted(len(rows), 'row')}; --all shows all)")
    went_wrong = []
    went_well = []
    for index, row in enumerate(rows):
        if row.get("status") in ("succeeded", "done"):
            went_well.append(index)
        else:
            went_wrong.append(index)
    kept = (went_wrong + went_well)[:limit]
    return [rows[index] for index in sorted(kept)]


def _tree(root: Row, descendants: list[Row]) -> list[Row]:
    """Order the descendants so that each follows its parent, and give each an `indented_name`."""
    children: dict[int, list[Row]] = {}
    for row in descendants:
        children.setdefault(row["parent_id"], []).append(row)
    ordered = []
    stack = [(child, root, 0) for child in reversed(children.pop(root["id"], []))]
    while stack:
        row, parent, depth = stack.pop()
        name = row["job"].removeprefix(f"{parent['job']}/") if row["is_step"] else label(row)
        ordered.append({**row, "indented_name": "  " * depth + name})
        stack += [(child, row, depth + 1) for child in reversed(children.pop(row["id"], []))]
    return ordered
