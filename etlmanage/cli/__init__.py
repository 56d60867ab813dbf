"""The `etlmanage` command. Each subcommand parses, makes one `ControlDb` call, and renders.

The modules are named after their commands, and laid out like those of `control/`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from etlmanage.cli import (
    accept,
    completion,
    dashboard,
    db,
    import_talend,
    mark,
    mirror,
    purge,
    reconcile,
    rename,
    retire,
    run,
    stop_resume_abandon,
    verify,
)
from etlmanage.cli.queries import check, increments, list_instances, report, show, status, trace
from etlmanage.cli.replays import replay_retract, reset, skip
from etlmanage.cli.shared.commands import Failure, Group
from etlmanage.errors import EtlManageError

SECTIONS: dict[str, list[click.Command]] = {
    "Look": [
        status.status,
        check.check,
        list_instances.list_instances,
        show.show,
        increments.increments,
        trace.trace,
        report.report,
        dashboard.dashboard,
    ],
    "Runs": [
        mirror.mirror,
        run.run,
        stop_resume_abandon.stop,
        stop_resume_abandon.resume,
        stop_resume_abandon.abandon,
    ],
    "Increments": [
        replay_retract.replay,
        replay_retract.retract,
        skip.skip,
        mark.mark,
        reconcile.reconcile,
    ],
    "Findings": [verify.verify, accept.accept, reset.reset, rename.rename],
    "Upkeep": [
        retire.retire,
        purge.purge,
        db.db,
        import_talend.import_talend,
        completion.completion,
    ],
}
"""The commands, under the headings and in the order of `--help`."""


@contextmanager
def _errors_in_one_line() -> Iterator[None]:
    try:
        yield
    except EtlManageError as error:
        raise Failure(str(error)) from None
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "etlmanage"
        raise Failure(f"{error.format_message()} See: {path} --help", code=2) from None


class _Main(Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_in_one_line():
            return super().invoke(ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            # Names are padded, so that the summaries of all sections line up.
            rows = [(f"{command.name:13}", command.get_short_help_str(62)) for command in commands]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(
    "etlmanage",
    cls=_Main,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="etlmanage", message="%(prog)s %(version)s")
def main() -> None:
    """Look into and operate the control database of your ETL jobs."""
