"""The `etlmanage` command. Each subcommand parses, makes one `ControlDb` call, and renders."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from etlmanage.cli import (
    dashboard,
    findings,
    ledger,
    listings,
    monitoring,
    options,
    rename,
    runs,
    talend,
    upkeep,
)
from etlmanage.errors import EtlManageError

SECTIONS: dict[str, list[click.Command]] = {
    "Look": [
        listings.status,
        monitoring.check,
        listings.list_instances,
        listings.show,
        listings.increments,
        listings.trace,
        listings.report,
        dashboard.command,
    ],
    "Runs": [runs.run, runs.stop, runs.resume, runs.abandon],
    "Increments": [ledger.replay, ledger.retract, ledger.skip, ledger.mark, ledger.reconcile],
    "Findings": [findings.verify, findings.accept, findings.reset, rename.group],
    "Upkeep": [upkeep.retire, upkeep.purge, upkeep.db, talend.command, upkeep.completion],
}


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except EtlManageError as error:
        raise options.Failure(str(error)) from None
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "etlmanage"
        raise options.Failure(f"{error.format_message()} See: {path} --help", 2) from None


class _Main(options.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _in_one_line():
            return super().invoke(ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{one.name:13}", one.get_short_help_str(62)) for one in commands]
                )


@click.group(
    "etlmanage",
    cls=_Main,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="etlmanage", message="%(prog)s %(version)s")
def main() -> None:
    """Look into and operate the control database of your ETL jobs."""
