"""`etlmanage trace`."""

from __future__ import annotations

import click

from etlmanage.cli.shared import options, output
from etlmanage.cli.shared.columns import exact_time, label
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import coloured, say, text
from etlmanage.ledger.schema import views
from etlmanage.monitor.reports import Row


@command("trace", example="etlmanage trace 4711")
@click.argument("id", type=int)
@options.formats()
def trace(id: int, form: str) -> None:
    """Follow the id in a row back to its window or file.

    ID is the row's increment_id, or an instance's id as job.id or Talend stamps it.
    """
    rows = control().trace(id)
    if form == "table":
        _say_lineage(rows)
    else:
        output.export(form, rows, [*views.names(views.lineage), "awaited_by"])


def _say_lineage(rows: list[Row]) -> None:
    previous = None
    for row in rows[: output.TABLE_ROWS]:
        if previous:
            say()
        say(text(f"{_title(row, previous)} of {label(row)}: ", "bold"), coloured(row["status"]))
        output.facts(_facts(row))
        previous = row
    if len(rows) > output.TABLE_ROWS:
        say("There are more. Pass --format csv or json for all.", style="dim")


def _title(row: Row, previous: Row | None) -> str:
    id = row["increment_id"]
    if not id:
        return f"Instance {row['instance_id']}"
    if row["awaited_by"]:
        return f"Increment {row['awaited_by']} waited for increment {id}"
    if previous and previous["upstream_id"] == id:
        return f"Made from increment {id}"
    return f"Increment {id}"


def _facts(row: Row) -> dict[str, object]:
    """Collect the facts about an increment or instance. Those that are empty are not printed."""
    has_plain_key = not row["file_path"] and not row["upstream_id"]
    is_increment_with_run = row["increment_id"] and row["instance_id"]
    stale_note = "Its input has changed. The job's next run follows."
    return {
        "source": f"{row['source']} ({row['source_kind']})" if row["source"] else None,
        "range": f"{row['range_start']} .. {row['range_end']}" if row["range_start"] else None,
        "file": row["file_path"],
        "key": row["item_key"] if has_plain_key else None,
        "output": row["count_output"],
        "run": f"instance {row['instance_id']}" if is_increment_with_run else None,
        "ended": exact_time(row["ended_at"]) if row["ended_at"] else None,
        "version": row["version"],
        "replays": (row["generation"] or 1) - 1,
        "stale": stale_note if row["is_stale"] else None,
    }
