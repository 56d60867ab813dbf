"""`etlmanage mirror`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from etlmanage.cli.shared import options, output
from etlmanage.cli.shared.commands import Failure, command, control
from etlmanage.cli.shared.output import Column, say
from etlmanage.errors import EtlManageError, WorkFailed
from etlmanage.model.wording import counted
from etlmanage.secrets.error_text import describe

if TYPE_CHECKING:
    from rich.progress import Progress

    from etlmanage.mirror.results import Mirrored

_FROM_ENVIRONMENT = "env:"


def _url(ctx: click.Context, _: click.Parameter, given: str) -> str:
    if ctx.resilient_parsing or not given.startswith(_FROM_ENVIRONMENT):
        return given
    name = given.removeprefix(_FROM_ENVIRONMENT)
    if url := os.environ.get(name):
        return url
    raise click.BadParameter(f"The environment has no variable {name}. Export it.")


@command("mirror", example="etlmanage mirror shop env:SHOP_URL postgresql://dwh/raw 'order*'")
@options.job()
@click.argument("source", callback=_url)
@click.argument("target", callback=_url)
@click.argument("names", nargs=-1, metavar="[TABLE]...")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave tables out. Repeatable.")
@click.option(
    "--exclude-column",
    "exclude_columns",
    multiple=True,
    metavar="TABLE.COLUMN",
    help="Never read this column. Repeatable.",
)
@click.option(
    "--query",
    "queries",
    nargs=2,
    multiple=True,
    metavar="NAME SQL",
    help="Mirror a query as the table NAME. Repeatable.",
)
@click.option("--target-schema", metavar="NAME", help="Default: the target's default schema.")
@click.option(
    "--max-share",
    type=click.FloatRange(0, 1),
    default=0.5,
    metavar="X",
    help="By how much a table may shrink unasked. Default: 0.5.",
)
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Tables at a time. Default: 1."
)
@options.work_item
@click.option(
    "--expect-every", metavar="DURATION", help="Let check report the job if it succeeds less often."
)
@options.dry_run
def mirror(names: tuple[str, ...], queries: tuple[tuple[str, str], ...], **request: Any) -> None:
    """Keep tables of TARGET equal to those of SOURCE.

    New, changed and deleted rows follow, and so do columns. SOURCE and TARGET are URLs, or env:NAME
    for one in the environment. TABLE is a name or a pattern, such as 'order*' or 'sales.*'. Without
    any, and without --query, it is every table of the default schema.
    """
    tables: list[Any] = [*names, *({name: sql} for name, sql in queries)]
    report = _Report(is_dry_run=request["dry_run"])
    try:
        with report:
            control().mirror(tables=tables or None, watcher=report, **request)
    except WorkFailed:
        if not report.failures:
            raise
    report.say_summary()
    for name, error in report.failures.items():
        reason = str(error) if isinstance(error, EtlManageError) else describe(error)
        Failure(f"{name}: {reason}").show()
    if report.failures:
        sys.exit(1)


class _Report(ExitStack):
    """Gathers each table's outcome. In a terminal it shows progress meanwhile."""

    def __init__(self, *, is_dry_run: bool) -> None:
        super().__init__()
        self._is_dry_run = is_dry_run
        self._results: dict[str, Mirrored] = {}
        self.failures: dict[str, BaseException] = {}
        self._bar: Progress | None = None
        self._rows = 0

    def begins(self, names: Sequence[str]) -> None:
        if not sys.stderr.isatty():
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        doing = TextColumn("{task.description}", markup=False)
        bar = Progress(
            BarColumn(), MofNCompleteColumn(), doing, console=Console(stderr=True), transient=True
        )
        self._bar = self.enter_context(bar)
        self._task = bar.add_task("", total=len(names))

    def works_on(self, name: str, rows: int = 0) -> None:
        self._rows = self._rows + rows if rows else 0
        if self._bar:
            written = f": {counted(self._rows, 'row')} written" if self._rows else ""
            self._bar.update(self._task, description=output.printable(name + written))

    def is_done_with(self, name: str, outcome: Mirrored | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self.failures[name] = outcome
        else:
            self._results[name] = outcome
        if self._bar:
            self._bar.advance(self._task)

    def say_summary(self) -> None:
        results = dict(sorted(self._results.items()))
        if self._is_dry_run:
            for result in results.values():
                for statement in result.ddl:
                    click.echo(f"{output.printable(statement)};")
        rows = [{"table": name, "result": result} for name, result in results.items()]
        if rows:
            output.table(rows, _columns())
        if self._is_dry_run:
            say("Nothing was changed.")


def _columns() -> list[Column]:
    def number(name: str) -> Column:
        return Column(title=name, cell=lambda row: getattr(row["result"], name), right=True)

    return [
        Column(title="table", cell=lambda row: row["table"], wraps=True),
        number("rows"),
        number("inserted"),
        number("deleted"),
        Column(title="note", cell=lambda row: _note(row["result"]), optional=True),
    ]


def _note(result: Mirrored) -> str | None:
    if result.is_gone:
        return "gone from the source"
    if result.is_new:
        return "created"
    return "altered" if result.ddl else None
