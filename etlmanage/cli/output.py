"""Rows as a table for people, or as CSV and JSON for programs. Users' text stays text."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from rich.box import Box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from etlmanage.monitor.reports import Row

FORMATS = ("table", "csv", "json")
TABLE_ROWS = 30

# rich has no cell that spans a table. So it draws a line of this character between rows, and the
# row's notes replace that line. No cell holds the character, since it is not printable.
_SEAM = "\ue000"
_BOX = Box("\n".join(["    ", "    ", " -- ", "    ", _SEAM * 4, *["    "] * 3]), ascii=True)

_COLOURS = {
    **dict.fromkeys(("succeeded", "done"), "green"),
    **dict.fromkeys(("failed", "dead", "missing"), "bold red"),
    **dict.fromkeys(("stopped", "rolled_back", "skipped"), "yellow"),
    **dict.fromkeys(("running", "queued"), "cyan"),
}


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], object]
    """Text, a whole number, a time, rich's Text, or None."""
    right: bool = False
    wraps: bool = False
    """Whether it gives way when the table is too wide."""
    optional: bool = False
    """Left out when no row has a value for it."""
    below: bool = False
    """A note under the row, across the whole table."""


def printable(text: str, keep: str = "") -> str:
    """With escapes in place of the characters that would steer a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, datetime):
        value = f"{value:%Y-%m-%d %H:%M}"
    elif isinstance(value, int):
        value = f"{value:,}"
    return Text("" if value is None else printable(str(value)), style)


def coloured(status: str | None) -> Text:
    return text(status, _COLOURS.get(status or "", ""))


def say(*parts: str | Text, style: str = "") -> None:
    """One line, which only the terminal wraps, so that a command in it can be copied."""
    draw(Text.assemble(*map(text, parts), style=style), soft_wrap=True)


def draw(what: RenderableType, *, soft_wrap: bool = False) -> None:
    write(_rendered(what, soft_wrap=soft_wrap))


def write(lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(lines.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()  # ahead of what a program that runs next prints


def table(rows: Sequence[Row], columns: Sequence[Column]) -> None:
    drawn = Table(box=_BOX, show_edge=False, show_lines=True, pad_edge=False, padding=(0, 1, 0, 0))
    cells = []
    for column in columns:
        values = [text(column.cell(row)) for row in rows]
        if not column.below and (any(values) or not column.optional):
            cells.append(values)
            drawn.add_column(
                column.title,
                justify="right" if column.right else "left",
                no_wrap=not column.wraps,
                overflow="fold",
            )
    for values_of_row in zip(*cells, strict=True):
        drawn.add_row(*values_of_row)
    for row, lines in zip(rows, re.split(f".*{_SEAM}.*\n", _rendered(drawn)), strict=True):
        write(lines)
        for note in filter(None, (column.cell(row) for column in columns if column.below)):
            draw(Padding(text(note, "dim"), (0, 0, 0, 6), expand=False))


def _rendered(what: RenderableType, *, soft_wrap: bool = False) -> str:
    on_terminal = sys.stdout.isatty()
    console = Console(force_terminal=on_terminal, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        console.print(what, soft_wrap=soft_wrap)
    return re.sub(r"(?m) +$", "", captured.get())


def fetch_limit(form: str, limit: int | None) -> int | None:
    """One more than a table shows, by which it knows that it was cut short."""
    return TABLE_ROWS + 1 if limit is None and form == "table" else limit


def listing(
    form: str,
    rows: Iterable[Row],
    names: Sequence[str],
    columns: Callable[[list[Row]], Sequence[Column]],
    *,
    empty: str,
    cut: slice | None = None,
) -> None:
    """`names` are the columns for programs. A table shows only `cut` of the rows."""
    if form != "table":
        export(form, rows, names)
        return
    found = list(rows)
    shown = found[cut or slice(None)]
    if not shown:
        say(empty)
        return
    table(shown, columns(shown))
    if len(shown) < len(found):
        say("There are more. Pass --limit N, or --format csv or json for all.", style="dim")


def export(form: str, rows: Iterable[Row], names: Sequence[str]) -> None:
    """Written as they come, so that memory does not grow with their number."""
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    if form == "csv":
        writer = csv.writer(sys.stdout)
        writer.writerow(names)
        on_terminal = sys.stdout.isatty()
        for row in rows:
            cells = (_csv_cell(row[name]) for name in names)
            writer.writerow((printable(cell, "\n\t") for cell in cells) if on_terminal else cells)
    else:
        sys.stdout.write("[")
        for place, row in enumerate(rows):
            sys.stdout.write(f"{',' if place else ''}\n{json.dumps(row, default=_iso)}")
        sys.stdout.write("\n]\n")
    sys.stdout.flush()


def _iso(value: date) -> str:
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    return value.isoformat()


def _csv_cell(value: Any) -> str:
    if isinstance(value, date):
        return _iso(value)
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value)
    # A spreadsheet runs what begins like this, unless it is a plain number.
    is_formula = re.match(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"-[0-9]+", value) else value
