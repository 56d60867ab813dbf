"""The arguments and options that several commands have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from etlmanage.cli.shared.commands import URL_KEY
from etlmanage.cli.shared.output import FORMATS
from etlmanage.control import ControlDb
from etlmanage.errors import EtlManageError
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import IncrementStatus, InstanceStatus

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Function], Function]


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    """Combine decorators into one, as if they were written one above the other."""

    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _complete_job(ctx: click.Context, _: click.Parameter, prefix: str) -> list[str]:
    try:
        names = ControlDb(ctx.meta.get(URL_KEY)).job_names()
    except EtlManageError:
        return []
    return [name for name in names if name.startswith(prefix)]


def job(*, required: bool = True, name: str = "job") -> Decorator[Any]:
    """Declare the argument that names a job, which the shell can complete."""
    return click.argument(name, required=required, shell_complete=_complete_job)


def formats(*more: str) -> Decorator[Any]:
    """Declare `--format`, with any more than the usual ones. It is passed as `form`."""
    return click.option(
        "--format",
        "form",
        type=click.Choice([*FORMATS, *more], case_sensitive=False),
        default="table",
        help="Default: table.",
    )


def status(statuses: type[InstanceStatus | IncrementStatus]) -> Decorator[Any]:
    help = f"One or more of: {', '.join(statuses)}."
    return click.option("--status", multiple=True, metavar="A,B", help=help)


def _check_program(ctx: click.Context, _: click.Parameter, words: tuple[str, ...]) -> Any:
    """Check early that the program exists, so that a mistyped name leaves nothing half done."""
    if words and not ctx.resilient_parsing:
        from etlmanage.runtime.process import program

        program.require(words)
    return words


instance_id = click.argument("id", type=int)
work_item = click.option("--work-item", metavar="X", help="The job's work item.")
source = click.option("--source", metavar="NAME", help="The job's source.")
reason = click.option("--reason", metavar="TEXT", help="Why, for the record.")
required_reason = click.option(
    "--reason", metavar="TEXT", required=True, help="Why, for the record."
)
from_and_to = together(
    click.option("--from", "start", metavar="X", help="Each window that overlaps X up to Y."),
    click.option("--to", "end", metavar="Y", help="Exclusive. Times are in the source's zone."),
)
select_increments = together(
    job(),
    source,
    work_item,
    click.option("--instance", type=int, metavar="ID", help="What this instance worked on."),
    click.option("--increment", type=int, metavar="ID", multiple=True, help="Repeatable."),
    from_and_to,
)
dry_run = click.option("--dry-run", is_flag=True, help="Show what it would do, and change nothing.")
then_run = click.argument("program", nargs=-1, metavar="[-- COMMAND]", callback=_check_program)
limit = click.option(
    "--limit",
    type=click.IntRange(1, MAX_INTEGER - 1),
    metavar="N",
    help="Only N rows. Default: all, but a table is cut short.",
)
since = click.option(
    "--since", metavar="WHEN", help="A time (UTC unless it has an offset), or how long ago: 2d."
)
