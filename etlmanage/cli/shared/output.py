"""Rows as a table for people, or as CSV and JSON for programs.

Text that comes from users is never taken for markup, a terminal's control codes or a formula.
Whatever a command has put together, a password in it is masked here.
"""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime
from typing import Any

from rich.box import Box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from etlmanage.model.frozen import frozen
from etlmanage.monitor.reports import Row
from etlmanage.secrets.masking import mask_output

FORMATS = ("table", "csv", "json")
TABLE_ROWS = 30

# rich has no cell that spans a table. So it draws a line of this character between rows, and the
# row's notes replace that line. No cell holds the character, since it is not printable.
_ROW_SEPARATOR = "\ue000"
_BOX_LINES = [
    "    ",  # top
    "    ",  # head
    " -- ",  # under the head
    "    ",  # middle
    _ROW_SEPARATOR * 4,  # between rows
    "    ",  # over the foot
    "    ",  # foot
    "    ",  # bottom
]
_BOX = Box("\n".join(_BOX_LINES), ascii=True)

_COLOURS = {
    "succeeded": "green",
    "done": "green",
    "failed": "bold red",
    "dead": "bold red",
    "missing": "bold red",
    "stopped": "yellow",
    "rolled_back": "yellow",
    "skipped": "yellow",
    "running": "cyan",
    "queued": "cyan",
}


@frozen
class Column:
    title: str
    cell: Callable[[Row], object]
    """Gives a row's value: text, a whole number, a time, rich's Text, or None."""
    right: bool = False
    """Whether it is aligned to the right."""
    wraps: bool = False
    """Whether it gives way when the table is too wide."""
    optional: bool = False
    """Whether it is left out when no row has a value for it."""
    below: bool = False
    """Whether it is a note under the row, across the whole table."""


def printable(text: str, keep: str = "") -> str:
    """Mask passwords, and escape the characters that would steer a terminal, except for `keep`."""
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1]
        for char in mask_output(text)
    )


def text(value: object, style: str = "") -> Text:
    """Format a value for people: a time to the minute, and a number with separators."""
    if isinstance(value, Text):
        return value
    if value is None:
        return Text("", style)
    if isinstance(value, datetime):
        value = f"{value:%Y-%m-%d %H:%M}"
    elif isinstance(value, int):
        value = f"{value:,}"
    return Text(printable(str(value)), style)


def coloured(status: str | None) -> Text:
    return text(status, _COLOURS.get(status or "", ""))


def say(*parts: str | Text, style: str = "") -> None:
    """Print one line. Only the terminal wraps it, so that a command in it can be copied."""
    _draw(Text.assemble(*map(text, parts), style=style), soft_wrap=True)


def say_lines(lines: str) -> None:
    """Print text with its line breaks, such as a traceback. Only the terminal wraps it."""
    _draw(Text(printable(lines, keep="\n")), soft_wrap=True)


def facts(values: Mapping[str, object]) -> None:
    """Print names and their values in two columns, without those whose value is empty or zero."""
    grid = Table.grid(padding=(0, 2, 0, 0))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in values.items():
        if value:
            grid.add_row(f"  {name}", text(value))
    _draw(grid)


def table(rows: Sequence[Row], columns: Sequence[Column]) -> None:
    """Print a table, with each row's notes under it."""
    rendered = _render(_table_without_notes(rows, columns))
    rendered_rows = re.split(f".*{_ROW_SEPARATOR}.*\n", rendered)  # the first has the head too
    note_columns = [column for column in columns if column.below]
    for row, rendered_row in zip(rows, rendered_rows, strict=True):
        _write(rendered_row)
        for column in note_columns:
            if note := column.cell(row):
                _draw(Padding(text(note, "dim"), (0, 0, 0, 6), expand=False))


def _table_without_notes(rows: Sequence[Row], columns: Sequence[Column]) -> Table:
    grid = Table(box=_BOX, show_edge=False, show_lines=True, pad_edge=False, padding=(0, 1, 0, 0))
    cells_by_column = []
    for column in columns:
        if column.below:
            continue
        cells = [text(column.cell(row)) for row in rows]
        if column.optional and not any(cells):
            continue
        cells_by_column.append(cells)
        grid.add_column(
            column.title,
            justify="right" if column.right else "left",
            no_wrap=not column.wraps,
            overflow="fold",
        )
    for cells_of_row in zip(*cells_by_column, strict=True):
        grid.add_row(*cells_of_row)
    return grid


def _draw(renderable: RenderableType, *, soft_wrap: bool = False) -> None:
    _write(_render(renderable, soft_wrap=soft_wrap))


def _render(renderable: RenderableType, *, soft_wrap: bool = False) -> str:
    """Return what rich would print, without spaces at the ends of lines."""
    on_terminal = sys.stdout.isatty()
    console = Console(force_terminal=on_terminal, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        console.print(renderable, soft_wrap=soft_wrap)
    return re.sub(r"(?m) +$", "", captured.get())


def _write(lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(lines.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()  # ahead of what a program that runs next prints


def fetch_limit(form: str, limit: int | None) -> int | None:
    """Return how many rows to fetch. A table gets one more than it shows, to know it is cut."""
    return TABLE_ROWS + 1 if limit is None and form == "table" else limit


def listing(
    form: str,
    rows: Iterable[Row],
    *,
    names: Sequence[str],
    columns: Callable[[list[Row]], Sequence[Column]],
    empty: str,
    cut: slice = slice(None),
) -> None:
    """Print rows in the given format.

    `names` are the columns for programs, and `columns` gives those of a table for its rows. A table
    shows only `cut` of the rows, and the text `empty` stands in for one without any.
    """
    if form != "table":
        export(form, rows, names)
        return
    all_rows = list(rows)
    shown = all_rows[cut]
    if not shown:
        say(empty)
        return
    table(shown, columns(shown))
    if len(shown) < len(all_rows):
        say("There are more. Pass --limit N, or --format csv or json for all.", style="dim")


def export(form: str, rows: Iterable[Row], names: Sequence[str]) -> None:
    """Print rows as CSV or JSON, each as it comes, so that memory does not grow with them."""
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    if form == "csv":
        _export_csv(map(_masked, rows), names)
    else:
        _export_json(map(_masked, rows))
    sys.stdout.flush()


def _masked(row: Row) -> Row:
    return {
        name: mask_output(value) if isinstance(value, str) else value for name, value in row.items()
    }


def _export_csv(rows: Iterable[Row], names: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(names)
    on_terminal = sys.stdout.isatty()
    for row in rows:
        cells = [_csv_cell(row[name]) for name in names]
        if on_terminal:
            cells = [printable(cell, keep="\n\t") for cell in cells]
        writer.writerow(cells)


def _export_json(rows: Iterable[Row]) -> None:
    sys.stdout.write("[")
    separator = "\n"
    for row in rows:
        sys.stdout.write(separator + json.dumps(row, default=_iso_text))
        separator = ",\n"
    sys.stdout.write("\n]\n")


def _iso_text(value: date) -> str:
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    return value.isoformat()


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, date):
        return _iso_text(value)
    if not isinstance(value, str):
        return json.dumps(value)
    # A spreadsheet runs what begins like this, unless it is a plain number.
    begins_like_formula = re.match(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]", value)
    if begins_like_formula and not re.fullmatch(r"-[0-9]+", value):
        return f"'{value}"
    return value
